"""Rows laid out as a `u32` size for each column that needs one, then the columns back to back."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace

import numpy as np
import numpy.typing as npt

from lightning_latents.arrays import Ints
from lightning_latents.errors import BadRow, LatentsError
from lightning_latents.formats.base import Cells, StoredField, spread
from lightning_latents.formats.indexed.headers import ArrayHeader, all_alike
from lightning_latents.formats.indexed.shards import IndexedTable
from lightning_latents.storage.files.base import File, LocalFile
from lightning_latents.storage.memory.page_hints import reading_parts, reads_parts, request_pages
from lightning_latents.storage.memory.spans import Spans

_LARGEST_ARRAY_HEADER = 1024
_SHARDS_SEARCHED_FOR_DTYPE = 16
_LONGEST_HEAD = 192
_WIDE_ROW = 2**16  # bytes
_SMALL_PART = 1 / 4


@dataclass(frozen=True)
class Column:
    """How one field is stored in each row."""

    field: StoredField
    size: int | None = None  # None where each row records it
    header: type[ArrayHeader] | None = None  # what precedes an array's data in each row


@dataclass(frozen=True)
class _Place:
    """Where a column lies in a row."""

    fixed_before: int  # the bytes before it that are the same in every row
    recorded_before: int  # the columns before it whose size the row records
    size: int | None


class RowTable(IndexedTable):
    """Finds the columns in the rows of MDS and LitData, which both lay a row out in this way."""

    def __init__(self, label: str, files: Sequence[File], counts: Sequence[int], columns: Mapping[str, Column]) -> None:
        super().__init__(label, files, counts)
        sizes = [column.size for column in columns.values()]
        self._size_count = sizes.count(None)
        self._fixed_bytes = 4 * self._size_count + sum(filter(None, sizes))
        # Each visit to a row misses the processor's caches, so the small columns that follow its sizes come with them.
        self._head_bytes = 4 * self._size_count
        self._places: dict[str, _Place] = {}
        fixed_before = 4 * self._size_count
        recorded_before = 0
        for name, column in columns.items():
            self._places[name] = _Place(fixed_before, recorded_before, column.size)
            if column.size is None:
                recorded_before += 1
            else:
                fixed_before += column.size

        self._headers: dict[str, ArrayHeader] = {}
        fields = {}
        for name, column in columns.items():
            fields[name] = column.field
            if column.header:
                dtype = column.field.dtype or self._stored_dtype(name, column.header)
                self._headers[name] = column.header(dtype)
                fields[name] = replace(column.field, dtype=dtype)
        self.fields = fields

    def locate(self, rows: Ints, names: Sequence[str]) -> dict[str, Cells]:
        cells = {}
        for name, (spans, fronts) in self._columns(rows, names).items():
            try:
                cells[name] = self._headers[name].strip(spans, fronts) if name in self._headers else Cells(spans)
            except BadRow as bad:
                # With `flatten`, `exclude` counts other rows than these. `verify` gives the numbers that it takes.
                way_out = "To leave such rows out, list them with `lightning-latents verify`."
                raise LatentsError(f"{self._describe_bad(name, int(rows[bad.row]), bad)} {way_out}") from None
        return cells

    def is_small_part(self, names: Collection[str]) -> bool:
        """It goes by the first row. A shard in the cache is in memory when it is read, so it is not asked for."""
        filled = np.flatnonzero(self._counts)
        file = self.files.files[filled[0]] if len(filled) else None
        if not isinstance(file, LocalFile) or file.size < _WIDE_ROW * self._counts[filled[0]]:
            return False
        sizes = {name: size for name, (_, size) in self._first_row(file).items()}
        wanted = [sizes[name] for name in names if name in sizes]
        return bool(wanted) and sum(wanted) < _SMALL_PART * sum(sizes.values())

    def _columns(self, rows: Ints, names: Sequence[str]) -> dict[str, tuple[Spans, Spans]]:
        """Each column, and the same from the quickest place that holds at least its array's header."""
        shards, places = self.split(rows)
        first_offsets = self._first_offsets(shards)  # also checks each shard when it is first read
        if self._size_count:
            return self._uneven_columns(rows, shards, places, names)
        starts = first_offsets + places * self._fixed_bytes
        columns = {}
        for name in names:
            place = self._places[name]
            spans = self.files.spans(shards, starts + place.fixed_before, place.size or 0)
            columns[name] = spans, spans
        return columns

    def _uneven_columns(
        self, rows: Ints, shards: Ints, places: Ints, names: Sequence[str]
    ) -> dict[str, tuple[Spans, Spans]]:
        starts, ends = self.files.numbers(shards, 4 + 4 * places, "<u4", 2).T.astype(np.int64, order="C")
        extents = ends - starts
        self._check_extents(rows, extents, extents < self._fixed_bytes, self._fixed_bytes)
        head_bytes = min(self._head_bytes, int(extents.min()))
        # Of wide rows, only the sizes and then the wanted columns are requested from the disk.
        requests_columns = self.files.request_rows and not reads_parts() and extents.mean() >= _WIDE_ROW
        with reading_parts() if requests_columns else nullcontext():
            spans = self.files.spans(shards, starts, extents)
        if requests_columns:
            request_pages(spans.narrow(0, head_bytes))
        heads = spans.gather(head_bytes)
        recorded = np.ascontiguousarray(heads[:, : 4 * self._size_count]).view("<u4")
        # Where all rows agree, as they mostly do, the sums below are of plain integers.
        sizes = recorded[0].tolist() if all_alike(recorded) else list(recorded.T.astype(np.int64, order="C"))
        before = [0]
        for size in sizes:
            before.append(before[-1] + size)
        needed = before[-1] + self._fixed_bytes
        self._check_extents(rows, extents, extents != needed, needed)

        columns = {}
        copied_heads = Spans.of_rows(heads)
        for name in names:
            place = self._places[name]
            offsets = place.fixed_before + before[place.recorded_before]
            size = sizes[place.recorded_before] if place.size is None else place.size
            column = spans.narrow(offsets, size)
            if requests_columns:
                request_pages(column)

            header = self._headers.get(name)
            front_size = np.minimum(size, header.usual_length) if header else size
            front_end = int(np.max(offsets + front_size))
            front = copied_heads.narrow(offsets, front_size) if front_end <= heads.shape[1] else column
            if self._head_bytes < front_end <= _LONGEST_HEAD:
                self._head_bytes = front_end
            columns[name] = (column, front) if header else (front, front)
        return columns

    def _check_extents(self, rows: Ints, extents: Ints, wrong: npt.NDArray[np.bool_], needed: Ints | int) -> None:
        if wrong.any():
            first = int(wrong.argmax())
            row = int(rows[first])
            size = int(np.broadcast_to(needed, rows.shape)[first])
            raise LatentsError(
                f"Row {row} ({self.file_of(row)}) is damaged: its offsets give it {int(extents[first]):,} bytes, but "
                f"its fields need {size:,}. Restore the file, or write it again with the same fields in every row."
            )

    def _describe_bad(self, name: str, row: int, bad: BadRow) -> str:
        return f"Field {name!r} of row {row} ({self.file_of(row)}) {bad.problem}. Restore the file or write it again."

    def _stored_dtype(self, name: str, header: type[ArrayHeader]) -> str:
        """The dtype of the first array in a column where each row records its own."""
        filled = np.flatnonzero(self._counts)
        row = 0
        try:
            head = self._peek(self.files.files[filled[0]], name) if len(filled) else b""
            if head:
                return header.dtype_of(head)
            for shard in filled[spread(len(filled), _SHARDS_SEARCHED_FOR_DTYPE)]:
                rows = np.arange(self.shard_ends[shard] - self._counts[shard], self.shard_ends[shard])
                spans, _ = self._columns(rows, [name])[name]
                first = np.flatnonzero(spans.sizes)[:1]
                if len(first):
                    row = int(rows[first[0]])
                    return header.dtype_of(spans[first].to_bytes()[0])
        except BadRow as bad:
            raise LatentsError(self._describe_bad(name, row, bad)) from None
        finally:
            self.files.release()
        return "uint8"

    def _peek(self, file: File, name: str) -> bytes:
        """The start of a column in a shard's first row. If that is damaged, reading the shard in full will say so."""
        offset, size = self._first_row(file).get(name, (0, 0))
        return file.read(offset, min(size, _LARGEST_ARRAY_HEADER)) if size else b""

    def _first_row(self, file: File) -> dict[str, tuple[int, int]]:
        """Each column's offset and size, unless the row is damaged. Its small reads do not download a remote file."""
        start = int.from_bytes(file.read(4, 4), "little")
        end = int.from_bytes(file.read(8, 4), "little")
        recorded = file.read(start, 4 * self._size_count)
        sizes = [int.from_bytes(recorded[4 * at : 4 * at + 4], "little") for at in range(self._size_count)]
        if start + sum(sizes) + self._fixed_bytes != end:
            return {}
        columns = {}
        for name, place in self._places.items():
            offset = start + place.fixed_before + sum(sizes[: place.recorded_before])
            columns[name] = offset, sizes[place.recorded_before] if place.size is None else place.size
        return columns
