"""Lists of row numbers. Long ones lie in the node's cache and are mapped, so no worker holds a copy."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from lightning_latents.arrays import Ints
from lightning_latents.dataset.select.pieces import in_pieces
from lightning_latents.dataset.select.skipped import indices_among, without
from lightning_latents.errors import warn
from lightning_latents.formats.derived import ColumnFile, ColumnWriter, derive
from lightning_latents.order.hashing import hash_arrays
from lightning_latents.order.selection import AllRows, ListedRows, Selection, SpacedRows
from lightning_latents.storage.cache.cache import Cache
from lightning_latents.storage.files.fileset import FileSet

MOST_IN_MEMORY = 4096
ROW_COLUMN = "row"


class MappedRows(Selection):
    """The `count` row numbers that a derived file lists from place `start` on."""

    def __init__(self, file: ColumnFile, start: int, count: int) -> None:
        self.count = count
        self._file = file
        self._start = start

    def rows(self, indices: Ints) -> Ints:
        return self._file.take(ROW_COLUMN, self._start + indices)


@dataclass(frozen=True)
class Kept:
    """The rows of a table that `rows`, `exclude` and `where` keep."""

    selection: Selection
    checksum: int  # depends on every one of the rows, and not on how they were chosen
    files: tuple[FileSet, ...] = ()  # where the list lies, if it is mapped


def keep_all(count: int) -> Kept:
    return Kept(AllRows(count), _checksum(np.array([0]), count))


def keep_listed(rows: Ints) -> Kept:
    return Kept(ListedRows(rows), _checksum(rows))


def keep_range(cache: Cache, rows: range) -> Kept:
    """A rising range. If it has gaps, its checksum takes a pass over it, which one process per node makes."""
    selection = SpacedRows(rows)
    if rows.step == 1:
        return Kept(selection, _checksum(np.array([rows.start]), len(rows)))

    def fill(writer: ColumnWriter) -> None:
        writer.metadata["checksum"] = checksum_of(in_pieces(selection))

    return Kept(selection, derive(cache, "rows", repr(rows), fill).metadata["checksum"])


def keep_all_but(kept: Kept, rows: Ints) -> Kept:
    """`kept` less these rising rows."""
    indices = indices_among(kept.selection, rows)
    checksum = (kept.checksum - _checksum(kept.selection.rows(indices))) % 2**64
    return Kept(without(kept.selection, rows), checksum)


def keep_cached(cache: Cache, key: str, find_rows: Callable[[], Iterable[Ints]], doubts: Sequence[str] = ()) -> Kept:
    """One process per node calls `find_rows`, which gives rising rows in pieces. All warn of the `doubts` it leaves."""

    def fill(writer: ColumnWriter) -> None:
        writer.append({ROW_COLUMN: np.empty(0, np.int64)})
        checksum = 0
        for rows in find_rows():
            writer.append({ROW_COLUMN: rows.astype(np.int64)})
            checksum += _checksum(rows)
        writer.metadata["checksum"] = checksum % 2**64
        writer.metadata["doubts"] = list(dict.fromkeys(doubts))

    file = derive(cache, "rows", key, fill)
    for doubt in file.metadata.get("doubts", ()):
        warn(doubt)
    if file.rows <= MOST_IN_MEMORY:
        return keep_listed(file.take(ROW_COLUMN, np.arange(file.rows)))
    return Kept(MappedRows(file, 0, file.rows), file.metadata["checksum"], (file.files,))


def checksum_of(pieces: Iterable[Ints]) -> int:
    """What `Kept.checksum` would be for these rows."""
    return sum(map(_checksum, pieces)) % 2**64


def _checksum(starts: Ints, length: int = 1) -> int:
    """A sum of `hash(row + 1) - hash(row)`. It telescopes, so a run of any length costs two hashes."""
    return int((hash_arrays(starts + length) - hash_arrays(starts)).sum(dtype=np.uint64))
