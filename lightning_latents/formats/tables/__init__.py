"""Tables of named columns: Parquet, Arrow, CSV and JSON Lines."""
