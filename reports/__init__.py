"""Verdicts rendered for people and programs."""
