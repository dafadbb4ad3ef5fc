"""Turn what a table stores into the fields of a batch.

`declared.py` spells out which fields a source has. `reader.py` reads them all, each through a reader of `field.py` or
`choice.py`. `schema.py` decides the form that each has in a batch. No array is copied here: that is left to `batch/`.
"""
