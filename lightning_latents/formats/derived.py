"""The one kind of file that we derive from users' data: named columns and JSON metadata, as Arrow IPC.

    def fill(writer: ColumnWriter) -> None:
        for rows in find_rows():
            writer.append({"row": rows})
        writer.metadata["checksum"] = checksum

    kept = derive(cache, "rows", key, fill)
    kept.take("row", indices)

A column holds either numbers, as many in each row, or strings of any length. Arrow writes the file and tells where its
buffers lie. Rows are then read like a user's own, through a `FileSet`, so no descriptor is kept and nothing is copied.
"""

import json
import math
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np
import numpy.typing as npt

from lightning_latents.arrays import Ints
from lightning_latents.errors import LatentsError
from lightning_latents.storage.cache.cache import Cache
from lightning_latents.storage.files.base import File
from lightning_latents.storage.files.fileset import FileSet
from lightning_latents.storage.memory.maps import libc
from lightning_latents.storage.memory.spans import Spans
from lightning_latents.storage.progress import CacheWrite

if TYPE_CHECKING:
    import pyarrow as pa

_BATCH_BYTES = 16 * 2**20  # Small pieces are merged up to this size, since opening a file visits each record batch.
_LONG_SECONDS = 0.1  # Quicker work has used little memory, and there may be thousands of such files.
_METADATA_KEY = b"json"

# Where one column of one record batch lies. Strings have a table of `offsets`, and numbers a `width` in bytes.
_EXTENT = np.dtype([(name, np.int64) for name in ("first_row", "file", "values", "offsets", "width")])
_Extents = npt.NDArray[np.void]


class ColumnWriter:
    """Takes a file's rows piece by piece, and holds about 16 MB of them. `metadata` is stored last, as JSON."""

    def __init__(self, stream: BinaryIO) -> None:
        self.metadata: dict[str, Any] = {}
        self._stream = stream
        self._ipc: pa.ipc.RecordBatchFileWriter | None = None
        self._pending: list[pa.Table] = []
        self._pending_bytes = 0

    def append(self, columns: Mapping[str, Any]) -> None:
        """Add rows. Every piece has the same columns, and must not be changed afterwards.

        A column is a NumPy array of one or two axes (bools come back as uint8), or an Arrow array of text or bytes
        (a null comes back empty). `byte_strings` and `split_bytes` make the latter.
        """
        import pyarrow as pa

        if self._pending_bytes >= _BATCH_BYTES:
            self._write_pending()
        piece = pa.Table.from_arrays(list(map(_as_arrow, columns.values())), list(map(_escape, columns)))
        self._pending.append(piece)
        self._pending_bytes += piece.nbytes

    def _write_pending(self, custom_metadata: Mapping[bytes, str] | None = None) -> None:
        import pyarrow as pa

        table = pa.concat_tables(self._pending).combine_chunks()
        columns = [column.chunk(0) if column.num_chunks else pa.nulls(0, column.type) for column in table.columns]
        if self._ipc is None:
            self._ipc = pa.ipc.new_file(self._stream, table.schema)
        self._ipc.write_batch(pa.RecordBatch.from_arrays(columns, schema=table.schema), custom_metadata)
        self._pending = []
        self._pending_bytes = 0

    def _finish(self) -> None:
        """The metadata goes with the last record batch, because Arrow wants a file's own before the first."""
        if not self._pending:
            self.append({})
        self._write_pending({_METADATA_KEY: json.dumps(self.metadata)})
        assert self._ipc is not None
        self._ipc.close()


def write_columns(fill: Callable[[ColumnWriter], None], stream: BinaryIO) -> None:
    """Write the derived file whose rows and metadata `fill` gives."""
    writer = ColumnWriter(stream)
    start = time.monotonic()
    fill(writer)
    writer._finish()
    if time.monotonic() - start > _LONG_SECONDS:
        _return_free_memory()


def _return_free_memory() -> None:
    """Arrow and the C library keep what was freed. After a large table, that would stay for the whole run."""
    import pyarrow as pa

    pa.default_memory_pool().release_unused()
    if hasattr(libc, "malloc_trim"):
        libc.malloc_trim(0)


