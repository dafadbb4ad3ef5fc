"""Refuse sources that share rows, where `val_fraction` holds a row out of one and another would train on it.

Each source is split on its own, so a row that two of them have can fall on both sides. To find such rows, the files
that several sources read are laid end to end on one line, where each row of any source takes up a range.
"""

import os
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from lightning_latents.arrays import Ints
from lightning_latents.dataset.join.names import ROW
from lightning_latents.dataset.select.pieces import in_pieces
from lightning_latents.dataset.source import OpenSource
from lightning_latents.dataset.views import main_table
from lightning_latents.errors import LatentsError
from lightning_latents.formats.base import Table, spread
from lightning_latents.order.selection import AllRows, Selection

_ROWS_ASKED_FOR_LINKS = 64


@dataclass(frozen=True)
class _Shards:
    """A source's shards, as numbers that all sources use for the same files. With a file per row, each is a shard."""

    numbers: Ints
    rows: Ints


@dataclass(frozen=True)
class _Placement:
    """Where the shards of one source lie on the line. One that no other source reads has the length 0."""

    row_ends: Ints
    rows: Ints
    starts: Ints
    lengths: Ints

    def ranges(self, selection: Selection) -> Iterator[tuple[Ints, Ints, Ints]]:
        """In pieces, the selected rows that lie in shared files, and where each starts and stops on the line."""
        for rows in in_pieces(selection):
            shards = np.searchsorted(self.row_ends, rows, side="right")
            is_shared = self.lengths[shards] > 0
            rows = rows[is_shared]
            shards = shards[is_shared]
            places = rows - self.row_ends[shards] + self.rows[shards]
            # Above 1 where another source cuts the same file finer, with flatten or a smaller block_size.
            scales = self.lengths[shards] / self.rows[shards]
            starts = self.starts[shards] + (places * scales).astype(np.int64)
            stops = self.starts[shards] + ((places + 1) * scales).astype(np.int64)
            yield rows, starts, stops


def refuse_overlap(
    sources: Sequence[OpenSource], training: Sequence[Selection], held: Sequence[Selection], split_by: str | None
) -> None:
    """`training` and `held` are the two sides of each source."""
    if len(sources) < 2:
        return
    placements = _place_shared_files(sources)
    pieces = [
        np.stack([starts, stops, np.full_like(starts, number)])
        for number, placement in placements.items()
        for _, starts, stops in placement.ranges(held[number])
    ]
    if not any(piece.size for piece in pieces):
        return
    ranges = np.concatenate(pieces, axis=1)
    held_starts, held_stops, holders = ranges[:, np.argsort(ranges[0], kind="stable")]
    furthest_stops = np.maximum.accumulate(held_stops)

    for number, placement in placements.items():
        for rows, starts, stops in placement.ranges(training[number]):
            # The first held-out range that stops after a row's start overlaps the row, if any does.
            nearest = np.minimum(np.searchsorted(furthest_stops, starts, side="right"), len(holders) - 1)
            overlaps = (held_stops[nearest] > starts) & (held_starts[nearest] < stops)
            if overlaps.any():
                first = int(overlaps.argmax())
                raise _overlap_error(sources, number, int(rows[first]), int(holders[nearest[first]]), split_by)


def _overlap_error(sources: Sequence[OpenSource], trainer: int, row: int, holder: int, by: str | None) -> LatentsError:
    one = sources[holder]
    other = sources[trainer]
    cause = "val_fraction splits each on its own" if by is None else f"give them different values of split_by={by!r}"
    numbers_alike = by != ROW and one.stored_digest == other.stored_digest
    value = f'split_by="{ROW}"' if numbers_alike else "split_by a field that has the same value in both"
    return LatentsError(
        f"Sources {holder} ({one.name!r}) and {trainer} ({other.name!r}) share rows, and {cause}. So rows that source "
        f"{holder} holds out would be trained on in source {trainer}, such as {other.describe(row)}. Give {value}, "
        'which puts a row on the same side in each. Or give each row to one source only, as in where="label != 1" and '
        'where="label == 1". Or give val= in place of val_fraction, and leave its rows out of every source.'
    )


