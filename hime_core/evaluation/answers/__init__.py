"""Scoring answers that were made elsewhere: one file for each benchmark. Later arms are compared with the first."""
