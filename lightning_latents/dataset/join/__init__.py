"""More fields for a source's rows, from tables and other datasets."""
