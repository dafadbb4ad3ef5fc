"""The names that stand for a row's key and for its number, in joins and in lists of rows."""

KEY = "_key"
ROW = "_row"
