"""Chunks that hold an Arrow table, as LitData writes dicts with no array in them.

Such a chunk is rewritten as a plain one. Latents saved with `tobytes` or `tolist` would then be stored twice, so where
the table can be mapped the plain chunk holds only a pointer to each of them: a `u32` offset and a `u32` size.
"""

import json
import pickle
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import numpy as np

from lightning_latents.formats.indexed.index import LARGEST_SHARD
from lightning_latents.formats.indexed.shards import damaged
from lightning_latents.formats.litdata.ipc import checked_batches
from lightning_latents.formats.litdata.schema import Leaf
from lightning_latents.formats.litdata.tagged import NUMBER_LISTS
from lightning_latents.storage.files.base import File, LocalFile

ARROW_MAGIC = b"LDARW01\0"
POINTER = struct.Struct("<II")

_TRAILER = 4 + len(ARROW_MAGIC)
_LIST_TAGS = {dtype: tag for tag, dtype in NUMBER_LISTS.items()}
_ENCODERS: dict[str, Callable[[Any], bytes]] = {
    "bytes": lambda value: memoryview(value).tobytes(),
    "str": str.encode,
    "int": struct.Struct("<q").pack,
    "float": struct.Struct("<d").pack,
    "bool": struct.Struct("?").pack,
    "json": lambda value: json.dumps(value).encode(),
    "pickle": pickle.dumps,  # chosen when the first sample held None
}


def may_be_arrow(leaves: Sequence[Leaf]) -> bool:
    return all(leaf.serializer in _ENCODERS for leaf in leaves)


def can_point(leaf: Leaf) -> bool:
    """Whether Arrow lays the leaf's values out as a plain chunk does. It packs booleans into bits."""
    return leaf.serializer == "bytes" or leaf.list_dtype in ("int64", "float64")


class ArrowChunk:
    """The Arrow table at the end of a chunk. `points` tells whether its items hold pointers for the large values."""

    def __init__(self, file: File, count: int, leaves: Sequence[Leaf], in_place: bool) -> None:
        import pyarrow as pa

        self._file = file
        self._count = count
        self._leaves = leaves
        end = file.size - _TRAILER
        start = end - int.from_bytes(file.read(max(end, 0), 4), "little")
        if start < 0 or not may_be_arrow(leaves):
            raise damaged(file, "it ends like an Arrow chunk, but holds no table that fits its index")
        with self._reading():
            if isinstance(file, LocalFile):
                with pa.memory_map(file.path) as mapped:
                    self._content = mapped.read_buffer()
            else:
                self._content = pa.py_buffer(file.read(0, file.size))
            self._batches, is_compressed = checked_batches(self._content[start:end], LARGEST_SHARD)
        self.points = in_place and not is_compressed

    def items(self) -> Iterator[bytes]:
        """Each row as an item of a plain chunk."""
        sizes = struct.Struct(f"<{len(self._leaves)}I")
        rows = 0
        with self._reading():
            for batch in self._batches:
                rows += batch.num_rows
                if rows > self._count:
                    raise damaged(self._file, f"its Arrow table has more than the {self._count:,} rows in its index")
                batch.validate(full=True)
                columns = [self._encode(batch, leaf) for leaf in self._leaves]
                for values in zip(*columns, strict=True):
                    yield b"".join([sizes.pack(*map(len, values)), *values])

    @contextmanager
    def _reading(self) -> Iterator[None]:
        import pyarrow as pa

        try:
            yield
        except (pa.ArrowException, OSError, ValueError, TypeError, LookupError, OverflowError, struct.error) as error:
            problem = f"its Arrow table cannot be read as its index describes it ({error!r})"
            raise damaged(self._file, problem) from error

    def _encode(self, batch: Any, leaf: Leaf) -> list[bytes]:
        """A value that a row lacks is None in a leaf that can hold None, and otherwise an empty field."""
        import pyarrow as pa

        column = batch.to_struct_array()
        for key in leaf.path:
            place = column.type.get_field_index(key) if pa.types.is_struct(column.type) else -1
            column = column.flatten()[place] if place >= 0 else pa.nulls(len(column))
        as_pointers = self.points and can_point(leaf)
        if leaf.list_dtype:
            return self._encode_lists(column, leaf.list_dtype, as_pointers)
        if as_pointers:
            column = column.cast(pa.binary())
            _, offsets, data = column.buffers()
            return self._pointers(data, np.frombuffer(offsets, "<i4", len(column) + 1, 4 * column.offset))
        encode = _ENCODERS[leaf.serializer]
        takes_none = leaf.serializer in ("json", "pickle")
        return [encode(value) if takes_none or value is not None else b"" for value in column.to_pylist()]

    def _encode_lists(self, column: Any, dtype: str, as_pointers: bool) -> list[bytes]:
        import pyarrow as pa

        column = column.cast(pa.list_(pa.from_numpy_dtype(np.dtype(dtype))))
        if column.null_count or column.values.null_count:
            raise ValueError("a list of numbers holds None")
        offsets = column.offsets.to_numpy().astype(np.int64)
        header = struct.Struct("<BI")
        if as_pointers:
            # A pointer is as long as one number, so it passes for a list of one.
            _, data = column.values.buffers()
            pointers = self._pointers(data, (offsets + column.values.offset) * POINTER.size)
            return [header.pack(_LIST_TAGS[dtype], 1) + pointer for pointer in pointers]
        values = column.values.to_numpy(zero_copy_only=False)
        return [
            header.pack(_LIST_TAGS[dtype], end - start) + values[start:end].tobytes()
            for start, end in pairwise(offsets.tolist())
        ]

    def _pointers(self, data: Any, offsets: np.ndarray[Any, Any]) -> list[bytes]:
        place = data.address - self._content.address if offsets[-1] else 0
        if not 0 <= place <= self._content.size - int(offsets[-1]):
            raise ValueError("a column has another type")  # so casting it made a copy
        return [POINTER.pack(place + start, end - start) for start, end in pairwise(offsets.tolist())]
