"""Where the values of HDF5 datasets lie in files, as few runs of bytes as their chunks allow.

All arrays of a source are thought of as lying end to end on one *line*. A *run* is a part of the line that lies in one
piece in a file: the user's own, or the converted copy of one of its fields. A row is a range on the line.
"""

from array import array
from typing import Any

import numpy as np

from lightning_latents.arrays import Ints, numbered_repeats
from lightning_latents.formats.derived import ColumnFile
from lightning_latents.formats.samples.index import IndexWriter
from lightning_latents.storage.files.fileset import FileSet
from lightning_latents.storage.memory.spans import Spans

# The index's columns. No dataset's name starts with a slash. The first record holds the numbers of all.
_COLUMNS = ("/starts", "/files", "/shifts")


class RunsWriter:
    """Lays arrays on the line, one after another."""

    def __init__(self) -> None:
        self._length = 0
        self._columns = [array("q") for _ in _COLUMNS]

    def add(self, size: int, file: int, starts: Ints, offsets: Ints) -> int:
        """Add an array whose runs begin at `starts` within it, and at `offsets` in a file. Returns its own start."""
        start = self._length
        self._length += size
        starts = start + starts
        for column, numbers in zip(self._columns, (starts, np.full_like(starts, file), offsets - starts), strict=True):
            column.frombytes(numbers.tobytes())
        return start

    def finish(self, index: IndexWriter, records: int) -> None:
        for name, column in zip(_COLUMNS, self._columns, strict=True):
            index.hold(name, "bytes", None, [column.tobytes(), *[b""] * (records - 1)])


class Runs:
    """Finds ranges of the line in `files`. The runs may be millions, so they stay in the mapped index."""

    def __init__(self, index: ColumnFile, files: FileSet) -> None:
        self._index = index
        self._files = files
        self._mapped: list[Ints] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_mapped": None}

    def within_runs(self, starts: Ints, sizes: Ints) -> Spans:
        """Ranges that each lie in one run, as a slice of a dataset does. None may be empty."""
        run_starts, files, shifts = self._columns()
        runs = np.searchsorted(run_starts, starts, side="right") - 1
        return self._files.spans(files.take(runs), starts + shifts.take(runs), sizes)

    def anywhere(self, starts: Ints, sizes: Ints) -> Spans:
        """Any ranges. One that lies in several runs is put together in memory."""
        run_starts = self._columns()[0]
        firsts = np.searchsorted(run_starts, starts, side="right") - 1
        counts = np.where(sizes > 0, np.searchsorted(run_starts, starts + sizes) - firsts, 0)
        whole, broken, empty = map(np.flatnonzero, (counts == 1, counts > 1, counts == 0))
        parts = [(empty, Spans.of_values([b""] * len(empty)))]
        if len(whole):
            parts.append((whole, self.within_runs(starts[whole], sizes[whole])))
        if len(broken):
            parts.append((broken, self._put_together(starts[broken], sizes[broken], firsts[broken], counts[broken])))
        return Spans.merge(len(starts), parts)

    def _put_together(self, starts: Ints, sizes: Ints, firsts: Ints, counts: Ints) -> Spans:
        owners, numbers = numbered_repeats(counts)
        piece_starts = np.maximum(self._columns()[0][firsts[owners] + numbers], starts[owners])
        piece_stops = np.roll(piece_starts, -1)
        piece_stops[np.cumsum(counts) - 1] = starts + sizes
        copy = self.within_runs(piece_starts, piece_stops - piece_starts).concatenated()
        return Spans.within(copy, np.cumsum(sizes) - sizes, sizes)

    def _columns(self) -> list[Ints]:
        if self._mapped is None:
            buffers = (self._index.column(name)[0].as_buffer() for name in _COLUMNS)
            self._mapped = [np.frombuffer(buffer, np.int64) for buffer in buffers]
        return self._mapped
