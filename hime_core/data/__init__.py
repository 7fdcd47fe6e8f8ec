"""Photos, datasets and caption pairs."""
