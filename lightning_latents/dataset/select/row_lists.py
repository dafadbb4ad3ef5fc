"""Lists of row numbers. Long ones lie in the node's cache and are mapped, so no worker holds a copy."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np

from lightning_latents.arrays import Ints
from lightning_latents.order.hashing import hash_arrays
from lightning_latents.order.selection import AllRows, ListedRows, Selection
from lightning_latents.storage.cache.cache import Cache
from lightning_latents.storage.files.base import File
from lightning_latents.storage.files.fileset import FileSet

MOST_IN_MEMORY = 4096
SCAN_ROWS = 8192


class MappedInts:
    """A file of int64 values, and after them one more that sums them up."""

    def __init__(self, file: File) -> None:
        self.files, self.count, self.identity = FileSet([file]), file.size // 8 - 1, file.label
        self.summary = int.from_bytes(file.read(file.size - 8, 8), "little")

    def take(self, indices: Ints) -> Ints:
        return self.files.numbers(np.zeros(len(indices), np.int64), indices * 8, "<i8", 1)[:, 0]


class MappedRows(Selection):
    def __init__(self, rows: MappedInts, start: int, count: int) -> None:
        self.count, self._rows, self._start = count, rows, start

    def rows(self, indices: Ints) -> Ints:
        return self._rows.take(self._start + indices)


class AllRowsBut(Selection):
    """A few rows left out of very many, with no list of the rest."""

    def __init__(self, count: int, sorted_rows: Ints) -> None:
        self.count = count - len(sorted_rows)
        self._kept_before = sorted_rows - np.arange(len(sorted_rows))

    def rows(self, indices: Ints) -> Ints:
        return indices + np.searchsorted(self._kept_before, indices, side="right")


@dataclass(frozen=True)
class Kept:
    """Some of a table's rows. `checksum` depends on every one of them, and not on how they were chosen."""

    selection: Selection
    checksum: int
    files: tuple[FileSet, ...] = ()


def keep_all(count: int) -> Kept:
    return Kept(AllRows(count), _checksum(np.array([0]), count))


def keep_listed(rows: Ints) -> Kept:
    return Kept(ListedRows(rows), _checksum(rows))


def keep_all_but(count: int, rows: Ints) -> Kept:
    return Kept(AllRowsBut(count, rows), (keep_all(count).checksum - _checksum(rows)) % 2**64)


def keep_cached(cache: Cache, key: str, find_rows: Callable[[], Iterable[Ints]]) -> Kept:
    """One process per node calls `find_rows`, which gives rising rows in pieces."""

    def write(stream: BinaryIO) -> None:
        total = 0
        for rows in find_rows():
            stream.write(rows.astype("<i8").tobytes())
            total += _checksum(rows)
        stream.write((total % 2**64).to_bytes(8, "little"))

    mapped = MappedInts(cache.entry("rows", key, write))
    if mapped.count <= MOST_IN_MEMORY:
        return keep_listed(mapped.take(np.arange(mapped.count)))
    return Kept(MappedRows(mapped, 0, mapped.count), mapped.summary, (mapped.files,))


def in_pieces(selection: Selection, most: int = SCAN_ROWS) -> Iterator[Ints]:
    for start in range(0, selection.count, most):
        yield selection.rows(np.arange(start, min(start + most, selection.count)))


def _checksum(starts: Ints, length: int = 1) -> int:
    """A sum of `hash(row + 1) - hash(row)`. It telescopes, so a run of any length costs two hashes."""
    return int((hash_arrays(starts + length) - hash_arrays(starts)).sum(dtype=np.uint64))
