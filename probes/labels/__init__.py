"""Behavioural labels from completions."""
