"""The part of a chunk that lies in files, where some sources are datasets of the user's own."""

from collections.abc import Mapping, Sequence

import numpy as np

from lightning_latents.arrays import Ints
from lightning_latents.dataset.batch.chunk import Chunk
from lightning_latents.dataset.batch.form import Batch, BatchForm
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
        form: BatchForm,
    ) -> None:
        is_stored = np.array([reader.source.dataset is None for reader in readers])[sources]
        stored_before = np.append(0, np.cumsum(is_stored))[form.bounds]
        bounds, self._numbers = np.unique(stored_before, return_inverse=True)
        if is_stored.any():
            stored_seeds = None if seeds is None else seeds[is_stored]
            stored_form = BatchForm(bounds.tolist(), form.pad_longest)
            super().__init__(readers, outputs, sources[is_stored], rows[is_stored], stored_seeds, stored_form)

    def batch(self, index: int, allocate: Allocate | None = None) -> Batch:
        number, following = self._numbers[index : index + 2].tolist()
        return super().batch(number, allocate) if number < following else {}