def derive(
    cache: Cache, kind: str, key: str, fill: Callable[[ColumnWriter], None], task: CacheWrite | None = None
) -> "ColumnFile":
    """The derived file for `key`, which must cover all that its content depends on. One process a node calls `fill`."""
    # The prefix keeps it apart from what the releases before this layout left under the same key.
    return ColumnFile(cache.entry(kind, f"columns {key}", partial(write_columns, fill), task))


def byte_strings(values: Sequence[bytes]) -> "pa.Array":
    """A column of these values."""
    return split_bytes(b"".join(values), np.fromiter(map(len, values), np.int64, len(values)))


def split_bytes(buffer: Any, sizes: Ints) -> "pa.Array":
    """A column of the values that lie end to end in a contiguous buffer. `sizes` are in bytes."""
    import pyarrow as pa

    offsets = np.append(0, np.cumsum(sizes, dtype=np.int64))
    return pa.Array.from_buffers(pa.large_binary(), len(sizes), [None, pa.py_buffer(offsets), pa.py_buffer(buffer)])


class ColumnFile:
    """A derived file, open for reading. It is picklable, and holds nothing for each row."""

    def __init__(self, file: File) -> None:
        self.file = file
        self.files = FileSet([file])
        start, batches, metadata = _read_batches(file)
        self.metadata: dict[str, Any] = metadata
        self.rows: int = sum(batch.num_rows for batch in batches)
        self.names = [_unescape(name) for name in batches[0].schema.names]
        self._extents: dict[str, _Extents] = {}
        self._row_types: dict[str, np.dtype[Any] | None] = {}
        for number, name in enumerate(self.names):
            arrays = [batch.column(number) for batch in batches]
            self._row_types[name] = _row_type(arrays[0].type)
            self._extents[name] = _find_extents(arrays, self._row_types[name], start)

    def take(self, name: str, rows: Ints) -> npt.NDArray[Any]:
        """These rows of a column of numbers, with the dtype and the axes that were written."""
        row_type = self._row_types[name]
        assert row_type is not None, f"{name!r} holds strings"
        numbers = self.spans(name, rows).gather(row_type.itemsize).view(row_type.base)
        return numbers.reshape(len(rows), *row_type.shape)

    def spans(self, name: str, rows: Ints) -> Spans:
        """The bytes of these rows of any column."""
        return _locate(self.files, self._extents[name], rows)

    def column(self, name: str) -> "pa.ChunkedArray":
        """A whole column, for Arrow's own functions. It keeps the file mapped."""
        import pyarrow as pa

        _, batches, _ = _read_batches(self.file)
        return pa.chunked_array([batch.column(_escape(name)) for batch in batches])


class ShardedColumn:
    """One column of a table that has a derived file for each shard. A shard that lacks the column has empty rows.

    `numbers` gives each shard's file in `files`. A file is not looked at, and so need not be made, until one of its
    rows is read. From then on, rows from any number of shards are found without a loop.
    """

    def __init__(self, name: str, files: FileSet, numbers: Ints, shard_rows: Ints) -> None:
        self._name = name
        self._files = files
        self._numbers = numbers
        self._first_rows = np.cumsum(shard_rows) - shard_rows
        # Which shards have been looked at, and their extents. One value, so that threads never see half a change.
        self._known: tuple[npt.NDArray[np.bool_], _Extents] = np.zeros(len(numbers), bool), np.empty(0, _EXTENT)

    def learn(self, opened: Mapping[int, ColumnFile]) -> None:
        """Note where the column lies in these shards' files. A caller who has them open spares `spans` the look."""
        is_known, extents = self._known
        is_known = is_known.copy()
        parts = [extents]
        for shard, file in opened.items():
            if file.rows and not is_known[shard]:
                part = file._extents.get(self._name, np.zeros(1, _EXTENT)).copy()
                part["first_row"] += self._first_rows[shard]
                part["file"] = self._numbers[shard]
                parts.append(part)
            is_known[shard] = True
        extents = np.concatenate(parts)
        self._known = is_known, extents[np.argsort(extents["first_row"])]

    def spans(self, shards: Ints, places: Ints) -> Spans:
        """The bytes of the rows at these places in these shards."""
        is_known, extents = self._known
        while not is_known[shards].all():
            unknown = np.unique(shards[~is_known[shards]]).tolist()
            self.learn({shard: ColumnFile(self._files.files[self._numbers[shard]]) for shard in unknown})
            is_known, extents = self._known
        return _locate(self._files, extents, self._first_rows[shards] + places)


