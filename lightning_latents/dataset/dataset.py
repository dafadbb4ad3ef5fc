"""`LatentDataset`: one or several opened sources."""

import copy
import operator
from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np
from torch.utils.data import Dataset, get_worker_info

from lightning_latents.arrays import Ints
from lightning_latents.config import Source, Sources, as_sources
from lightning_latents.dataset.batch.chunk import Chunk, batch_rows
from lightning_latents.dataset.batch.form import Batch, BatchForm
from lightning_latents.dataset.batch.segments import with_segments
from lightning_latents.dataset.digests import take_digests
from lightning_latents.dataset.fields.mixing import check_classes, share_defaults
from lightning_latents.dataset.fields.reader import SourceReader
from lightning_latents.dataset.fields.schema import FieldSchema, schema_of, settle_outputs
from lightning_latents.dataset.own import collate_items
from lightning_latents.dataset.select.downloads import stored_bytes
from lightning_latents.dataset.source import OpenSource, open_source
from lightning_latents.dataset.split.hold_out import record_held_out, split_sources
from lightning_latents.errors import LatentsError, examples, printable, warn
from lightning_latents.order.groups import groups
from lightning_latents.order.saving.records import HeldOut, Split
from lightning_latents.storage.files.fileset import FileSet
from lightning_latents.storage.memory.page_hints import available_memory
from lightning_latents.storage.remote.openings import open_with_other_ranks
from lightning_latents.storage.remote.ranges import probing

# The rest is for the model, the workers and other files.
_SHARE_OF_MEMORY = 0.8
_SHOWN_SOURCES = 4
_SHOWN_FIELDS = 8


