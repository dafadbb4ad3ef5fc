"""Safetensors files. The library's own reader keeps a descriptor, and does not tell where a tensor lies."""

import json
import math
from collections.abc import Mapping
from functools import lru_cache

from lightning_latents.dtypes import ITEM_SIZES
from lightning_latents.formats.arrays.blobs import LARGEST_JSON_HEADER, Blob, Value, check_end, is_shape, not_valid
from lightning_latents.formats.arrays.stacked import StoredArray
from lightning_latents.storage.files.base import File

_FIRST_READ = 4096
_DTYPES = {
    "BOOL": "bool",
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
}


def read_arrays(file: File) -> dict[str, StoredArray]:
    """Every tensor of a file, in the order of their names."""
    tensors = read_tensors(file)
    return {
        name: StoredArray(file, tensor.offset, tensor.dtype, tensor.shape or ()) for name, tensor in tensors.items()
    }


def read_tensors(blob: Blob) -> Mapping[str, Value]:
    head = blob.read(0, _FIRST_READ)
    length = 8 + int.from_bytes(head[:8], "little")
    try:
        if head[8:9] != b"{":
            raise ValueError(f"it starts with {head[:9]!r}")
        if length > LARGEST_JSON_HEADER:
            raise ValueError(f"its header has {length:,} bytes, and the limit is {LARGEST_JSON_HEADER:,}")
        check_end(blob.label, blob.size, length)
        tensors, end = _parse_small(head[:length]) if length <= len(head) else _parse(blob.read(0, length))
        check_end(blob.label, blob.size, end)
        if end != blob.size:
            raise ValueError(f"it has {blob.size:,} bytes, but its header accounts for {end:,}")
    except (ValueError, RecursionError) as error:
        raise not_valid(blob, "safetensors", error) from error
    return tensors


def _parse(data: bytes) -> tuple[dict[str, Value], int]:
    entries = json.loads(data[8:].decode())
    tensors = {name: _tensor(name, entries[name], len(data)) for name in sorted(entries) if name != "__metadata__"}
    end = len(data)
    for name, tensor in sorted(tensors.items(), key=lambda item: (item[1].offset, item[1].size)):
        if tensor.offset != end:
            raise ValueError(f"{name!r} starts at byte {tensor.offset:,}, but what precedes it ends at {end:,}")
        end += tensor.size
    return tensors, end


_parse_small = lru_cache(maxsize=1024)(_parse)


def _tensor(name: str, entry: object, start: int) -> Value:
    match entry:
        case {"dtype": str(code), "shape": list(shape), "data_offsets": [int(first), int(last)]} if is_shape(shape):
            if code not in _DTYPES:
                raise ValueError(f"{name!r} has the dtype {code!r}, which cannot be read; uint8 can hold its bytes")
            size = math.prod(shape) * ITEM_SIZES[_DTYPES[code]]
            if last - first != size:
                raise ValueError(f"{name!r} has {last - first:,} bytes, but {code} of shape {shape} needs {size:,}")
            return Value(_DTYPES[code], tuple(shape), start + first, size)
    raise ValueError(f"{name!r} has no proper dtype, shape and offsets")
