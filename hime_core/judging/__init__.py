"""Deciding whether a photo shows the objects that a text names."""
