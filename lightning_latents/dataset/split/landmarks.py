"""Find where the rows of a saved source lie in one of today's, by the landmarks that the state holds."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lightning_latents.arrays import Ints, Mask
from lightning_latents.dataset.digests import row_digests, shard_digests
from lightning_latents.dataset.fields.declared import stored_names
from lightning_latents.dataset.source import OpenSource
from lightning_latents.dataset.views import is_joined
from lightning_latents.errors import LatentsError
from lightning_latents.order.saving.records import HeldOut, Landmark
from lightning_latents.storage.remote.ranges import probing

# A local source below both limits is searched whole. Of a larger one, only the likeliest rows are looked at.
_MOST_SEARCHED_ROWS = 100_000
_MOST_SEARCHED_BYTES = 2**28
_ROWS_AT_ONCE = 512


class Moved(NamedTuple):
    """Saved rows that were found again, `shift` rows later: a landmark's row, or its whole shard."""

    first: int
    last: int
    shift: int


@dataclass(frozen=True)
class Sightings:
    """What became of a saved source's landmarks."""

    found: Sequence[Moved]
    is_any_lost: bool  # a row's landmark should lie within today's rows, and was not found

    @property
    def shifts(self) -> frozenset[int]:
        return frozenset(moved.shift for moved in self.found)

    def may_have_moved(self, rows: Ints, shift: int) -> Mask:
        """Which saved rows may now lie `shift` rows later.

        A row has moved like the landmark before it or the one after it, and not to where other rows were found.
        """
        if len(self.shifts) < 2:
            return np.ones(len(rows), bool)
        ends, shifts = np.array(sorted((end, moved.shift) for moved in self.found for end in moved[:2])).T
        before = np.maximum(np.searchsorted(ends, rows, side="right") - 1, 0)
        after = np.minimum(np.searchsorted(ends, rows, side="left"), len(ends) - 1)
        is_possible: Mask = (shifts[before] == shift) | (shifts[after] == shift)
        for moved in self.found:
            if moved.shift != shift:
                is_possible &= (rows + shift < moved.first + moved.shift) | (rows + shift > moved.last + moved.shift)
        return is_possible


class LandmarkSearch:
    """Looks through one of today's sources. It remembers what it has read, for the next saved source."""

    def __init__(self, source: OpenSource, sample: Ints, row_bytes: int) -> None:
        self._source = source
        self._table = source.table
        is_remote = any(files.is_remote for files in source.table.file_sets())
        is_small = self._table.rows <= min(_MOST_SEARCHED_ROWS, _MOST_SEARCHED_BYTES // row_bytes)
        self._searched = np.arange(self._table.rows) if is_small and not is_remote else sample
        self._seen: dict[tuple[str, ...], tuple[dict[str, set[int]], dict[str, set[int]]]] = {}

    def find(self, saved: HeldOut, saved_fields: Iterable[str]) -> Sightings:
        names = self._fields_to_read(tuple(saved_fields))
        if not names:
            return Sightings((), is_any_lost=False)
        with probing():
            if names not in self._seen:
                shards = shard_digests(self._table, names)
                self._seen[names] = _by_digest(self._read(names, self._searched)), _by_digest(shards)
            rows, shards_by_digest = self._seen[names]
            growth = self._table.rows - saved.stored_rows
            for row, _ in saved.row_landmarks:
                # Each on its own, since one of them may be a damaged row that is now left out.
                for place in {row, row + growth}:
                    for _, digest in self._read(names, np.array([place])):
                        rows[digest].add(place)

        found = []
        lost = []
        for row, digest in saved.row_landmarks:
            shift = _shift(row, rows[digest])
            if shift is None:
                lost.append(row)
            else:
                found.append(Moved(row, row, shift))
        for row, digest in saved.shard_landmarks:
            shift = _shift(row, shards_by_digest[digest])
            if shift is not None:
                found.append(Moved(row, row + self._rows_of_shard_at(row + shift) - 1, shift))
        is_any_lost = any(0 <= row + moved.shift < self._table.rows for row in lost for moved in found)
        return Sightings(found, is_any_lost)

    def _rows_of_shard_at(self, start: int) -> int:
        """An empty shard starts where the next one does, so there the answer is a single row."""
        starts = self._table.shard_ends - self._table.shard_rows
        return max(int(self._table.shard_rows[starts == start].min()), 1)

    def _fields_to_read(self, saved_fields: tuple[str, ...]) -> tuple[str, ...]:
        """Those that the landmarks were made of. If they are gone, today's may be the same under other names."""
        own = {name for name in self._table.fields if not is_joined(self._table, name)}
        if own.issuperset(saved_fields):
            return saved_fields
        return tuple(name for name in stored_names(self._source.fields) if name in own)

    def _read(self, names: Sequence[str], rows: Ints) -> list[Landmark]:
        rows = rows[(rows >= 0) & (rows < self._table.rows)]
        found: list[Landmark] = []
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            piece = rows[start : start + _ROWS_AT_ONCE]
            with suppress(LatentsError):  # Rows that the source leaves out may be damaged.
                found += zip(piece.tolist(), row_digests(self._table, names, piece), strict=True)
        return found


def _by_digest(landmarks: Iterable[Landmark]) -> dict[str, set[int]]:
    rows: dict[str, set[int]] = defaultdict(set)
    for row, digest in landmarks:
        rows[digest].add(row)
    return rows


def _shift(saved_row: int, found_at: set[int]) -> int | None:
    """How far a landmark has moved. None if it is gone, or if several rows could be it."""
    if saved_row in found_at:
        return 0
    return min(found_at) - saved_row if len(found_at) == 1 else None
