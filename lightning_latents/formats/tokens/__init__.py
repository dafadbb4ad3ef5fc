"""Streams of tokens, read as blocks.

`open.py` opens them. `headers.py` and `megatron.py` read what a file, or the index beside it, records about its tokens,
and `raw.py` guesses where nothing is recorded.
"""
