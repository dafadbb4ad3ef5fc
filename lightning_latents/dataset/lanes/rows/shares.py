"""The running sums of a source's row weights, lane after lane. They are made once a node, and then mapped."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import numpy as np

from lightning_latents.arrays import Ints
from lightning_latents.dataset.lanes.index import SourceBuckets
from lightning_latents.dataset.lanes.measures import RowNumbers
from lightning_latents.dataset.lanes.rows.weights import row_weights
from lightning_latents.dataset.source import OpenSource
from lightning_latents.errors import LatentsError
from lightning_latents.formats.derived import ColumnFile, ColumnWriter, derive
from lightning_latents.lazy import cached_property
from lightning_latents.order.hashing import digest
from lightning_latents.order.uneven.shares import RowShares
from lightning_latents.storage.cache.cache import Cache

_VERSION = 2  # of the cached file. States hold a digest of the sums, so those may never change
_COLUMN = "sum"
_TOTAL = 2**50  # what a source's weights add up to, but for rounding
_ROWS_PER_CELL = 4  # of the guide
_ROWS_AT_ONCE = 2**18


class _MappedSums:
    """The rising sums of a derived file, which each process maps when it first reads them.

    A guide follows them. Its entry `k` counts the sums up to `k << shift`, which spares a search most of its steps.
    """

    def __init__(self, file: ColumnFile) -> None:
        self._file = file

    def __getstate__(self) -> dict[str, Any]:
        return {"_file": self._file}

    def take(self, indices: Ints) -> Ints:
        return self._file.take(_COLUMN, indices)

    def count_up_to(self, values: Ints) -> Ints:
        """How many sums are at most each value, which is below the last sum.

        All searches take each step together, so their waits for memory overlap. `np.searchsorted` is five times slower.
        """
        sums, guide = self._arrays
        cells = values >> self._file.metadata["shift"]
        counts: Ints = guide.take(cells)
        widest = int((guide.take(cells + 1) - counts).max(initial=0))
        for bit in reversed(range(widest.bit_length())):
            counts += (sums.take(counts + (2**bit - 1), mode="clip") <= values) * 2**bit
        return counts

    @cached_property
    def _arrays(self) -> list[Ints]:
        (chunk,) = self._file.column(_COLUMN).chunks
        return np.split(np.frombuffer(chunk.buffers()[1], np.int64, len(chunk)), [self._file.metadata["rows"]])


@dataclass(frozen=True)
class _LaneSums:
    """The `RunningSum` of the lane whose first row has the place `start`, after rows of the weight `before`."""

    sums: _MappedSums
    start: int
    before: int

    def take(self, indices: Ints, /) -> Ints:
        return self.sums.take(self.start + indices) - self.before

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
    all_slots = source.selection.count
    shares = {}
    start = 0
    for (label, rows), before, end in zip(buckets.rows.items(), [0, *ends], ends, strict=False):
        if end > before:
            slots = _rounded(end * all_slots, ends[-1]) - _rounded(before * all_slots, ends[-1])
            shares[label] = RowShares(_LaneSums(sums, start, before), rows.count, end - before, max(slots, 1))
        start += rows.count
    return shares, file.metadata["digest"]


def _write_sums(weights: RowNumbers, buckets: SourceBuckets, writer: ColumnWriter) -> None:
    """The sums and their guide are one array, so that they lie in one piece of the file."""
    rows = weights.selection.count
    cells = rows // _ROWS_PER_CELL + 2
    column = np.empty(rows + cells + 1, np.int64)
    sums = column[:rows]
    start = 0
    for part in _whole_weights(weights, buckets):
        sums[start : start + len(part)] = part
        start += len(part)
    np.cumsum(sums, out=sums)

    shift = (int(sums[-1]) // cells).bit_length()
    column[rows:] = np.searchsorted(sums, np.arange(cells + 1) << shift, side="right")
    writer.append({_COLUMN: column})
    ends = sums[np.cumsum([lane.count for lane in buckets.rows.values()]) - 1]
    checksum = digest(sums[indices].astype("<i8").tobytes() for indices in _in_parts(rows))
    writer.metadata.update(rows=rows, shift=shift, ends=ends.tolist(), digest=checksum)


def _whole_weights(weights: RowNumbers, buckets: SourceBuckets) -> Iterator[Ints]:
    """The weights as whole numbers, lane after lane. One above 0 stays so."""
    # Unlike `sum`, `cumsum` adds in one order on every machine.
    total = float(np.cumsum([np.cumsum(part / weights.largest)[-1] for part in weights.parts()])[-1])
    for rows in buckets.rows.values():
        own = weights.of_lane(rows)
        for part in map(own.take, _in_parts(rows.count)):
            whole = np.rint(part / weights.largest * (_TOTAL / total)).astype(np.int64)
            yield np.maximum(whole, part > 0)


def _in_parts(count: int) -> Iterator[Ints]:
    for start in range(0, count, _ROWS_AT_ONCE):
        yield np.arange(start, min(start + _ROWS_AT_ONCE, count))


def _rounded(dividend: int, divisor: int) -> int:
    return (2 * dividend + divisor) // (2 * divisor)
