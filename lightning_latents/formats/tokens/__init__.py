"""Streams of tokens, read as blocks or as documents.

`open.py` opens them. `headers.py`, `indexes.py` and `megatron.py` read what a file, or the index beside it, records
about its tokens, and `raw.py` guesses where nothing is recorded. `borders.py` knows where the documents end.
"""
