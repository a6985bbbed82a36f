"""A check is a function whose arguments name fixtures, and whose docstring is its rule."""
