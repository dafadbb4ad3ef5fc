"""Parquet and Arrow files.

A column of a file is decoded into the cache when it is first read, and other columns never are. What an uncompressed
Arrow file holds as it is needed stays in that file, and the cache gets only its records.
"""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from lightning_latents.arrays import Ints
from lightning_latents.errors import LatentsError, examples
from lightning_latents.formats.arrays.blobs import DEEPEST_NESTING, MOST_FIELDS, Stream, not_valid
from lightning_latents.formats.base import Cells, StoredField, Table, sample_files
from lightning_latents.formats.records import HEAD, HERE, IN_SHARD, UNREADABLE, locate_records
from lightning_latents.formats.tables.arrow_columns import BadValue, list_sizes, locate_column, stored_field
from lightning_latents.storage.cache.cache import DerivedFile
from lightning_latents.storage.files.base import File
from lightning_latents.storage.files.fileset import FileSet
from lightning_latents.storage.files.location import Location
from lightning_latents.storage.memory.maps import Map

_VERSION = 1  # of the decoded columns
_MOST_ROWS = 2**32  # in a file
_BATCH_BYTES = 32 * 2**20
_BATCH_ROWS = 65536
_READ_BYTES = 4 * 2**20
_END_OF_STREAM = b"\xff" * 4 + bytes(4)

Path = tuple[str, ...]  # a column, then members of structs


class ColumnarTable(Table):
    def __init__(self, format: str, location: Location, names: Sequence[str], wanted: Sequence[str]) -> None:
        self.format, self.label = format, location.label
        self._shards = [location.folder.file(name) for name in names]
        counts, schemas = [], list[tuple[File, pa.Schema]]()
        for file in self._shards:
            count, schema = _describe(format, file, location)
            counts.append(count)
            if count and not any(schema.equals(known) for _, known in schemas[-4:]):
                schemas.append((file, schema))
        schemas = schemas or [(file, schema)]  # The types in an empty file are often guesses.
        self.shard_rows = np.array(counts, np.int64)
        paths, self.fields = _common_fields(schemas, wanted)
        self._ranks = {name: rank for name, (_, rank) in paths.items()}

        files = list(self._shards) if format == "arrow" else []
        self._first_files = {}
        for name, (path, rank) in paths.items():
            self._first_files[name] = len(files)
            recipe = f"{format}-{_VERSION}-{path!a}-{rank}"
            files += [
                DerivedFile(file, location.cache, recipe, partial(_write_column, format, path, rank, count))
                for file, count in zip(self._shards, counts, strict=True)
            ]
        self.files = FileSet(files)
        self._used: dict[str, None] = {}

    def locate(self, rows: Ints, names: Sequence[str]) -> dict[str, Cells]:
        shards, places = self.split(rows)
        self._used |= dict.fromkeys(names)
        cells = {}
        for name in names:
            homes = np.stack([self._first_files[name] + shards, shards], axis=1)
            ranks = np.full(len(rows), self._ranks[name])
            found = locate_records(self.files, homes, 0, ranks, places, partial(self._not_an_array, name, rows))
            cells[name] = found if self._ranks[name] else Cells(found.spans)
        return cells

    def shard_files(self, shard: int) -> Sequence[int]:
        """Those of the columns that have been read, so that reading ahead decodes no others."""
        return [shard] * (self.format == "arrow") + [self._first_files[name] + shard for name in list(self._used)]

    def file_of(self, row: int) -> str:
        return self._shards[int(self.split(np.array([row]))[0][0])].label

    def sample(self) -> Iterable[bytes]:
        return sample_files(self._shards)

    def _not_an_array(self, name: str, rows: Ints, place: int) -> LatentsError:
        row = int(rows[place])
        return LatentsError(
            f"Column {name!r} of row {row} ({self.file_of(row)}) holds lists of different lengths, or a null inside a "
            "list, so it is no array. Mend the row, or leave it out with exclude=."
        )


@contextmanager
def _reading(format: str, file: File) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, ValueError, LookupError, OverflowError, MemoryError) as error:
        if isinstance(error, OSError) and error.errno:
            raise  # from writing the cache; Arrow's own have no number
        raise not_valid(file, format.capitalize(), error) from error


