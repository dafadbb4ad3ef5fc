"""The part of a chunk that lies in files, where some sources are datasets of the user's own."""

from collections.abc import Mapping, Sequence

import numpy as np

from lightning_latents.arrays import Ints
from lightning_latents.dataset.batch.chunk import Batch, Chunk
from lightning_latents.dataset.batch.tensors import Allocate
from lightning_latents.dataset.fields.field import ValueType
from lightning_latents.dataset.fields.reader import SourceReader


class StoredPart(Chunk):
    """A chunk whose batches leave out the rows of datasets. A batch that has no other rows is an empty dict."""

    def __init__(
        self,
        readers: Sequence[SourceReader],
        outputs: Mapping[str, ValueType],
        sources: Ints,
        rows: Ints,
        seeds: Ints | None,
    ) -> None:
        is_stored = np.array([reader.source.dataset is None for reader in readers])[sources]
        self._stored_before = np.concatenate([[0], np.cumsum(is_stored)])
        if is_stored.any():
            stored_seeds = None if seeds is None else seeds[is_stored]
            super().__init__(readers, outputs, sources[is_stored], rows[is_stored], stored_seeds)

    def batch(self, start: int, stop: int, allocate: Allocate | None = None, *, pad_longest: bool = True) -> Batch:
        start, stop = self._stored_before[[start, stop]].tolist()
        return super().batch(start, stop, allocate, pad_longest=pad_longest) if start < stop else {}
