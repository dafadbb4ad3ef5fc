"""The settings of a `Field` that need a reader of their own, one in each module."""
