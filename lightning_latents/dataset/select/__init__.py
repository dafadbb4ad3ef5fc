"""Which rows of a source take part: `rows`, `exclude` and `where`."""