def _describe(format: str, file: File, location: Location) -> tuple[int, pa.Schema]:
    """Counting the rows of an Arrow file takes a pass over it, so the count is cached."""

    def write_count(stream: BinaryIO) -> None:
        with _reading(format, file):  # or the cache would take Arrow's `OSError` for its own
            stream.write(b"%d" % sum(batch.num_rows for batch in _arrow_batches(file.map())))

    with _reading(format, file):
        if format == "arrow":
            counted = location.cache.entry("indexes", f"{_VERSION} arrow {file.identity}", write_count)
            count, schema = int(counted.read(0, 32)), _arrow_schema(file)
        else:
            reader = pq.ParquetFile(Stream(file))
            metadata, schema = reader.metadata, reader.schema_arrow
            count = sum(metadata.row_group(number).num_rows for number in range(metadata.num_row_groups))
            if count != metadata.num_rows:
                raise ValueError(f"it claims {metadata.num_rows:,} rows, but its row groups have {count:,}")
        if not 0 <= count <= _MOST_ROWS:
            raise ValueError(f"it claims {count:,} rows, and the limit for a file is {_MOST_ROWS:,}")
    return count, schema


def _arrow_schema(file: File) -> pa.Schema:
    return (pa.ipc.open_file if file.read(0, 6) == b"ARROW1" else pa.ipc.open_stream)(Stream(file)).schema


def _arrow_batches(file_map: Map) -> Iterator[pa.RecordBatch]:
    buffer = pa.foreign_buffer(file_map.address, file_map.size, base=file_map)
    options = pa.ipc.IpcReadOptions(use_threads=False)
    if buffer[:6].to_pybytes() == b"ARROW1":
        reader = pa.ipc.open_file(buffer, options=options)
        return map(reader.get_batch, range(reader.num_record_batches))
    if buffer[-len(_END_OF_STREAM) :].to_pybytes() != _END_OF_STREAM:
        raise ValueError("it lacks the mark that ends a stream, so it may be truncated")
    return (batch for batch in pa.ipc.open_stream(buffer, options=options))


def _columns(fields: Iterable[pa.Field], parent: Path = ()) -> Iterator[tuple[Path, pa.DataType]]:
    if len(parent) > DEEPEST_NESTING:
        raise ValueError(f"its columns are nested deeper than the limit of {DEEPEST_NESTING}")
    for field in fields:
        if pa.types.is_struct(field.type):
            yield from _columns(field.type, (*parent, field.name))
        else:
            yield (*parent, field.name), field.type


def _common_fields(
    schemas: Sequence[tuple[File, pa.Schema]], wanted: Sequence[str]
) -> tuple[dict[str, tuple[Path, int]], dict[str, StoredField]]:
    """Each field's path, the rank of its recorded shapes, and its meaning. Files must agree on those that are read."""
    found: list[dict[str, tuple[Path, int, StoredField]]] = []
    for file, schema in schemas:
        columns: dict[str, tuple[Path, int, StoredField]] = {}
        found.append(columns)
        with _reading("table", file):
            for path, kind in _columns(schema):
                if ".".join(path) in columns or len(columns) >= MOST_FIELDS:
                    raise ValueError(f"it has the column {'.'.join(path)!r} twice, or more than {MOST_FIELDS:,}")
                field = stored_field(kind)
                rank = len(list_sizes(_storage_type(kind))[0]) if field.kind == "array" and field.shape is None else 0
                is_index = path[0].startswith("__index_level_")  # of pandas
                columns[".".join(path)] = path, rank, replace(field, by_default=False) if is_index else field
    common = dict(found[0])
    for (file, _), columns in zip(schemas, found, strict=True):
        for name in [name for name in found[0] | columns if found[0].get(name) != columns.get(name)]:
            if name in wanted or not wanted:
                raise LatentsError(
                    f"{file.label} and {schemas[0][0].label} disagree on the column {name!r}: "
                    f"{examples([_type_of(each.get(name)) for each in (columns, found[0])])}. Choose the files with a "
                    "glob, or other columns with fields=."
                )
            common.pop(name, None)
    return {name: column[:2] for name, column in common.items()}, {name: column[2] for name, column in common.items()}


