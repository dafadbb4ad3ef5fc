"""What `torch.load` gives, taken apart into named leaves: tensors, and plain values."""

import json
import pickle
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from lightning_latents.dtypes import ITEM_SIZES
from lightning_latents.formats.arrays.blobs import DEEPEST_NESTING
from lightning_latents.formats.arrays.stored import StoredArray

_MOST_LEAVES = 2**24
_FREE_VALUES = 2**16
_VALUES_PER_BYTE = 16


class UnreadableContent(Exception):
    """A file loads, but holds what cannot be read. The argument continues a sentence about the file, with a way out."""


def find_leaves(content: Any, file_size: int) -> dict[str, Any]:
    """Nested values get dotted names. A lone value has the name ""."""
    _check_count(content, _FREE_VALUES + _VALUES_PER_BYTE * file_size)
    leaves: dict[str, Any] = {}
    for name, leaf in _walk(content, "", 0):
        if name in leaves:
            raise UnreadableContent(f"holds {name!r} twice, once nested names are joined with dots. Rename one")
        if len(leaves) >= _MOST_LEAVES:
            raise UnreadableContent(f"holds more than {_MOST_LEAVES:,} values. Stack them into tensors")
        leaves[name] = leaf
    return leaves


def tensor_dtype(name: str, tensor: torch.Tensor) -> str:
    """The name of a tensor's dtype, once it is sure that its bytes can be read."""
    dtype = str(tensor.dtype).removeprefix("torch.")
    if dtype not in ITEM_SIZES or tensor.layout != torch.strided or tensor.device.type != "cpu":
        raise UnreadableContent(
            f"holds {name!r}, which is not a dense tensor of a known dtype. Save it after to_dense() or dequantize()"
        )
    reach = sum((length - 1) * step for length, step in zip(tensor.shape, tensor.stride(), strict=True))
    end = (tensor.storage_offset() + reach + 1) * tensor.element_size()
    if tensor.numel() and end > tensor.untyped_storage().nbytes():
        raise ValueError(f"{name!r} reaches beyond its stored bytes")
    return dtype


def tensor_bytes(tensor: torch.Tensor) -> bytes:
    """In C order."""
    if not tensor.numel():
        return b""
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous().view(-1)
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy().tobytes()


def encode_leaf(leaf: Any, allow_pickle: bool) -> StoredArray:
    """A leaf that is not a tensor."""
    if isinstance(leaf, bool | int | float | np.generic | np.ndarray):
        array = np.asarray(leaf)
        if array.dtype.name in ITEM_SIZES:
            data = array.astype(array.dtype.newbyteorder("<")).tobytes()
            return StoredArray.in_memory(data, array.dtype.name, array.shape)
    if isinstance(leaf, str):
        return StoredArray.in_memory(leaf.encode(), "text")
    if isinstance(leaf, bytes):
        return StoredArray.in_memory(leaf, "bytes")
    try:
        text = json.dumps(leaf, default=None if allow_pickle else _describe_setting)
    except TypeError:
        return StoredArray.in_memory(pickle.dumps(leaf), "pickle")
    return StoredArray.in_memory(text.encode(), "json")


def _describe_setting(leaf: Any) -> str:
    """A dtype or a device, which are often saved beside tensors."""
    if not isinstance(leaf, torch.dtype | torch.device):
        raise TypeError
    return str(leaf)


def _check_count(content: Any, most: int) -> None:
    """A pickle can refer to one list many times over, so that a tiny file unfolds without end."""
    pending = [content]
    count = 0
    while pending:
        item = pending.pop()
        if not isinstance(item, dict | list | tuple):
            continue
        count += len(item)
        if count > most:
            raise UnreadableContent(f"holds more values than the limit of {most:,} for its size. Save them as tensors")
        pending += item.values() if isinstance(item, dict) else item


def _walk(content: Any, name: str, depth: int) -> Iterator[tuple[str, Any]]:
    if depth > DEEPEST_NESTING:
        raise UnreadableContent(f"has values nested deeper than the limit of {DEEPEST_NESTING}. Save a flat dict")
    if isinstance(content, Mapping):
        items = list(content.items())
    elif _is_branch(content, depth):
        items = list(enumerate(content))
    else:
        yield name, content
        return
    for key, item in items:
        yield from _walk(item, f"{name}.{key}" if depth else str(key), depth + 1)


def _is_branch(content: Any, depth: int) -> bool:
    """Whether the items of a sequence are values of their own. A list of plain values is one value."""
    if isinstance(content, tuple) and not depth:
        return True
    return isinstance(content, list | tuple) and any(map(_holds_array, content))


def _holds_array(item: Any) -> bool:
    if isinstance(item, Mapping):
        item = list(item.values())
    values = item if isinstance(item, list | tuple) else [item]
    return any(isinstance(value, torch.Tensor | np.ndarray) for value in values)
