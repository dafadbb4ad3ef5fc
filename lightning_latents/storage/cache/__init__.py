"""The node's cache, for all that cannot be mapped where it lies."""
