"""The store that caches measurements between runs."""
