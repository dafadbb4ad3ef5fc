"""`LatentDataset`: one or several opened sources."""

import copy
import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from torch.utils.data import Dataset

from lightning_latents.config import Source, Sources, as_sources
from lightning_latents.dataset.batch.chunk import Batch, Chunk, batch_rows
from lightning_latents.dataset.fields.reader import SourceReader
from lightning_latents.dataset.fields.schema import FieldSchema, settle_outputs
from lightning_latents.dataset.select.downloads import stored_bytes
from lightning_latents.dataset.source import OpenSource, open_source
from lightning_latents.errors import LatentsError
from lightning_latents.order.groups import groups
from lightning_latents.order.hashing import Stream, hash_int
from lightning_latents.order.selection import Rest, Selection, Share
from lightning_latents.storage.files.fileset import FileSet
from lightning_latents.storage.memory.page_hints import available_memory
from lightning_latents.storage.remote.ranges import probing

# The rest is for the model, the workers and other files.
_SHARE_OF_MEMORY = 0.8


class LatentDataset(Dataset[Batch]):
    """The selected rows of the sources, end to end, as dicts. It also works in a stock `DataLoader`.

    Args:
        sources: A path, a `Source`, a mapping of its arguments, or a sequence of these.
    """

    def __init__(self, sources: Sources | Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> None:
        configs = as_sources(sources)
        check_weights(configs)
        with probing():
            self._readers = [SourceReader(open_source(source)) for source in configs]
            self._outputs = settle_outputs(self._readers)
        _choose_read_ahead([reader.source for reader in self._readers])
        release_maps(self)

    @property
    def schema(self) -> dict[str, FieldSchema]:
        """Each field's `dtype` and the `shape` of a row."""
        return {key: value for name, output in self._outputs.items() for key, value in output.schema(name).items()}

    def __len__(self) -> int:
        return sum(reader.source.selection.count for reader in self._readers)

    def __getitem__(self, index: int) -> Batch:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Batch]:
        places, count = np.array([operator.index(index) for index in indices], np.int64), len(self)
        if not len(places):
            return []
        if (outside := (places < -count) | (places >= count)).any():
            raise IndexError(f"Index {places[outside][0]} is out of range for {count} rows.")
        places %= count
        starts = np.cumsum([0, *(reader.source.selection.count for reader in self._readers)])
        sources, rows = np.searchsorted(starts, places, side="right") - 1, np.empty_like(places)
        for source, members in groups(sources):
            rows[members] = self._readers[source].source.selection.rows(places[members] - starts[source])
        return batch_rows(Chunk(self._readers, self._outputs, sources, rows, None).batch(0, len(rows)))

    def __repr__(self) -> str:
        return f"LatentDataset({[reader.source.name for reader in self._readers]}, rows={len(self)})"


def opened_sources(dataset: LatentDataset) -> list[OpenSource]:
    return [reader.source for reader in dataset._readers]


def release_maps(dataset: LatentDataset) -> None:
    for files in _file_sets(opened_sources(dataset)):
        files.release()


def hold_out(dataset: LatentDataset, fraction: float, seed: int) -> tuple[LatentDataset, LatentDataset]:
    """Split every source into rows to train on and rows held out. Both keep the whole dataset's schema."""
    key = hash_int(Stream.HOLD_OUT, seed)
    sources = opened_sources(dataset)
    rest = [Rest(source.selection, fraction, key) for source in sources]
    held = [Share(source.selection, fraction, key) for source in sources]
    if not all(selection.count for selection in rest) or not any(selection.count for selection in held):
        counts = {source.name: source.selection.count for source in sources}
        raise LatentsError(f"val_fraction={fraction} leaves no rows on one side of {counts}. Change the fraction.")
    return _with_selections(dataset, rest), _with_selections(dataset, held)


def _with_selections(dataset: LatentDataset, selections: Sequence[Selection]) -> LatentDataset:
    result = copy.copy(dataset)
    result._readers = [copy.copy(reader) for reader in dataset._readers]
    for reader, selection in zip(result._readers, selections, strict=True):
        reader.source = replace(reader.source, selection=selection)
    return result


def check_weights(sources: Sequence[Source]) -> None:
    weights = [source.weight for source in sources]
    if 0 < weights.count(None) < len(weights):
        raise LatentsError(f"The sources have the weights {weights}. Give a weight for all of them, or for none.")
    if None not in weights and not any(weights):
        raise LatentsError("Every source has weight 0. Give at least one a weight above 0.")


def _file_sets(sources: Sequence[OpenSource]) -> Iterator[FileSet]:
    for source in sources:
        yield from source.table.file_sets()


def _choose_read_ahead(sources: Sequence[OpenSource]) -> None:
    fits = stored_bytes(_file_sets(sources)) <= _SHARE_OF_MEMORY * available_memory()
    for source in sources:
        for file_set in source.table.file_sets():
            file_set.request_rows = (
                not fits if source.config.read_ahead == "auto" else source.config.read_ahead == "rows"
            )
