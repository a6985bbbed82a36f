"""The science, in subpackages by stage. Nothing here knows about pytest."""
