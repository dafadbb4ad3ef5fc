"""`PrecomputeLatents`, the callback that stores predictions as a dataset."""