def _type_of(column: tuple[Path, int, StoredField] | None) -> str:
    if column is None:
        return "missing"
    _, rank, field = column
    return f"{field.dtype} {field.shape or (-1,) * rank}" if field.dtype else field.kind


def _storage_type(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_dictionary(kind):
        return _storage_type(kind.value_type)
    return _storage_type(kind.storage_type) if isinstance(kind, pa.BaseExtensionType) else kind


def _write_column(format: str, path: Path, rank: int, count: int, file: File, stream: BinaryIO) -> None:
    """The records of all rows, then the values that the shard does not hold as they are."""
    file_map = file.map() if format == "arrow" else None
    done, end = 0, count * 8 * (HEAD + rank)
    with _reading(format, file):
        for batch in _arrow_batches(file_map) if file_map else _parquet_batches(file, path[0]):
            column = batch.column(path[0])
            column.validate(full=True)
            for member in path[1:]:
                column = column.flatten()[column.type.get_field_index(member)]
            if len(column) != batch.num_rows or done + len(column) > count:
                raise ValueError(f"its column {path[0]!r} does not have its {count:,} rows")
            step = max(min(_BATCH_BYTES * len(column) // max(column.get_total_buffer_size(), 1), _BATCH_ROWS), 1)
            for first in range(0, len(column), step):
                records, data = _encode(column.slice(first, step), rank, file_map, end)
                stream.seek((done + first) * 8 * (HEAD + rank))
                stream.write(records.tobytes())
                stream.seek(end)
                end += stream.write(data)
            done += len(column)
        if done != count:
            raise ValueError(f"its column {path[0]!r} has {done:,} of its {count:,} rows")


def _parquet_batches(file: File, column: str) -> Iterator[pa.RecordBatch]:
    reader = pq.ParquetFile(Stream(file), buffer_size=_READ_BYTES, pre_buffer=False)
    for number in range(reader.num_row_groups):
        group = reader.metadata.row_group(number)
        rows = max(min(_BATCH_BYTES * group.num_rows // max(group.total_byte_size, 1), _BATCH_ROWS), 1)
        yield from reader.iter_batches(rows, [number], [column], use_threads=False)


def _encode(column: pa.Array, rank: int, file_map: Map | None, start: int) -> tuple[Ints, bytes]:
    """A null has no bytes, except among floats, where it is NaN, and among objects, where it is None."""
    if pa.types.is_floating(column.type) and column.null_count:
        column = pa.array(column.to_numpy(zero_copy_only=False))
    records = np.zeros((len(column), HEAD + rank), "<i8")
    records[:, HEAD:] = -1
    rows = np.flatnonzero(column.is_valid().to_numpy(zero_copy_only=False))
    null = b""
    if stored_field(column.type).decode is json.loads:
        null = b"null"
        records[:, 1], records[:, 2] = start, len(null)
    parts, pending = list[tuple[Any, Cells]](), [rows] if len(rows) else []
    while pending:
        try:
            parts.append((rows := pending.pop(), locate_column(column, rows)))
        except BadValue:
            if len(rows) == 1:
                records[rows, 0] = UNREADABLE
            else:
                pending += np.array_split(rows, 2)
    data = [null]
    for rows, cells in parts:
        sizes, offsets = cells.spans.sizes, cells.spans.addresses - (file_map.address if file_map else 0)
        records[rows, 2] = sizes
        if rank:
            records[rows, HEAD:] = cells.shapes
        if file_map and (offsets >= 0).all() and (offsets + sizes <= file_map.size).all():
            records[rows, 0], records[rows, 1] = IN_SHARD, offsets
        else:
            records[rows, 0], records[rows, 1] = HERE, start + sum(map(len, data)) + np.cumsum(sizes) - sizes
            data.append(b"".join(cells.spans.to_bytes()))
    return records, b"".join(data)
