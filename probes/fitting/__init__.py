"""Probes, fitted in batches and scored on rows that they never saw."""
