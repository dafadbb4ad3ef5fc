"""A training run as its config describes it, for `trace` and `plan`."""
