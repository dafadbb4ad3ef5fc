"""Whether a file is one row or many, where the source does not say."""
