"""One check to a file. Each is a function of a case whose docstring states its rule."""