def _place_shared_files(sources: Sequence[OpenSource]) -> dict[int, _Placement]:
    """By the source's number, for those that share a file with another. Exact repeats of a source count once."""
    numbers: dict[Hashable, int] = {}
    row_files = _RowFiles(sources)
    distinct: dict[Hashable, tuple[int, _Shards]] = {}
    for number, source in enumerate(sources):
        shards = _number_shards(source, numbers, row_files)
        distinct.setdefault((shards.numbers.tobytes(), source.selection_digest), (number, shards))

    readers = np.zeros(len(numbers), np.int64)
    lengths = np.zeros(len(numbers), np.int64)
    for _, shards in distinct.values():
        readers[shards.numbers] += 1
        lengths[shards.numbers] = np.maximum(lengths[shards.numbers], shards.rows)
    lengths[readers < 2] = 0
    starts = np.cumsum(lengths) - lengths
    return {
        number: _Placement(np.cumsum(shards.rows), shards.rows, starts[shards.numbers], lengths[shards.numbers])
        for number, shards in distinct.values()
        if lengths[shards.numbers].any()
    }


def _number_shards(source: OpenSource, numbers: dict[Hashable, int], row_files: "_RowFiles") -> _Shards:
    """`numbers` gains the files that are new. A shard that has a file in common with a known one is that shard."""
    table = main_table(source.table)
    shards: Sequence[Sequence[Hashable]]
    if source.dataset is not None:
        shards = [[id(source.dataset)]]
        rows = table.shard_rows
    elif _has_file_per_row(source):
        shards = [[file] for file in row_files.of(source)]
        rows = np.full(len(shards), source.table.rows // len(shards))
    else:
        series = [[identify_file(file.label) for file in each.files] for each in table.file_series(list(table.fields))]
        rows = source.table.shard_rows
        if all(len(files) == len(rows) for files in series):
            shards = list(zip(*series, strict=True))
        else:  # The files make one shard, as those of a text table do.
            shards = [[tuple(series[0])]]
            rows = np.array([source.table.rows])

    found = []
    for files in shards:
        number = next((numbers[file] for file in files if file in numbers), len(numbers))
        numbers.update(dict.fromkeys(files, number))
        found.append(number)
    return _Shards(np.array(found), rows)


class _RowFiles:
    """Identifies the files of sources that have one for each row. It lists millions of them only where it must."""

    def __init__(self, sources: Sequence[OpenSource]) -> None:
        self._tables = {self._key(source): main_table(source.table) for source in sources if _has_file_per_row(source)}
        self._has_links = len(self._tables) > 1 and any(map(_has_links, self._tables.values()))
        self._identify_folder = cache(identify_file)

    def of(self, source: OpenSource) -> list[Hashable]:
        """A value for each row. Where no other listing can have one of its files, one value stands for all."""
        key = self._key(source)
        if not self._has_links and not any(_are_nested(key[0], other[0]) for other in self._tables if other != key):
            return [key]
        table = self._tables[key]
        paths = [path for rows in in_pieces(AllRows(table.rows)) for path in table.row_paths(rows) or ()]
        if self._has_links:
            return list(map(identify_file, paths))
        parts = (path.rpartition(os.sep) for path in paths)
        return [(self._identify_folder(folder), name) for folder, _, name in parts]

    @staticmethod
    def _key(source: OpenSource) -> tuple[str, bytes]:
        """The same for sources that list the same files."""
        return os.path.join(os.path.realpath(source.table.label), ""), source.stored_digest


def _has_file_per_row(source: OpenSource) -> bool:
    return main_table(source.table).row_paths(np.array([0])) is not None


def _are_nested(one: str, other: str) -> bool:
    return one.startswith(other) or other.startswith(one)


def _has_links(table: Table) -> bool:
    """Whether any of a few rows is a link to a file, or lies in a linked folder."""
    root = os.path.realpath(table.label)
    for path in table.row_paths(np.array(spread(table.rows, _ROWS_ASKED_FOR_LINKS))) or ():
        if os.path.exists(path):
            unlinked = os.path.join(root, os.path.relpath(path, table.label))
            if os.path.realpath(path) != unlinked or os.stat(path).st_nlink > 1:
                return True
    return False


def identify_file(path: str) -> Hashable:
    """The same for every link to a file, and every spelling of its path. A URL stands for itself."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return path
    # Some mounts of object stores give all files the number 0.
    return (status.st_dev, status.st_ino) if status.st_ino else os.path.realpath(path)
