"""The order of a run, as a pure function of the seed and the row counts. NumPy only, no I/O.

Words used throughout the package:

- row: a record of one source, numbered as stored.
- lane: the rows of one source in one bucket (without buckets, the source), as an endless sequence.
- index: a place among a lane's rows, from 0 to its row count.
- item: a place in a lane's endless sequence, which holds a row or a pack. Item `k` belongs to pass `k // items`.
- position: a place in an epoch's order.
- quota: how many items a lane serves in a stretch.
- stretch: an epoch, or what remains of one after a change of data or settings, or a schedule's stage.
- part: the items that one bucket gives to a step.
- step: one optimizer update. Its rows, over all ranks and accumulated batches, are a global batch.

Checkpoints stand for this order, so no result of this package may ever change. The golden tests pin it.
"""
