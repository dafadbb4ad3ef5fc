"""More fields for a source's rows, from tables and other datasets.

`matching.py` finds the other table's row for each row of the source, by the keys of `keys.py` or, once `position.py`
has found nothing against it, by position. `joined.py` reads the two tables as one.
"""
