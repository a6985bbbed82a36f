"""Metrics, intervals and permutation tests over independent units."""
