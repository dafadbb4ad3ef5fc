"""Safetensors files. The library's own reader keeps a descriptor, and does not tell where a tensor lies."""

import json
import math
from functools import lru_cache

from lightning_latents.dtypes import ITEM_SIZES
from lightning_latents.errors import LatentsError
from lightning_latents.formats.arrays.blobs import Blob, check_end, is_shape, not_valid
from lightning_latents.formats.arrays.parsers.magics import refuse_other_format
from lightning_latents.formats.arrays.stored import StoredArray
from lightning_latents.storage.files.base import HEAD_BYTES

LARGEST_HEADER = 100_000_000  # the limit of the safetensors library

_LENGTH_SIZE = 8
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

_Tensor = tuple[int, str, tuple[int, ...]]  # its offset in the file, its dtype and its shape


def read_arrays(blob: Blob, allow_pickle: bool) -> dict[str, StoredArray]:
    """Every tensor of a file, in the order of their names."""
    head = blob.read(0, HEAD_BYTES)
    length = _LENGTH_SIZE + int.from_bytes(head[:_LENGTH_SIZE], "little")
    try:
        if not head.startswith(b"{", _LENGTH_SIZE):
            refuse_other_format(blob, "safetensors")
            raise ValueError(f"it starts with {head[: _LENGTH_SIZE + 1]!r}")
        if length > LARGEST_HEADER:
            raise ValueError(f"its header has {length:,} bytes, and the limit is {LARGEST_HEADER:,}")
        check_end(blob.label, blob.size, length)
        if length <= len(head):
            tensors, end = _parse_small_header(head[:length])
        else:
            tensors, end = _parse_header(blob.read(0, length))
        check_end(blob.label, blob.size, end)
        if end != blob.size:
            raise ValueError(f"it has {blob.size:,} bytes, but its header accounts for {end:,}")
    except NotImplementedError as error:
        raise LatentsError(f"In {blob.label}, {error}, which cannot be read. Save its bytes as uint8.") from None
    except (ValueError, RecursionError) as error:
        raise not_valid(blob, "safetensors", error) from error
    return {name: StoredArray(blob, *tensor) for name, tensor in tensors.items()}


def _parse_header(header: bytes) -> tuple[dict[str, _Tensor], int]:
    """The tensors, and where the last ends. They must follow the header and each other with no gap."""
    entries = json.loads(header[_LENGTH_SIZE:].decode())
    entries.pop("__metadata__", None)
    tensors = {}
    ranges = []
    for name in sorted(entries):
        dtype, shape, first, last = _parse_entry(name, entries[name])
        tensors[name] = len(header) + first, dtype, shape
        ranges.append((len(header) + first, len(header) + last, name))
    end = len(header)
    for start, stop, name in sorted(ranges):
        if start != end:
            raise ValueError(f"{name!r} starts at byte {start:,}, but what precedes it ends at {end:,}")
        end = stop
    return tensors, end


# Files that are rows often have the same header.
_parse_small_header = lru_cache(maxsize=1024)(_parse_header)


def _parse_entry(name: str, entry: object) -> tuple[str, tuple[int, ...], int, int]:
    """A tensor's dtype and shape, and where it starts and ends, counted from the header's end."""
    match entry:
        case {"dtype": str(code), "shape": list(shape), "data_offsets": [int(first), int(last)]} if is_shape(shape):
            if code not in _DTYPES:
                raise NotImplementedError(f"{name!r} has the dtype {code!r}")
            size = math.prod(shape) * ITEM_SIZES[_DTYPES[code]]
            if last - first != size:
                raise ValueError(f"{name!r} has {last - first:,} bytes, but {code} of shape {shape} needs {size:,}")
            return _DTYPES[code], tuple(shape), first, last
    raise ValueError(f"{name!r} has no proper dtype, shape and offsets")
