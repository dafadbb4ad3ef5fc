"""Rows laid out as a `u32` size for each column that needs one, then the columns back to back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import numpy.typing as npt

from lightning_latents.arrays import Ints
from lightning_latents.errors import LatentsError
from lightning_latents.formats.base import Cells, StoredField, spread
from lightning_latents.formats.indexed.headers import ArrayHeader, BadRow, all_alike
from lightning_latents.formats.indexed.shards import IndexedTable
from lightning_latents.storage.files.base import File
from lightning_latents.storage.memory.spans import Spans

_LARGEST_ARRAY_HEADER = 1024
_SHARDS_SEARCHED_FOR_DTYPE = 16
_LONGEST_HEAD = 192


@dataclass(frozen=True)
class Column:
    field: StoredField
    size: int | None = None  # None where each row records it
    header: type[ArrayHeader] | None = None  # what precedes an array's data in each row


class RowTable(IndexedTable):
    def __init__(self, label: str, files: Sequence[File], counts: Sequence[int], columns: Mapping[str, Column]) -> None:
        super().__init__(label, files, counts)
        sizes = [column.size for column in columns.values()]
        self._size_count = sizes.count(None)
        self._fixed_bytes = 4 * self._size_count + sum(filter(None, sizes))
        # Each visit to a row misses the processor's caches, so the small columns that follow its sizes come with them.
        self._head_bytes = 4 * self._size_count
        # Per column: the constant bytes before it, the number of recorded sizes before it, and its own size.
        self._places: dict[str, tuple[int, int, int | None]] = {}
        constant, recorded = 4 * self._size_count, 0
        for name, size in zip(columns, sizes, strict=True):
            self._places[name] = constant, recorded, size
            constant, recorded = constant + (size or 0), recorded + (size is None)

        self._headers: dict[str, ArrayHeader] = {}
        for name, column in columns.items():
            if column.header:
                self._headers[name] = column.header(column.field.dtype or self._stored_dtype(name, column.header))
        self.fields = {
            name: replace(column.field, dtype=self._headers[name].dtype) if column.header else column.field
            for name, column in columns.items()
        }

    def locate(self, rows: Ints, names: Sequence[str]) -> dict[str, Cells]:
        cells = {}
        for name, (spans, fronts) in self._columns(rows, names).items():
            try:
                cells[name] = self._headers[name].strip(spans, fronts) if name in self._headers else Cells(spans)
            except BadRow as bad:
                raise self._bad_field(name, int(rows[bad.place]), bad) from None
        return cells

    def _columns(self, rows: Ints, names: Sequence[str]) -> dict[str, tuple[Spans, Spans]]:
        """Each column, and the same from the quickest place that holds at least its array's header."""
        shards, places = self.split(rows)
        starts = self._first_offsets(shards)
        if not self._size_count:
            starts += places * self._fixed_bytes
            whole = partial(self.files.spans, shards)
            found = {name: whole(starts + self._places[name][0], self._places[name][2] or 0) for name in names}
            return {name: (spans, spans) for name, spans in found.items()}

        starts, ends = self.files.numbers(shards, 4 + 4 * places, "<u4", 2).T.astype(np.int64, order="C")
        extents = ends - starts
        self._check_extents(rows, extents, extents < self._fixed_bytes, self._fixed_bytes)
        spans = self.files.spans(shards, starts, extents)
        heads = spans.gather(min(self._head_bytes, int(extents.min())))
        recorded = np.ascontiguousarray(heads[:, : 4 * self._size_count]).view("<u4")
        # Where all rows agree, as they mostly do, the sums below are of plain integers.
        sizes = recorded[0].tolist() if all_alike(recorded) else list(recorded.T.astype(np.int64, order="C"))
        before = [0]
        for size in sizes:
            before.append(before[-1] + size)
        needed = before[-1] + self._fixed_bytes
        self._check_extents(rows, extents, extents != needed, needed)

        columns, wanted, copies = {}, 4 * self._size_count, Spans.of_rows(heads)
        for name in names:
            constant, number, size = self._places[name]
            offsets, size = constant + before[number], sizes[number] if size is None else size
            column = front = spans.narrow(offsets, size)
            header = self._headers.get(name)
            length = np.minimum(size, header.usual_length) if header else size
            if (end := int(np.max(offsets + length))) <= heads.shape[1]:
                front = copies.narrow(offsets, length)
            wanted = max(wanted, end) if end <= _LONGEST_HEAD else wanted
            columns[name] = (column if header else front), front
        self._head_bytes = max(self._head_bytes, wanted)
        return columns

    def _check_extents(self, rows: Ints, extents: Ints, wrong: npt.NDArray[np.bool_], needed: Ints | int) -> None:
        if wrong.any():
            first = int(wrong.argmax())
            row, size = int(rows[first]), int(np.broadcast_to(needed, rows.shape)[first])
            raise LatentsError(
                f"Row {row} ({self.file_of(row)}) is damaged: its offsets give it {int(extents[first]):,} bytes, but "
                f"its fields need {size:,}. Restore the file, or write it again with the same fields in every row."
            )

    def _bad_field(self, name: str, row: int, bad: BadRow) -> LatentsError:
        return LatentsError(
            f"Field {name!r} of row {row} ({self.file_of(row)}) {bad.problem}. "
            "Restore the file or write it again, or leave the row out with exclude=."
        )

    def _stored_dtype(self, name: str, header: type[ArrayHeader]) -> str:
        """The dtype of the first array in a column where each row records its own."""
        filled = np.flatnonzero(self._counts)
        row = 0
        try:
            if len(filled) and (head := self._peek(self.files.files[filled[0]], name)):
                return header.dtype_of(head)
            for shard in filled[spread(len(filled), _SHARDS_SEARCHED_FOR_DTYPE)]:
                rows = np.arange(self.shard_ends[shard] - self._counts[shard], self.shard_ends[shard])
                spans = self._columns(rows, [name])[name][0]
                for place in np.flatnonzero(spans.sizes)[:1]:
                    row = int(rows[place])
                    return header.dtype_of(spans[place : place + 1].to_bytes()[0])
        except BadRow as bad:
            raise self._bad_field(name, row, bad) from None
        finally:
            self.files.release()
        return "uint8"

    def _peek(self, file: File, name: str) -> bytes:
        """The start of a column in a shard's first row, by small reads that do not download a remote file."""
        start = int.from_bytes(file.read(4, 4), "little")
        recorded = file.read(start, 4 * self._size_count)
        sizes = [int.from_bytes(recorded[4 * at : 4 * at + 4], "little") for at in range(self._size_count)]
        if start + sum(sizes) + self._fixed_bytes != int.from_bytes(file.read(8, 4), "little"):
            return b""  # Reading the shard in full will say what is wrong with it.
        constant, number, size = self._places[name]
        size = sizes[number] if size is None else size
        return file.read(start + constant + sum(sizes[:number]), min(size, _LARGEST_ARRAY_HEADER))
