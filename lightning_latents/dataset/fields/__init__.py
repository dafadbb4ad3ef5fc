"""Turn what a table stores into the fields of a batch.

`declared.py` spells out which fields a source has. `reader.py` reads them all, each through the reader that
`factory.py` chooses, or one of `choice.py`. `schema.py` decides the form that each has in a batch. Stored arrays stay
where they lie, wherever that can be: copying them is left to `batch/`.
"""
