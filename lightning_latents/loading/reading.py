"""Read a plan's batches. None of the user's code runs here, so a background thread can do it."""

import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import repeat

import numpy as np

from lightning_latents.arrays import Ints
from lightning_latents.dataset.batch.chunk import Allocate, Batch, Chunk
from lightning_latents.dataset.lanes import Lanes
from lightning_latents.loading.cached_shards import CachedShards
from lightning_latents.order.plan import Draws, Plan

# Rows are planned and located many batches at a time, up to these bounds. Locating is usually arithmetic. Where it is
# slow it has read or decoded the rows, which takes memory and holds up the next batch, so the bound is lower.
_MOST_ROWS, _MOST_BATCHES = 32_768, 1024
_MOST_BYTES = 256 * 2**20
_MOST_BYTES_IF_SLOW = 16 * 2**20
_SLOW_SECONDS, _SLOW_SECONDS_PER_ROW, _SLOW_SECONDS_PER_BYTE = 1e-3, 1e-6, 1e-10


@dataclass(frozen=True)
class Located:
    """Who the rows of several batches are."""

    draws: Draws
    sources: Ints
    rows: Ints
    seeds: Ints


@dataclass(slots=True)
class RawBatch:
    values: Batch
    located: Located
    places: slice  # of its rows in `located`
    key: int


@dataclass(frozen=True)
class Copies:
    """A job for each of some batches of a chunk.

    Jobs are made one by one. Thousands of waiting objects would make Python collect all its garbage again and again,
    which stops a process that has imported torch for a tenth of a second.
    """

    copy: Callable[[int], RawBatch]
    numbers: range

    def __len__(self) -> int:
        return len(self.numbers)

    def __iter__(self) -> Iterator[Callable[[], RawBatch]]:
        return map(partial, repeat(self.copy), self.numbers)

    def without_first(self, count: int) -> "Copies":
        return Copies(self.copy, self.numbers[count:])


@dataclass(frozen=True)
class BatchReader:
    lanes: Lanes
    training: bool
    needs_seeds: bool
    pad_longest: bool  # false if a per-row transform comes first
    cached: CachedShards

    def locate(self, plan: Plan, batches: Ints) -> Located:
        draws = plan.draw(batches)
        sources, rows = self.lanes.stored_rows(draws.lanes, draws.indices)
        seeds = plan.row_seeds(draws.lanes, draws.items, rows) if self.needs_seeds else rows
        return Located(draws, sources, rows, seeds)

    def read(self, plan: Plan, batches: range, allocate: Allocate | None) -> Generator[RawBatch, None, None]:
        """Each batch is copied when it is asked for, in the asking thread."""
        with closing(self.copies(plan, batches, allocate)) as chunks:
            for copies in chunks:
                yield from map(_call, copies)
                del copies

    def copies(
        self, plan: Plan, batches: range, allocate: Allocate | None, count: int = 1
    ) -> Generator[Copies, None, None]:
        """Locate a chunk of batches at each step, which requests their pages. Any thread may then copy them.

        The first chunk has `count` batches, so that the first batch comes soon. Later ones grow.
        """
        for located, chunk in self._chunks(plan, batches, count):
            keys = located.draws.batch_keys.tolist()
            yield Copies(partial(self._copy, located, chunk, keys, allocate), range(len(keys)))
            del chunk

    def _copy(self, located: Located, chunk: Chunk, keys: list[int], allocate: Allocate | None, at: int) -> RawBatch:
        start, stop = located.draws.bounds[at : at + 2]
        values = chunk.batch(start, stop, allocate, pad_longest=self.pad_longest)
        return RawBatch(values, located, slice(start, stop), keys[at])

    def _chunks(self, plan: Plan, batches: range, count: int) -> Generator[tuple[Located, Chunk], None, None]:
        window, is_tight = (self.cached.window(plan), self.cached.is_tight()) if self.cached else (0, False)
        while batches:
            # While the last chunk is copied, the next epoch's first is located. So it must not be short.
            count = len(batches) // 2 if count < len(batches) < 2 * count else count
            numbers = batches[:count]
            located = self.locate(plan, np.arange(numbers.start, numbers.stop, numbers.step))
            if self.cached:
                count = self.cached.hold(located.sources, located.rows, located.draws.bounds, window, is_tight)
                if count < len(numbers):
                    numbers = batches[:count]
                    located = self.locate(plan, np.arange(numbers.start, numbers.stop, numbers.step))
            batches = batches[count:]
            started = time.thread_time()
            chunk = self.lanes.chunk(located.sources, located.rows, located.seeds if self.training else None)
            count = self._next_count(count, len(located.rows), time.thread_time() - started)
            yield located, chunk
            del chunk

    def read_one(self, source: int, row: int, seed: int) -> Batch:
        chunk = self.lanes.chunk(np.array([source]), np.array([row]), np.array([seed]) if self.training else None)
        return chunk.batch(0, 1, pad_longest=self.pad_longest)

    def _next_count(self, count: int, rows: int, seconds: float) -> int:
        row_bytes = self.lanes.row_bytes
        is_slow = seconds > _SLOW_SECONDS + rows * (_SLOW_SECONDS_PER_ROW + _SLOW_SECONDS_PER_BYTE * row_bytes)
        most_rows = min(len(self.lanes.readers), 2) * _MOST_ROWS  # each source pays NumPy's overhead anew
        most_rows = min(most_rows, (_MOST_BYTES_IF_SLOW if is_slow else _MOST_BYTES) // row_bytes)
        return max(1, min(4 * count, count * most_rows // rows, _MOST_BATCHES))


def _call(copy: Callable[[], RawBatch]) -> RawBatch:
    return copy()
