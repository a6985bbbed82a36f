"""Prompts, labels and activations from users' files, and how rows are split."""
