"""Store rows that come in any order, and later put them into shards in the order of the input.

A pile holds its rows in ascending order, each in one piece, so any range of rows takes one read of each pile. A row is
the sizes and shapes of its fields, as int64, and then their bytes.
"""

import uuid
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import pairwise

import numpy as np

from lightning_latents.arrays import Ints
from lightning_latents.errors import LatentsError
from lightning_latents.formats.latents.manifest import Fields
from lightning_latents.writing.columns import Columns, FieldRows, fields_of
from lightning_latents.writing.folder import OutputFolder
from lightning_latents.writing.records import Pile, Progress


class PileWriter:
    """Collects whole batches in memory, and stores them a pile at a time while the caller goes on."""

    def __init__(self, folder: OutputFolder, fields: Fields | None, pile_size: int) -> None:
        self.fields = fields
        self._folder = folder
        self._pile_size = pile_size
        self._rows: dict[int, bytes | str] = {}  # a row's bytes, or why it was skipped
        self._size = 0
        self._storing = ThreadPoolExecutor(1, "latents-store")
        self._in_flight: Future[None] | None = None

    def add(self, columns: Columns, rows: Sequence[int], skipped: Mapping[int, str]) -> None:
        """As `ShardWriter.add`, but the rows may have any numbers."""
        if self._in_flight and self._in_flight.done():
            self._in_flight.result()
        self.fields = self.fields or fields_of(columns)
        in_order = [columns[name] for name in self.fields or () if columns]
        encoded = {row: _encode_row(in_order, place) for place, row in enumerate(rows)}
        size = sum(map(len, encoded.values()))
        if self._size + size > self._pile_size:
            self.cut()
        self._rows |= {**encoded, **skipped}
        self._size += size

    def cut(self) -> None:
        """Start to store the rows in memory."""
        rows = self._rows
        self._rows = {}
        self._size = 0
        if self._in_flight:
            self._in_flight.result()
        if rows:
            self._in_flight = self._storing.submit(self._store, rows)

    def close(self) -> None:
        """Store all rows, and end the thread."""
        with self._storing:
            self.cut()
            if self._in_flight:
                self._in_flight.result()

    def _store(self, rows: Mapping[int, bytes | str]) -> None:
        stored = {row: value for row, value in sorted(rows.items()) if isinstance(value, bytes)}
        skipped = {row: value for row, value in rows.items() if isinstance(value, str)}
        bounds = np.cumsum([0, *map(len, stored.values())])
        pile = Pile(f"{uuid.uuid4().hex}.pile", np.array(list(stored), np.int64), bounds, skipped)
        self._folder.target.put(pile.file, stored.values())
        self._folder.record(pile, self.fields)


def sorted_batches(
    folder: OutputFolder, progress: Progress, runs: Sequence[range], batch_bytes: int
) -> Iterator[tuple[Columns, list[int], dict[int, str]]]:
    """These rows of the piles in order, as arguments for `ShardWriter.add`. Each batch has about `batch_bytes`."""
    sizes = np.zeros(max((run.stop for run in runs), default=0), np.int64)
    for pile in progress.piles:
        is_wanted = pile.rows < len(sizes)
        sizes[pile.rows[is_wanted]] = np.diff(pile.bounds)[is_wanted]
    skipped = progress.skipped
    for run in runs:
        batch_numbers = np.cumsum(sizes[run.start : run.stop]) // batch_bytes
        edges = [run.start, *(run.start + 1 + np.flatnonzero(np.diff(batch_numbers))).tolist(), run.stop]
        for start, stop in pairwise(edges):
            found = _read_rows(folder, progress.piles, start, stop)
            rows = sorted(found)
            columns = _decode_rows(progress.fields or {}, [found[row] for row in rows]) if rows else {}
            yield columns, rows, {row: skipped[row] for row in range(start, stop) if row in skipped}


def _read_rows(folder: OutputFolder, piles: Sequence[Pile], start: int, stop: int) -> dict[int, memoryview]:
    parts: list[tuple[str, Ints, list[int]]] = []
    for pile in piles:
        first, last = np.searchsorted(pile.rows, [start, stop])
        if first < last:
            parts.append((pile.file, pile.rows[first:last], pile.bounds[first : last + 1].tolist()))
    contents = folder.target.read_all([(file, (bounds[0], bounds[-1])) for file, _, bounds in parts])
    found = {}
    for (file, rows, bounds), content in zip(parts, contents, strict=True):
        if content is None or len(content) != bounds[-1] - bounds[0]:
            raise LatentsError(f"{folder.label}/{file} went missing or was cut short. Run it again.")
        for row, (begin, end) in zip(rows.tolist(), pairwise(bounds), strict=True):
            found[row] = memoryview(content)[begin - bounds[0] : end - bounds[0]]
    return found


def _encode_row(columns: Sequence[FieldRows], place: int) -> bytes:
    values = [column.data[column.bounds[place] : column.bounds[place + 1]] for column in columns]
    shapes = [column.shapes[place] for column in columns if column.shapes is not None]
    header = np.concatenate([list(map(len, values)), *shapes], dtype="<i8")
    return b"".join([header.data, *(value.data for value in values)])


def _decode_rows(fields: Fields, rows: Sequence[memoryview]) -> Columns:
    axes = [len(spec.shape or ()) if spec.fixed_shape is None else 0 for spec in fields.values()]
    header_size = 8 * (len(fields) + sum(axes))
    headers = np.frombuffer(b"".join(row[:header_size] for row in rows), "<i8").reshape(len(rows), -1)
    sizes, *shapes = np.split(headers, len(fields) + np.cumsum([0, *axes[:-1]]), axis=1)
    starts = np.full(len(rows), header_size)
    columns = {}
    for number, (name, spec) in enumerate(fields.items()):
        stops = starts + sizes[:, number]
        data = b"".join(row[start:stop] for row, start, stop in zip(rows, starts.tolist(), stops.tolist(), strict=True))
        bounds = np.cumsum([0, *sizes[:, number]])
        columns[name] = FieldRows(spec, np.frombuffer(data, np.uint8), bounds, shapes[number] if axes[number] else None)
        starts = stops
    return columns