class LatentDataset(Dataset[Batch]):
    """The selected rows of one or several sources, end to end.

    `dataset[0]` is a row, as a dict of its fields, and `dataset[:10]` is a batch, as a loader gives it. The dataset
    also works in a stock `DataLoader`, which ignores `weight`, `repeats`, `row_weight` and `skip_rows`.

    Args:
        sources: A path, a map-style dataset, a `Source`, a mapping of its arguments, or a sequence of these.
    """

    def __init__(self, sources: Sources | Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> None:
        configs = as_sources(sources)
        check_weights(configs)
        open_with_other_ranks(configs, lambda: self._open(configs))
        self._held_out: list[HeldOut | None] = [None] * len(configs)
        self._warnings: set[str] = set()  # those given so far; both sides of a split share it
        _choose_read_ahead(opened_sources(self))
        release_maps(self)

    def _open(self, configs: Sequence[Source]) -> None:
        with probing():
            self._readers = share_defaults([SourceReader(open_source(source)) for source in configs])
            for reader in self._readers:
                reader.check_selected_rows()
            check_classes(self._readers)
            self._outputs = settle_outputs(self._readers)
            self._digests = [take_digests(reader.source) for reader in self._readers]

    @property
    def schema(self) -> dict[str, FieldSchema]:
        """Each field's `dtype` and the `shape` of a row."""
        schema: dict[str, FieldSchema] = {}
        for name, output in self._outputs.items():
            schema |= schema_of(name, output)
        return schema

    def __len__(self) -> int:
        return sum(source.selection.count for source in opened_sources(self))

    def __getitem__(self, index: int | slice) -> Batch:
        if isinstance(index, slice):
            indices = np.arange(*index.indices(len(self)))
            return self._read_batch(indices) if len(indices) else {name: [] for name in self.schema}
        if get_worker_info() is not None:
            self._warn_of_ignored_settings()
        row: Batch = self._read_rows(self._checked([index]))[0]
        return row

    def __getitems__(self, indices: Sequence[int]) -> list[Batch]:
        """Many rows in one read. A stock `DataLoader` calls this."""
        self._warn_of_ignored_settings()
        return self._read_rows(self._checked(indices)) if len(indices) else []

    def __repr__(self) -> str:
        names = examples([source.name for source in opened_sources(self)], _SHOWN_SOURCES)
        fields = [f"{name}: {_describe_field(field)}" for name, field in self.schema.items()]
        if len(fields) > _SHOWN_FIELDS:
            fields[_SHOWN_FIELDS:] = [f"and {len(fields) - _SHOWN_FIELDS} more"]
        return printable(f"LatentDataset([{names}], rows={len(self)}, fields={{{', '.join(fields)}}})")

    def _checked(self, indices: Sequence[int]) -> Ints:
        """The same places, all counted from the start."""
        places = np.array([operator.index(index) for index in indices], np.int64)
        count = len(self)
        outside = places[(places < -count) | (places >= count)]
        if len(outside):
            raise IndexError(f"Index {outside[0]} is out of range for {count} rows.")
        return places % count

    @property
    def _has_datasets(self) -> bool:
        return any(source.dataset is not None for source in opened_sources(self))

    def _read_batch(self, indices: Ints) -> Batch:
        if self._has_datasets:
            return cast(Batch, collate_items(self._read_rows(indices)))
        batch = self._copy(*self._stored_rows(indices))
        has_documents = any(output.marks_documents for output in self._outputs.values())
        return with_segments(batch) if has_documents else batch

    def _read_rows(self, indices: Ints) -> list[Any]:
        if not self._has_datasets:
            return batch_rows(self._copy(*self._stored_rows(indices)))
        sources, rows = self._stored_rows(indices)
        values = {}
        for source, members in groups(sources):
            dataset = self._readers[source].source.dataset
            if dataset is None:
                values[source] = iter(batch_rows(self._copy(sources[members], rows[members])))
            else:
                values[source] = iter([dataset[row] for row in rows[members].tolist()])
        return [next(values[source]) for source in sources.tolist()]

    def _stored_rows(self, indices: Ints) -> tuple[Ints, Ints]:
        """The source and the stored row of each index."""
        selections = [source.selection for source in opened_sources(self)]
        starts = np.cumsum([0, *(selection.count for selection in selections)])
        sources = np.searchsorted(starts, indices, side="right") - 1
        rows = np.empty_like(indices)
        for source, members in groups(sources):
            rows[members] = selections[source].rows(indices[members] - starts[source])
        return sources, rows

    def _copy(self, sources: Ints, rows: Ints) -> Batch:
        return Chunk(self._readers, self._outputs, sources, rows, None, BatchForm.single(len(rows))).batch(0)

    def _warn_of_ignored_settings(self) -> None:
        worker = get_worker_info()
        if worker is not None and worker.id != 0:
            return
        sources = opened_sources(self)
        if len(sources) > 1 and sources[0].config.weight is not None:
            warn_once(
                self,
                "The sources of this LatentDataset have weights, but a stock DataLoader ignores them and serves each "
                "row once an epoch. Use a LatentLoader to mix by weight, or remove the weights if that is meant.",
            )
        is_given = {
            "repeats": any(source.config.repeats != 1 for source in sources),
            "row_weight": any(source.config.row_weight is not None for source in sources),
            "skip_rows": any(len(source.skipped) for source in sources),
        }
        if any(is_given.values()):
            warn_once(
                self,
                f"This LatentDataset has {' and '.join(name for name in is_given if is_given[name])}, which a stock "
                "DataLoader ignores: it serves each row once an epoch. Use a LatentLoader."
                + " To leave rows out under any loader, give them as exclude=."
                * is_given["skip_rows"],
            )


def opened_sources(dataset: LatentDataset) -> list[OpenSource]:
    return [reader.source for reader in dataset._readers]


def file_sets(sources: Sequence[OpenSource]) -> list[FileSet]:
    """The files that the rows of these sources are read from."""
    return [files for source in sources for files in source.table.file_sets()]


def release_maps(dataset: LatentDataset) -> None:
    for files in file_sets(opened_sources(dataset)):
        files.release()


def warn_once(dataset: LatentDataset, message: str) -> None:
    if message not in dataset._warnings:
        dataset._warnings.add(message)
        warn(message)


def hold_out(dataset: LatentDataset, split: Split) -> tuple[LatentDataset, LatentDataset]:
    """Split every source into rows to train on and rows held out. Both keep the whole dataset's schema."""
    sources = opened_sources(dataset)
    training_sides, held_sides = split_sources(sources, split)
    training = _with_sources(dataset, training_sides)
    training._held_out = [
        record_held_out(source, digests, split, held.selection, len(sources))
        for source, digests, held in zip(sources, dataset._digests, held_sides, strict=True)
    ]
    release_maps(training)
    return training, _with_sources(dataset, held_sides)


def _with_sources(dataset: LatentDataset, sources: Sequence[OpenSource]) -> LatentDataset:
    result = copy.copy(dataset)
    result._readers = [copy.copy(reader) for reader in dataset._readers]
    for reader, source in zip(result._readers, sources, strict=True):
        reader.source = source
    return result


def check_splits(datasets: Sequence[LatentDataset]) -> None:
    """Refuse the splits of one run if their labels would get different numbers."""
    check_classes([reader for dataset in datasets for reader in dataset._readers])


def check_weights(sources: Sequence[Source]) -> None:
    weights = [source.weight for source in sources]
    if 0 < weights.count(None) < len(weights):
        raise LatentsError(f"The sources have the weights {weights}. Give a weight for all of them, or for none.")
    if None not in weights and not any(weights):
        raise LatentsError("Every source has weight 0. Give at least one a weight above 0.")


def _choose_read_ahead(sources: Sequence[OpenSource]) -> None:
    """Data that does not fit in memory is read row by row, since the pages around a row would be dropped unused."""
    fits = stored_bytes(file_sets(sources)) <= _SHARE_OF_MEMORY * available_memory()
    for source in sources:
        setting = source.config.read_ahead
        for files in source.table.file_sets():
            files.request_rows |= setting == "rows" or (setting == "auto" and not fits)


def _describe_field(field: FieldSchema) -> str:
    """As in `float16[4, 32, 32]`, with `?` for a size that differs between rows."""
    dtype = getattr(field.dtype, "__name__", str(field.dtype).removeprefix("torch."))
    if not field.shape:
        return dtype
    sizes = ["?" if size is None else str(size) for size in field.shape]
    return f"{dtype}[{', '.join(sizes)}]"
