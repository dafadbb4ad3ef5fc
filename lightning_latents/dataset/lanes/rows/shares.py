"""The running sums of a source's row weights, lane after lane. They are made once a node, and then mapped."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Literal

import numpy as np

from lightning_latents.arrays import Ints
from lightning_latents.dataset.lanes.index import SourceBuckets
from lightning_latents.dataset.lanes.measures import RowNumbers
from lightning_latents.dataset.lanes.rows.weights import row_weights
from lightning_latents.dataset.source import OpenSource
from lightning_latents.errors import LatentsError
from lightning_latents.formats.derived import ColumnFile, ColumnWriter, derive
from lightning_latents.order.groups import groups
from lightning_latents.order.uneven.shares import RowShares
from lightning_latents.storage.cache.cache import Cache

_VERSION = 1  # of the cached file. States hold a digest of the sums, so those may never change
_COLUMN = "sum"
_TOTAL = 2**50  # what a source's weights add up to, but for rounding
_ROWS_AT_ONCE = 2**18


class _MappedSums:
    """The rising numbers of a derived file. Each process maps it when it first searches them."""

    def __init__(self, file: ColumnFile) -> None:
        self.file = file

    def __getstate__(self) -> dict[str, Any]:
        return {"file": self.file}

    def count_up_to(self, values: Ints) -> Ints:
        """How many of the numbers are at most each value."""
        parts, starts, lasts = self._parts
        order = np.argsort(values)  # In rising order, each search finds the memory of the last one in the CPU's cache.
        rising = values[order]
        found = np.empty_like(values)
        for part, members in groups(np.searchsorted(lasts[:-1], rising, side="right")):
            found[order[members]] = starts[part] + np.searchsorted(parts[part], rising[members], side="right")
        return found

    @cached_property
    def _parts(self) -> tuple[list[Ints], Ints, Ints]:
        """The file's record batches, the place of each one's first number, and each one's last number."""
        chunks = self.file.column(_COLUMN).chunks
        parts = [np.frombuffer(chunk.buffers()[1], np.int64, len(chunk)) for chunk in chunks]
        return parts, np.cumsum([0, *map(len, parts)]), np.array([part[-1] for part in parts])


@dataclass(frozen=True)
class _LaneSums:
    """The `RunningSum` of the lane whose first row has the place `start`, after rows of the weight `before`."""

    sums: _MappedSums
    start: int
    before: int

    def take(self, indices: Ints, /) -> Ints:
        return np.asarray(self.sums.file.take(_COLUMN, self.start + indices) - self.before)

    def searchsorted(self, values: Ints, /, side: Literal["right"]) -> Ints:
        return self.sums.count_up_to(values + self.before) - self.start


def find_shares(source: OpenSource, buckets: SourceBuckets) -> tuple[dict[str, RowShares], str]:
    """The shares in each bucket that has any weight, and a digest of the weights.

    A pass has as many slots as the source has rows. The buckets divide them by their weights, but each gets one.
    """
    weights = row_weights(source)
    if not weights.largest:
        raise LatentsError(
            f"row_weight={source.config.row_weight!r:.200} is 0 for every row of source {source.name!r}. "
            "Change the expression, or remove the source."
        )
    key = f"{_VERSION} {weights.key} {buckets.digest} {len(buckets.rows)}"
    file = derive(Cache.of(source.config), "shares", key, partial(_write_sums, weights, buckets))
    weights.file.files.release()

    sums = _MappedSums(file)
    ends: list[int] = file.metadata["ends"]
    shares = {}
    start = 0
    for (label, rows), before, end in zip(buckets.rows.items(), [0, *ends], ends, strict=False):
        if end > before:
            slots = _rounded(end * file.rows, ends[-1]) - _rounded(before * file.rows, ends[-1])
            shares[label] = RowShares(_LaneSums(sums, start, before), rows.count, end - before, max(slots, 1))
        start += rows.count
    return shares, file.metadata["digest"]


def _write_sums(weights: RowNumbers, buckets: SourceBuckets, writer: ColumnWriter) -> None:
    """The weights become whole numbers, and one above 0 stays so."""
    # Unlike `sum`, `cumsum` adds in one order on every machine.
    total = float(np.cumsum([np.cumsum(part / weights.largest)[-1] for part in weights.parts()])[-1])
    checksum = hashlib.blake2b(digest_size=6)
    ends = []
    end = 0
    for rows in buckets.rows.values():
        own = weights.of_lane(rows)
        for indices in _in_parts(rows.count):
            part = own.take(indices)
            whole = np.rint(part / weights.largest * (_TOTAL / total)).astype(np.int64)
            sums = end + np.cumsum(np.maximum(whole, part > 0))
            writer.append({_COLUMN: sums})
            checksum.update(sums.astype("<i8").tobytes())
            end = int(sums[-1])
        ends.append(end)
    writer.metadata.update(ends=ends, digest=checksum.hexdigest())


def _in_parts(count: int) -> Iterator[Ints]:
    for start in range(0, count, _ROWS_AT_ONCE):
        yield np.arange(start, min(start + _ROWS_AT_ONCE, count))


def _rounded(dividend: int, divisor: int) -> int:
    return (2 * dividend + divisor) // (2 * divisor)
