"""What the bytes of each MDS encoding mean."""

import json
import math
import pickle
import re
from collections.abc import Callable, Mapping
from decimal import Decimal
from functools import partial
from typing import Any, ClassVar

import numpy as np
import numpy.typing as npt

from lightning_latents.dtypes import ITEM_SIZES
from lightning_latents.formats.base import StoredField
from lightning_latents.formats.indexed.headers import ArrayHeader, Prefixes
from lightning_latents.formats.indexed.images import decode_image_file, decode_list, decode_pixels
from lightning_latents.formats.indexed.index import LARGEST_SHARD, Index
from lightning_latents.formats.indexed.rows import Column

_DTYPES = {
    8: "uint8",
    9: "int8",
    16: "uint16",
    17: "int16",
    18: "float16",
    32: "uint32",
    33: "int32",
    34: "float32",
    64: "uint64",
    65: "int64",
    66: "float64",
}
_NDARRAY = re.compile(r"ndarray(?::(?P<dtype>\w+)?(?::(?P<shape>[0-9]{1,10}(?:,[0-9]{1,10}){0,63}))?)?")


class _ShapeHeader(ArrayHeader):
    """One byte, `rank << 2 | w`, then dimensions of `1 << w` bytes."""

    prefix_size = 1
    dimension_types = ("u1", "<u2", "<u4", "<u8")
    may_be_missing = True  # the writer stores a `bytes` value as it is, and people use b"" for "none"

    @classmethod
    def parse(cls, prefixes: npt.NDArray[np.uint8]) -> Prefixes:
        last = prefixes[:, -1].astype(np.int64)
        codes = prefixes[:, 0].astype(np.int64) if cls.dtypes else None
        return Prefixes(codes, last >> 2, last & 3)


class _DtypeAndShapeHeader(_ShapeHeader):
    """The same, after one byte for the dtype."""

    prefix_size = 2
    dtypes: ClassVar[Mapping[int, str]] = _DTYPES


def _decode_decimal(data: bytes) -> Decimal:
    return Decimal(data.decode())


_DECODERS: dict[str, Callable[[bytes], Any]] = {
    "json": json.loads,
    "str_int": int,
    "str_float": float,
    "str_decimal": _decode_decimal,
    "pkl": pickle.loads,
    "pil": decode_pixels,
    "list[pil]": partial(decode_list, start=4, decode=decode_pixels),
    **dict.fromkeys(["jpeg", "png"], decode_image_file),
    **dict.fromkeys(["list[jpeg]", "list[png]"], partial(decode_list, start=4, decode=decode_image_file)),
    **dict.fromkeys(["jpeg_array", "jpegarray"], partial(decode_list, start=0, decode=decode_image_file)),
}


def column_of(index: Index, name: str, encoding: str, size: int | None) -> Column:
    """Users redefine encodings, so `size` alone frames the row, and an unknown encoding is plain bytes."""
    if encoding == "str":
        return Column(StoredField("text"), size)
    if encoding in _DECODERS:
        return Column(StoredField("object", decode=_DECODERS[encoding], pickled=encoding == "pkl"), size)
    scalar = "int64" if encoding == "int" else encoding
    if scalar in _DTYPES.values() and (size or 0) % ITEM_SIZES[scalar] == 0:
        return Column(StoredField("array", scalar, _flat_shape(scalar, size)), size)

    array = _NDARRAY.fullmatch(encoding.replace(" ", ""))
    if array is None:
        return Column(StoredField("bytes"), size)
    dtype = array["dtype"]
    is_bare = not dtype and not array["shape"]
    if dtype not in _DTYPES.values() and not is_bare:
        return Column(StoredField("bytes"), size)
    if not array["shape"]:
        return Column(StoredField("array", dtype), size, _ShapeHeader if dtype else _DtypeAndShapeHeader)
    shape = tuple(map(int, array["shape"].split(",")))
    needed = math.prod(shape) * ITEM_SIZES[dtype]
    if size not in (None, needed) or not 0 < needed <= LARGEST_SHARD:
        raise index.damaged(f"column {name!r} has the size {size}, but its encoding {encoding!r} needs {needed:,}")
    return Column(StoredField("array", dtype, shape), size)


def _flat_shape(dtype: str, size: int | None) -> tuple[int, ...] | None:
    """The shape of a scalar's encoding, which a user may have redefined to hold several."""
    if size is None:
        return None
    count = size // ITEM_SIZES[dtype]
    return () if count == 1 else (count,)
