"""The list of a source's rows in each bucket. It is made once a node."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from lightning_latents.arrays import Ints
from lightning_latents.dataset.lanes.labels import BucketNumbers, Labeller, number_rows
from lightning_latents.dataset.select.row_lists import MOST_IN_MEMORY, ROW_COLUMN, MappedRows
from lightning_latents.dataset.source import OpenSource
from lightning_latents.formats.derived import ColumnWriter, derive
from lightning_latents.order.hashing import digest
from lightning_latents.order.selection import ListedRows, Selection
from lightning_latents.storage.cache.cache import Cache
from lightning_latents.storage.files.fileset import FileSet

_VERSION = 1  # of the labels and of the cached file
_ROWS_SORTED_AT_ONCE = 2**22


@dataclass(frozen=True)
class SourceBuckets:
    """The rows of one source in each of its buckets."""

    rows: dict[str, Selection]  # by label, which checkpoints hold
    digest: str | None = None  # of which row is in which bucket, where there are several
    files: tuple[FileSet, ...] = ()  # where the lists lie, if they are mapped


def one_bucket(source: OpenSource) -> SourceBuckets:
    return SourceBuckets({"": source.selection} if source.selection.count else {})


def find_buckets(source: OpenSource, labeller: Labeller) -> SourceBuckets:
    only_label = labeller.only_label
    if only_label is not None:
        return SourceBuckets({only_label: source.selection})

    key = f"{_VERSION} {labeller.key}"
    file = derive(Cache.of(source.config), "buckets", key, partial(_write_buckets, source, labeller))
    is_mapped = source.selection.count > MOST_IN_MEMORY
    rows: dict[str, Selection] = {}
    start = 0
    for label, count in file.metadata["counts"].items():
        mapped = MappedRows(file, start, count)
        rows[label] = mapped if is_mapped else ListedRows(mapped.rows(np.arange(count)))
        start += count
    return SourceBuckets(rows, file.metadata["digest"], (file.files,) if is_mapped else ())


def _write_buckets(source: OpenSource, labeller: Labeller, writer: ColumnWriter) -> None:
    """The rows of one bucket after another, in the order of the labels."""
    labels, buckets = number_rows(source, labeller)
    counts = np.zeros(len(labels), np.int64)
    for _, part in _in_parts(buckets):
        counts += np.bincount(part, minlength=len(labels))
    for indices in _sorted_by_bucket(buckets, counts):
        writer.append({ROW_COLUMN: source.selection.rows(indices)})
    writer.metadata["counts"] = dict(zip(labels, counts.tolist(), strict=True))
    parts = (part.astype("<u2").tobytes() for _, part in _in_parts(buckets))
    writer.metadata["digest"] = digest(parts) if len(labels) > 1 else None


def _sorted_by_bucket(buckets: BucketNumbers, counts: Ints) -> Iterator[Ints]:
    """A stable `argsort` in bounded memory. A piece is a few small buckets, or a part of a large one."""
    ends = np.cumsum(counts)
    first = 0
    while first < len(counts):
        furthest = ends[first] - counts[first] + _ROWS_SORTED_AT_ONCE
        stop = max(int(np.searchsorted(ends, furthest, side="right")), first + 1)
        parts = _members(buckets, first, stop)
        if stop == first + 1:
            yield from parts
        else:
            indices = np.concatenate(list(parts))
            yield indices[np.argsort(buckets[indices], kind="stable")]
        first = stop


def _members(buckets: BucketNumbers, first: int, stop: int) -> Iterator[Ints]:
    """The indices of the rows in the buckets `first..stop`."""
    for start, part in _in_parts(buckets):
        yield start + np.flatnonzero((part >= first) & (part < stop))


def _in_parts(buckets: BucketNumbers) -> Iterator[tuple[int, BucketNumbers]]:
    for start in range(0, len(buckets), _ROWS_SORTED_AT_ONCE):
        yield start, buckets[start : start + _ROWS_SORTED_AT_ONCE]
