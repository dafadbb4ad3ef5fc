"""Arrow arrays as fields. Numbers, strings, bytes and nested lists of numbers are read from their own buffers."""

import json
from typing import Any

import numpy as np
import pyarrow as pa

from lightning_latents.arrays import Ints, Mask
from lightning_latents.errors import BadRow, LatentsError
from lightning_latents.formats.base import Cells, StoredField
from lightning_latents.storage.memory.spans import Spans

_TEXT = (pa.string(), pa.large_string(), pa.string_view())
_BYTES = (pa.binary(), pa.large_binary(), pa.binary_view())
_VARYING = -1  # the length of a list that has no fixed one


class NoPythonValue(LatentsError):
    """pyarrow has no Python object for a value, such as a time in nanoseconds or a date after the year 9999."""


def stored_field(arrow_type: pa.DataType) -> StoredField:
    """What a column of this type is to us. Lists of strings, dates and the like become plain values, as in JSON."""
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
    lengths, element = _list_lengths(arrow_type)
    shape = None if _VARYING in lengths else tuple(lengths)
    if pa.types.is_floating(element):
        return StoredField("array", f"float{element.bit_width}", shape)
    if pa.types.is_integer(element) or pa.types.is_boolean(element):
        return StoredField("array", str(element), shape)
    return StoredField("object", decode=json.loads, by_default=element in _TEXT, type_name=str(arrow_type))


def varying_rank(arrow_type: pa.DataType) -> int:
    """The number of axes of an array whose shape may differ between rows. 0 for all other types."""
    field = stored_field(arrow_type)
    if field.kind != "array" or field.shape is not None:
        return 0
    if pa.types.is_dictionary(arrow_type):
        return varying_rank(arrow_type.value_type)
    if isinstance(arrow_type, pa.BaseExtensionType):
        return varying_rank(arrow_type.storage_type)
    return len(_list_lengths(arrow_type)[0])


def null_rows(array: pa.Array) -> Mask:
    """True where a row is null. In a column of categories, so is a row whose category is."""
    if isinstance(array, pa.ExtensionArray):
        return null_rows(array.storage)
    is_null: Mask = array.is_null().to_numpy(zero_copy_only=False)
    if pa.types.is_dictionary(array.type) and array.dictionary.null_count:
        is_null = array.dictionary.is_null().take(array.indices).fill_null(True).to_numpy(zero_copy_only=False)
    return is_null


def cells_of(array: pa.Array, rows: Ints) -> Cells:
    """These rows of a valid array, none of them null, as `stored_field` describes them.

    Lists of numbers that make no array raise `BadRow`.
    """
    if isinstance(array, pa.ExtensionArray):
        return cells_of(array.storage, rows)
    if pa.types.is_dictionary(array.type):
        return cells_of(array.dictionary, array.indices.take(rows).to_numpy().astype(np.int64))
    field = stored_field(array.type)
    if field.kind == "array":
        return _numbers(array, rows, field)
    if field.kind == "object":
        return Cells(_as_json(array, rows))
    return Cells(_strings(array, rows))


def _list_lengths(arrow_type: pa.DataType) -> tuple[list[int], pa.DataType]:
    """The length of each level of lists, and the type inside."""
    lengths = []
    while not pa.types.is_map(arrow_type):
        if isinstance(arrow_type, pa.FixedSizeListType):
            lengths.append(arrow_type.list_size)
        elif isinstance(arrow_type, pa.ListType | pa.LargeListType):
            lengths.append(_VARYING)
        else:
            break
        arrow_type = arrow_type.value_type
    return lengths, arrow_type


def _as_json(array: pa.Array, rows: Ints) -> Spans:
    try:
        values = [array[row].as_py() for row in rows.tolist()]
    except (ValueError, OverflowError, KeyError, NotImplementedError) as error:
        raise NoPythonValue(error) from error
    return Spans.of_values([json.dumps(value, default=str).encode() for value in values])


