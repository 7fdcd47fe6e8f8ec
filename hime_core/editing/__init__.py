"""An edit, its setting and its provenance, as plain values. Nothing here imports torch."""
