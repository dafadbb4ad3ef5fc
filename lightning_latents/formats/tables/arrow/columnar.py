"""Parquet and Arrow files as a table. A file's column is decoded when it is first read, and other columns never are."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import BinaryIO

import numpy as np
import pyarrow as pa

from lightning_latents.arrays import Ints
from lightning_latents.errors import LatentsError
from lightning_latents.formats.base import Cells, Checksum, FileSeries, Table, sample_files
from lightning_latents.formats.derived import write_columns
from lightning_latents.formats.tables.arrow import arrow_ipc, parquet
from lightning_latents.formats.tables.arrow.arrow_columns import NoPythonValue
from lightning_latents.formats.tables.arrow.arrow_errors import reading
from lightning_latents.formats.tables.arrow.arrow_schema import LeafColumn, common_leaves
from lightning_latents.formats.tables.arrow.decoded import DecodedField, write_field
from lightning_latents.formats.tables.pandas_index import UNNAMED_IN_ARROW, range_index, stored_index_columns
from lightning_latents.storage.cache.cache import Cache, DerivedFile
from lightning_latents.storage.files.base import File
from lightning_latents.storage.files.fileset import FileSet
from lightning_latents.storage.files.location import Location
from lightning_latents.storage.memory.maps import Map
from lightning_latents.storage.remote.ranges import in_parallel

_VERSION = 2  # of the decoded columns
_MOST_ROWS = 2**32  # in a file


@dataclass(frozen=True)
class _FileFacts:
    """What opening learns of a file. A `RangeIndex` of pandas counts as one of its columns."""

    is_arrow: bool
    rows: int
    range_index: tuple[str, range] | None
    mark: bytes  # tells this file from others


class ColumnarTable(Table):
    """The rows of Parquet or Arrow files, each of which is a shard. `wanted` holds the names that `fields` gives."""

    missing_word = "null"

    def __init__(self, format: str, location: Location, names: Sequence[str], wanted: Sequence[str]) -> None:
        self.format = format
        self.label = location.label
        self._origins = [location.folder.file(name) for name in names]
        self._is_mapped = format == "arrow"
        shards, schemas = self._describe_files(location.cache)
        self.shard_rows = np.array([shard.rows for shard in shards], np.int64)
        self._marks = [shard.mark for shard in shards]
        leaves = self._choose_fields(shards, schemas, wanted)

        files: list[File] = list(self._origins) if self._is_mapped else []
        first_files = {}
        for name, leaf in leaves.items():
            first_files[name] = len(files)
            recipe = f"{format}-{_VERSION}-{leaf.path!a}-{leaf.rank}"
            for origin, shard in zip(self._origins, shards, strict=True):
                files.append(DerivedFile(origin, location.cache, recipe, partial(_decode, shard, leaf)))
        self.files = FileSet(files)
        self._decoded = {
            name: DecodedField(leaf, self.files, first_files[name], self.shard_rows) for name, leaf in leaves.items()
        }
        self._read_names: dict[str, None] = {}
        self._has_checksums: dict[int, bool] = {}  # for the shards that have been asked about

    def locate(self, rows: Ints, names: Sequence[str]) -> dict[str, Cells]:
        shards, places = self.split(rows)
        self._read_names |= dict.fromkeys(names)
        return {name: self._decoded[name].cells(shards, places, partial(self._no_array, name, rows)) for name in names}

    def shard_files(self, shard: int) -> Sequence[int]:
        """Those of the columns that have been read, so that reading ahead decodes no others."""
        decoded = [self._decoded[name].first_file + shard for name in list(self._read_names)]
        return [shard, *decoded] if self._is_mapped else decoded

    def file_of(self, row: int) -> str:
        shards, _ = self.split(np.array([row]))
        return self._origins[int(shards[0])].label

    def sample(self) -> Iterable[bytes]:
        return sample_files(self._origins)

    def file_series(self, names: Sequence[str]) -> Sequence[FileSeries]:
        return [FileSeries(names, self._origins, self.sample(), self._marks, "part")]

    def checksums(self, rows: Ints) -> Iterator[Checksum]:
        if self.format != "parquet":
            return
        shards, _ = self.split(rows)
        for shard in np.unique(shards).tolist():
            file = self._origins[shard]
            if shard not in self._has_checksums:
                self._has_checksums[shard] = parquet.has_page_checksums(file)
            if self._has_checksums[shard]:
                yield Checksum(file.label, self.shard_range(shard), partial(parquet.compare_page_checksums, file))

    def _describe_files(self, cache: Cache) -> tuple[list[_FileFacts], list[tuple[str, pa.Schema]]]:
        """All shards, and the label and schema of those with rows: the types in an empty file are often guesses."""
        shards = []
        schemas = []
        for file, (rows, schema, mark) in zip(self._origins, self._read_footers(cache), strict=True):
            if not 0 <= rows <= _MOST_ROWS:
                raise LatentsError(
                    f"{file.label} claims {rows:,} rows, and the limit for a file is {_MOST_ROWS:,}. "
                    "If that count is right, split the file."
                )
            with reading(self.format.capitalize(), file):
                index = range_index(schema, rows)
                if index:
                    schema = schema.append(pa.field(index[0], pa.int64()))
            shards.append(_FileFacts(self._is_mapped, rows, index, mark))
            if rows:
                schemas.append((file.label, schema))
        return shards, schemas or [(file.label, schema)]

    def _read_footers(self, cache: Cache) -> Iterable[tuple[int, pa.Schema, bytes]]:
        if self._is_mapped:
            return (arrow_ipc.describe(file, cache) for file in self._origins)
        if any(file.is_remote for file in self._origins):
            return in_parallel(parquet.describe, self._origins)
        return map(parquet.describe, self._origins)

    def _choose_fields(
        self, shards: Sequence[_FileFacts], schemas: Sequence[tuple[str, pa.Schema]], wanted: Sequence[str]
    ) -> dict[str, LeafColumn]:
        """Set `fields` and `index_columns`. An index is read by default only if it is a column with a name."""
        _, first_schema = schemas[0]
        ranges = dict.fromkeys(shard.range_index[0] for shard in shards if shard.range_index)
        with reading(self.format.capitalize(), self._origins[0]):
            indexes = dict.fromkeys([*stored_index_columns(first_schema), *ranges])
            unread = {UNNAMED_IN_ARROW, *ranges, *(name for name in indexes if name.startswith("__index_level_"))}
            leaves = common_leaves(schemas, wanted, unread)
        # pandas gives every table an index. One that only counts each file's rows tells nothing.
        if all(shard.range_index == (UNNAMED_IN_ARROW, range(shard.rows)) for shard in shards if shard.rows):
            leaves.pop(UNNAMED_IN_ARROW, None)
        self.index_columns = [name for name in indexes if name in leaves]
        self.fields = {
            name: replace(leaf.field, by_default=False) if name in unread else leaf.field
            for name, leaf in leaves.items()
        }
        return leaves

    def _no_array(self, name: str, rows: Ints, place: int, problem: str) -> LatentsError:
        row = int(rows[place])
        return LatentsError(
            f"Column {name!r} of row {row} ({self.file_of(row)}) {problem}, so it is no array. "
            "Mend the row, or leave it out with exclude=. `lightning-latents verify` lists all such rows."
        )


def _decode(shard: _FileFacts, leaf: LeafColumn, file: File, stream: BinaryIO) -> None:
    file_map = file.map() if shard.is_arrow else None
    arrays = _arrays(shard, leaf, file, file_map)
    try:
        with reading("Arrow" if shard.is_arrow else "Parquet", file):
            write_columns(partial(write_field, leaf, arrays, file_map), stream)
    except NoPythonValue as error:
        raise LatentsError(
            f"Column {leaf.name!r} of {file.label} has a {leaf.field.type_name} value that is too large or too fine "
            "for Python's own types. Leave the column out of fields=, or store it as numbers or text."
        ) from error


def _arrays(shard: _FileFacts, leaf: LeafColumn, file: File, file_map: Map | None) -> Iterator[pa.Array]:
    """The values of one leaf, batch by batch."""
    if shard.range_index and leaf.path == shard.range_index[:1]:
        index = shard.range_index[1]
        yield pa.array(np.arange(index.start, index.stop, index.step, dtype=np.int64))
        return
    column, *members = leaf.path
    batches = arrow_ipc.read_batches(file_map, file.label) if file_map else parquet.read_batches(file, [column])
    count = 0
    for batch in batches:
        array = _member(batch, column, members)
        count += len(array)
        if len(array) != batch.num_rows or count > shard.rows:
            raise ValueError(f"its column {column!r} does not have its {shard.rows:,} rows")
        yield array
    if count != shard.rows:
        raise ValueError(f"its column {column!r} has {count:,} of its {shard.rows:,} rows")


def _member(batch: pa.RecordBatch, column: str, members: Sequence[str]) -> pa.Array:
    """A member of a null struct is null too."""
    try:
        array = batch.column(column)
    except KeyError as error:  # pyarrow has no class for some intervals.
        if batch.schema.get_field_index(column) < 0:
            raise
        raise NoPythonValue(error) from error
    array.validate()
    for member in members:
        array = array.flatten()[array.type.get_field_index(member)]
    # The full check proves offsets and indices. It would also refuse dates and decimals that pyarrow reads.
    if not (pa.types.is_primitive(array.type) or pa.types.is_decimal(array.type)):
        array.validate(full=True)
    return array