def _strings(array: pa.Array, rows: Ints) -> Spans:
    if pa.types.is_fixed_size_binary(array.type):
        width = array.type.byte_width
        return Spans.within(_buffer(array, 1), (rows + array.offset) * width, width)
    if array.type == pa.string_view():
        return Spans.of_values([array[row].as_py().encode() for row in rows.tolist()])
    if array.type == pa.binary_view():
        return Spans.of_values([array[row].as_py() for row in rows.tolist()])
    offsets = _offsets(array)
    starts = offsets[rows].astype(np.int64)
    return Spans.within(_buffer(array, 2), starts, offsets[rows + 1] - starts)


def _numbers(array: pa.Array, rows: Ints, field: StoredField) -> Cells:
    """Follow each row's range of elements down through the levels of lists."""
    starts = rows
    ends = rows + 1
    axes = []
    for length in _list_lengths(array.type)[0]:
        if length == _VARYING:
            offsets = _offsets(array)
            axes.append(_common_lengths(offsets, rows, starts, ends))
            starts = offsets[starts].astype(np.int64)
            ends = offsets[ends].astype(np.int64)
        else:
            axes.append(np.full(len(rows), length))
            starts = (starts + array.offset) * length
            ends = (ends + array.offset) * length
        array = array.values
        _refuse_nulls(array, rows, starts, ends)

    shapes = np.stack(axes, axis=1) if field.shape is None else None
    counts = ends - starts
    if pa.types.is_boolean(array.type):
        _, elements = _expand(starts, counts)
        as_bytes = _bits(_buffer(array, 1), elements + array.offset)
        return Cells(Spans.within(as_bytes, np.cumsum(counts) - counts, counts), shapes)
    size = array.type.bit_width // 8
    return Cells(Spans.within(_buffer(array, 1), (starts + array.offset) * size, counts * size), shapes)


def _common_lengths(offsets: np.ndarray[Any, Any], rows: Ints, starts: Ints, ends: Ints) -> Ints:
    """For each row, the one length of its lists, which are those from `starts` to `ends`."""
    counts = ends - starts
    lengths: Ints = (offsets[ends].astype(np.int64) - offsets[starts]) // np.maximum(counts, 1)
    if counts.max(initial=0) > 1:
        owners, lists = _expand(starts, counts)
        differs = offsets[lists + 1] - offsets[lists] != lengths[owners]
        if differs.any():
            raise BadRow(int(rows[owners[differs.argmax()]]), "holds lists of different lengths")
    return lengths


def _refuse_nulls(array: pa.Array, rows: Ints, starts: Ints, ends: Ints) -> None:
    if not array.null_count:
        return
    owners, elements = _expand(starts, ends - starts)
    is_null = _bits(_buffer(array, 0), elements + array.offset) == 0
    if is_null.any():
        raise BadRow(int(rows[owners[is_null.argmax()]]), "holds a null inside a list")


def _expand(starts: Ints, counts: Ints) -> tuple[Ints, Ints]:
    """For every element of some ranges: the number of its range, and its own index."""
    owners = np.repeat(np.arange(len(starts)), counts)
    elements_before = np.cumsum(counts) - counts
    return owners, np.arange(len(owners)) + (starts - elements_before)[owners]


def _bits(bitmap: Any, places: Ints) -> np.ndarray[Any, np.dtype[np.uint8]]:
    holding_bytes = np.frombuffer(bitmap, np.uint8)[places // 8]
    return ((holding_bytes >> (places % 8)) & 1).astype(np.uint8)


def _buffer(array: pa.Array, number: int) -> Any:
    buffer = array.buffers()[number]
    return b"" if buffer is None else buffer


def _offsets(array: pa.Array) -> np.ndarray[Any, Any]:
    if not len(array):
        return np.zeros(1, np.int64)
    is_large = array.type in (pa.large_string(), pa.large_binary()) or pa.types.is_large_list(array.type)
    offsets = np.frombuffer(_buffer(array, 1), "<i8" if is_large else "<i4", array.offset + len(array) + 1)
    return offsets[array.offset :]
