"""Arrow arrays as fields. Numbers, strings, bytes and nested lists of numbers are read from their own buffers."""

import json
from typing import Any

import numpy as np
import pyarrow as pa

from lightning_latents.arrays import Ints
from lightning_latents.errors import LatentsError
from lightning_latents.formats.base import Cells, StoredField
from lightning_latents.order.groups import groups
from lightning_latents.storage.memory.spans import Spans

_TEXT = (pa.string(), pa.large_string(), pa.string_view())
_BYTES = (pa.binary(), pa.large_binary(), pa.binary_view())


class BadValue(LatentsError):
    """A null, or nested lists that are no array. The caller knows the file and the column, and adds them."""

    def __init__(self, row: int, problem: str) -> None:
        super().__init__(row, problem)
        self.row, self.problem = row, problem

    def __str__(self) -> str:
        return f"Row {self.row} {self.problem}. Mend the row, or leave it out with exclude=."


def stored_field(arrow_type: pa.DataType) -> StoredField:
    """Other types, such as lists of strings and dates, become plain Python values, as in JSON."""
    if isinstance(arrow_type, pa.FixedShapeTensorType):
        if arrow_type.permutation and arrow_type.permutation != sorted(arrow_type.permutation):
            return StoredField("bytes")
        return StoredField("array", stored_field(arrow_type.value_type).dtype, tuple(arrow_type.shape))
    if isinstance(arrow_type, pa.BaseExtensionType):
        return stored_field(arrow_type.storage_type)
    if pa.types.is_dictionary(arrow_type):
        return stored_field(arrow_type.value_type)
    if arrow_type in _TEXT:
        return StoredField("text")
    if arrow_type in _BYTES or pa.types.is_fixed_size_binary(arrow_type):
        return StoredField("bytes")
    sizes, element = list_sizes(arrow_type)
    if pa.types.is_integer(element) or pa.types.is_floating(element) or pa.types.is_boolean(element):
        name = f"float{element.bit_width}" if pa.types.is_floating(element) else str(element)
        return StoredField("array", name, None if -1 in sizes else tuple(sizes))
    return StoredField("object", decode=json.loads, by_default=element in _TEXT)


def list_sizes(arrow_type: pa.DataType) -> tuple[list[int], pa.DataType]:
    """The length of each level of lists, or -1 where it varies, and the type inside."""
    sizes = []
    while isinstance(arrow_type, pa.ListType | pa.LargeListType | pa.FixedSizeListType) and not pa.types.is_map(
        arrow_type
    ):
        sizes.append(arrow_type.list_size if isinstance(arrow_type, pa.FixedSizeListType) else -1)
        arrow_type = arrow_type.value_type
    return sizes, arrow_type


def locate_column(array: pa.Array | pa.ChunkedArray, rows: Ints) -> Cells:
    """These rows of a valid array, as `stored_field` describes them. A null among them raises `BadValue`."""
    if isinstance(array, pa.ChunkedArray):
        return _locate_chunks(array, rows)
    if isinstance(array, pa.ExtensionArray):
        return locate_column(array.storage, rows)
    _refuse_nulls(array, rows, rows, rows + 1)
    if pa.types.is_dictionary(array.type):
        places = array.indices.take(rows).to_numpy().astype(np.int64)
        _refuse_nulls(array.dictionary, rows, places, places + 1)
        return locate_column(array.dictionary, places)
    field = stored_field(array.type)
    if field.kind == "array":
        return _locate_numbers(array, rows, field)
    if field.kind == "object":
        values = array.take(rows).to_pylist()
        return Cells(Spans.of_values([json.dumps(value, default=str).encode() for value in values]))
    if pa.types.is_fixed_size_binary(array.type):
        width = array.type.byte_width
        return Cells(Spans.within(_buffer(array, 1), (rows + array.offset) * width, width))
    if array.type in (pa.string_view(), pa.binary_view()):
        values = [array[row].as_py() for row in rows.tolist()]
        return Cells(Spans.of_values([value.encode() for value in values] if field.kind == "text" else values))
    offsets = _offsets(array)
    starts = offsets[rows].astype(np.int64)
    return Cells(Spans.within(_buffer(array, 2), starts, offsets[rows + 1] - starts))