def _locate(files: FileSet, extents: _Extents, rows: Ints) -> Spans:
    which = np.searchsorted(extents["first_row"], rows, side="right") - 1
    numbers = extents["file"][which]
    places = rows - extents["first_row"][which]
    sizes = extents["width"][which]
    starts = places * sizes
    if extents["offsets"].any():
        offsets = extents["offsets"][which]
        strings = np.flatnonzero(offsets)
        bounds = files.numbers(numbers[strings], (offsets + 8 * places)[strings], "<i8", 2)
        starts[strings] = bounds[:, 0]
        sizes[strings] = bounds[:, 1] - bounds[:, 0]
    return files.spans(numbers, extents["values"][which] + starts, sizes)


def _read_batches(file: File) -> tuple[int, list["pa.RecordBatch"], dict[str, Any]]:
    """The address at which the file is mapped, its record batches, which point into that map, and its metadata."""
    import pyarrow as pa

    file_map = file.map()
    try:
        reader = pa.ipc.open_file(pa.foreign_buffer(file_map.address, file_map.size, base=file_map))
        batches = [reader.get_batch(number) for number in range(reader.num_record_batches - 1)]
        last, custom_metadata = reader.get_batch_with_custom_metadata(len(batches))
        return file_map.address, [*batches, last], json.loads(custom_metadata[_METADATA_KEY])
    except (pa.ArrowException, OSError, ValueError, LookupError, TypeError) as error:
        raise LatentsError(
            f"What the cache holds for {file.label} is damaged. Delete the cache folder, and run again."
        ) from error


def _find_extents(arrays: Sequence["pa.Array"], row_type: np.dtype[Any] | None, start: int) -> _Extents:
    """`start` is the address of the file's map."""

    def position(buffer: "pa.Buffer | None") -> int:
        return int(buffer.address - start) if buffer is not None and buffer.size else 0

    extents = []
    first_row = 0
    for array in arrays:
        buffers = array.buffers()
        if row_type is None:
            extents.append((first_row, 0, position(buffers[2]), position(buffers[1]), 0))
        else:
            extents.append((first_row, 0, position(buffers[-1]), 0, row_type.itemsize))
        first_row += len(array)
    return np.array(extents, _EXTENT)


def _row_type(kind: "pa.DataType") -> np.dtype[Any] | None:
    """What a row of a column of numbers is to NumPy. None for strings."""
    import pyarrow as pa

    if kind in (pa.large_binary(), pa.large_string()):
        return None
    if pa.types.is_fixed_size_list(kind):
        return np.dtype((_row_type(kind.value_type), (kind.list_size,)))
    if pa.types.is_floating(kind):
        return np.dtype(f"float{kind.bit_width}")
    return np.dtype(str(kind))


def _as_arrow(column: Any) -> "pa.Array | pa.ChunkedArray":
    import pyarrow as pa

    if not isinstance(column, np.ndarray):
        is_bytes = column.type in (pa.binary(), pa.large_binary())
        wide = pa.large_binary() if is_bytes else pa.large_string()
        column = column if column.type == wide else column.cast(wide)
        return column.fill_null("") if column.null_count else column
    if column.dtype == bool:
        column = column.view(np.uint8)
    # `pa.array` would import pandas, where that is installed.
    buffer = pa.py_buffer(np.ascontiguousarray(column).reshape(-1))
    numbers = pa.Array.from_buffers(pa.from_numpy_dtype(column.dtype), column.size, [None, buffer])
    if column.ndim == 1:
        return numbers
    kind = pa.list_(numbers.type, math.prod(column.shape[1:]))
    return pa.Array.from_buffers(kind, len(column), [None], children=[numbers])


def _escape(name: str) -> str:
    """Names that come from file names need not be valid Unicode, which Arrow insists on."""
    return json.dumps(name)[1:-1]


def _unescape(name: str) -> str:
    return str(json.loads(f'"{name}"'))
