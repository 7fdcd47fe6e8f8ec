"""Benchmarks, intervals and the search for a setting. Scoring never imports torch."""
