"""Tables of named columns.

Parquet and Arrow files are opened by `columnar.py`, and CSV, TSV and JSON Lines files by `text_table.py`. Both decode
their columns into the cache, from where rows are mapped like those of any other format.
"""