def _locate_chunks(array: pa.ChunkedArray, rows: Ints) -> Cells:
    starts = np.cumsum([0, *map(len, array.chunks)])
    parts = []
    for chunk, members in groups(np.searchsorted(starts, rows, side="right") - 1):
        try:
            parts.append((members, locate_column(array.chunk(chunk), rows[members] - starts[chunk])))
        except BadValue as error:
            raise BadValue(error.row + int(starts[chunk]), error.problem) from None
    return Cells.merge(len(rows), parts)


def _locate_numbers(array: pa.Array, rows: Ints, field: StoredField) -> Cells:
    """Follow each row's range of elements down through the levels of lists."""
    starts, ends, lengths = rows, rows + 1, []
    for size in list_sizes(array.type)[0]:
        if size >= 0:
            lengths.append(np.full(len(rows), size))
            starts, ends = (starts + array.offset) * size, (ends + array.offset) * size
        else:
            offsets, counts = _offsets(array), ends - starts
            firsts, lasts = offsets[starts].astype(np.int64), offsets[ends].astype(np.int64)
            lengths.append((lasts - firsts) // np.maximum(counts, 1))
            if len(lengths) > 1:
                owners, inner = _expand(starts, counts)
                if (ragged := offsets[inner + 1] - offsets[inner] != lengths[-1][owners]).any():
                    raise BadValue(int(rows[owners[ragged.argmax()]]), "holds lists of different lengths")
            starts, ends = firsts, lasts
        array = array.values
        _refuse_nulls(array, rows, starts, ends)

    shapes = None if field.shape is not None else np.stack(lengths, axis=1)
    counts = ends - starts
    if pa.types.is_boolean(array.type):
        bits = _expand(starts, counts)[1] + array.offset
        values = (np.frombuffer(_buffer(array, 1), np.uint8)[bits >> 3] >> (bits & 7) & 1).astype(np.uint8)
        return Cells(Spans.within(values, np.cumsum(counts) - counts, counts), shapes)
    size = array.type.bit_width // 8
    return Cells(Spans.within(_buffer(array, 1), (starts + array.offset) * size, counts * size), shapes)


def _expand(starts: Ints, counts: Ints) -> tuple[Ints, Ints]:
    """For every element of some ranges: the number of its range, and its own index."""
    owners = np.repeat(np.arange(len(starts)), counts)
    return owners, np.arange(len(owners)) + (starts - np.cumsum(counts) + counts)[owners]


def _refuse_nulls(array: pa.Array, rows: Ints, starts: Ints, ends: Ints) -> None:
    if not array.null_count:
        return
    owners, elements = _expand(starts, ends - starts)
    if pa.types.is_null(array.type):
        is_null = np.ones(len(elements), bool)
    else:
        bits = elements + array.offset
        is_null = np.frombuffer(_buffer(array, 0), np.uint8)[bits >> 3] >> (bits & 7) & 1 == 0
    if is_null.any():
        raise BadValue(int(rows[owners[is_null.argmax()]]), "holds a null")


def _buffer(array: pa.Array, number: int) -> Any:
    buffer = array.buffers()[number]
    return b"" if buffer is None else buffer


def _offsets(array: pa.Array) -> np.ndarray[Any, Any]:
    if not len(array):
        return np.zeros(1, np.int64)
    is_large = array.type in (pa.large_string(), pa.large_binary()) or pa.types.is_large_list(array.type)
    return np.frombuffer(_buffer(array, 1), "<i8" if is_large else "<i4", array.offset + len(array) + 1)[array.offset :]
