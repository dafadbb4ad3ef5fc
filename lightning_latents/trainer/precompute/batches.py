"""Which rows a rank encodes, and in which batches."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from lightning_latents.arrays import Ints


class Batches:
    """The batches that cover some runs of rows. They break at multiples of `size`, as those of a whole run would.

    So a row meets the same neighbours after a restart and on any number of ranks, and gets the same padding.
    """

    def __init__(self, runs: Sequence[range], size: int) -> None:
        self.runs = runs
        self.size = size

    def __len__(self) -> int:
        return sum(len(self._numbers(run)) for run in self.runs)

    def __iter__(self) -> Iterator[list[int]]:
        for run in self.runs:
            for number in self._numbers(run):
                yield list(self._rows(run, range(number, number + 1)))

    def share(self, rank: int, world_size: int) -> "Batches":
        """One rank's batches. They are consecutive, so that they make few shards, and may be none."""
        start = math.ceil(len(self) * rank / world_size)
        stop = math.ceil(len(self) * (rank + 1) / world_size)
        runs = []
        for run in self.runs:
            numbers = self._numbers(run)
            own = numbers[max(start, 0) : max(stop, 0)]
            if own:
                runs.append(self._rows(run, own))
            start -= len(numbers)
            stop -= len(numbers)
        return Batches(runs, self.size)

    def _numbers(self, run: range) -> range:
        """The numbers of the batches that a run touches."""
        return range(run.start // self.size, math.ceil(run.stop / self.size))

    def _rows(self, run: range, numbers: range) -> range:
        """The rows of a run that lie in these batches."""
        return range(max(run.start, numbers.start * self.size), min(run.stop, numbers.stop * self.size))


class ListedBatches:
    """Batches of any rows, such as those of one bucket. Batch `i` is `rows[bounds[i] : bounds[i + 1]]`."""

    def __init__(self, rows: Ints, bounds: Ints) -> None:
        self.rows = rows
        self.bounds = bounds

    @classmethod
    def of(cls, batches: Sequence[Sequence[int] | Ints]) -> "ListedBatches":
        rows = np.concatenate([np.empty(0, np.int64), *batches], dtype=np.int64, casting="unsafe")
        return cls(rows, np.cumsum([0, *map(len, batches)]))

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def __iter__(self) -> Iterator[list[int]]:
        for start, stop in pairwise(self.bounds):
            yield self.rows[start:stop].tolist()

    def __add__(self, other: "ListedBatches") -> "ListedBatches":
        bounds = np.concatenate([self.bounds, other.bounds[1:] + len(self.rows)])
        return ListedBatches(np.concatenate([self.rows, other.rows]), bounds)

    def without_repeats(self) -> "ListedBatches":
        return self._only(np.sort(np.unique(self.rows, return_index=True)[1]))

    def within(self, runs: Sequence[range]) -> "ListedBatches":
        """Only the rows that lie in these ascending runs."""
        edges = [edge for run in runs for edge in (run.start, run.stop)]
        return self._only(np.flatnonzero(np.searchsorted(edges, self.rows, side="right") % 2))

    def share(self, rank: int, world_size: int) -> "ListedBatches":
        """One rank's batches. They are consecutive, which a `LatentLoader` reads best, and may be none."""
        start = math.ceil(len(self) * rank / world_size)
        stop = math.ceil(len(self) * (rank + 1) / world_size)
        return self._only(np.arange(self.bounds[start], self.bounds[stop]))

    def _only(self, places: Ints) -> "ListedBatches":
        """A batch that keeps no row goes."""
        return ListedBatches(self.rows[places], np.unique(np.searchsorted(places, self.bounds)))
