"""Shards laid out as `u32 n | u32 offset[n + 1] | ... | rows`."""

from collections.abc import Sequence

import numpy as np

from lightning_latents.arrays import Ints
from lightning_latents.errors import LatentsError
from lightning_latents.formats.base import Table
from lightning_latents.storage.files.base import File
from lightning_latents.storage.files.fileset import FileSet
from lightning_latents.storage.files.location import natural_key


def header_size(count: int) -> int:
    return 8 + 4 * count


def order_of_names(files: Sequence[File]) -> bytes:
    """Shows that an index lists its shards in another order, though they may all have one size."""
    order = sorted(range(len(files)), key=lambda number: natural_key(files[number].label))
    return np.array(order, "<i8").tobytes()


def damaged(file: File, problem: str) -> LatentsError:
    return LatentsError(f"{file.label} is damaged or was replaced: {problem}. Restore it, or write it again.")


class IndexedTable(Table):
    """A table whose shards an `index.json` lists, and which each start with the offsets of their rows.

    A shard's own header is compared with the index when it is first read, so opening touches no shard with rows.
    `counts` is the number of entries in each shard's offset table.
    """

    def __init__(self, label: str, files: Sequence[File], counts: Sequence[int]) -> None:
        self.label = label
        self.files = FileSet(files)
        self._counts = np.array(counts, np.int64)
        self.shard_rows = self._counts
        self._starts = np.zeros(len(files), np.int64)  # of each shard's first row; 0 until the shard is checked
        self._check_empty_shards()

    def _check_empty_shards(self) -> None:
        """No row leads to a shard that the index calls empty, so a wrong count would lose its rows unnoticed."""
        empty = np.flatnonzero(self._counts == 0)
        if len(empty):
            self._check_counts(empty)
            self.files.release()

    def _check_counts(self, shards: Ints) -> None:
        found = self.files.numbers(shards, 0, "<u4", 1)[:, 0].astype(np.int64)
        self._expect(shards, found, self._counts[shards], "its header counts {:,} rows, but the index says {:,}")

    def _first_offsets(self, shards: Ints) -> Ints:
        """Where the rows start in each of these shards, after checking those that are new."""
        starts = self._starts[shards]
        if starts.all():
            return starts
        self._check_shards(np.unique(shards[starts == 0]))
        return self._starts[shards]

    def _check_shards(self, shards: Ints) -> None:
        self._check_counts(shards)
        counts = self._counts[shards]
        starts = self.files.numbers(shards, 4, "<u4", 1)[:, 0].astype(np.int64)
        ends = self.files.numbers(shards, 4 + 4 * counts, "<u4", 1)[:, 0].astype(np.int64)
        sizes = np.array([self.files.files[shard].size for shard in shards.tolist()])
        self._expect(shards, ends, sizes, "its rows end at byte {:,}, but it has {:,} bytes")
        self._check_layout(shards, 8 + 4 * counts, starts, ends)
        self._starts[shards] = starts

    def _check_layout(self, shards: Ints, header_ends: Ints, starts: Ints, ends: Ints) -> None:
        self._expect(shards, starts, header_ends, "its rows start at byte {:,}, but its header ends at {:,}")

    def _expect(self, shards: Ints, found: Ints, expected: Ints, problem: str) -> None:
        wrong = found != expected
        if wrong.any():
            first = int(wrong.argmax())
            raise damaged(self.files.files[shards[first]], problem.format(int(found[first]), int(expected[first])))
