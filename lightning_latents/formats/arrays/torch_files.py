"""Files from `torch.save`. Torch's restricted loader reads them, and we work out where their tensors lie."""

import io
import json
import pickle
import warnings
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import torch

from lightning_latents.dtypes import ITEM_SIZES
from lightning_latents.errors import LatentsError
from lightning_latents.formats.arrays import zips
from lightning_latents.formats.arrays.blobs import DEEPEST_NESTING, Blob, Value, check_fits_memory, not_valid
from lightning_latents.formats.arrays.stacked import StoredArray, write_values
from lightning_latents.storage.cache.cache import Cache, DerivedFile
from lightning_latents.storage.files.base import File, LocalFile

_OLD_MAGIC = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"  # after the pickle's protocol, before torch 1.6
_MOST_LEAVES = 2**24
_FREE_VALUES, _VALUES_PER_BYTE = 2**16, 16
_MOST_PLANS = 1024
_LARGEST_PLANNED_PICKLE = 16 * 1024
_COMPARED_BYTES = 256


class _InRecord(NamedTuple):
    """A tensor whose offset counts from the start of one of the archive's records."""

    record: str
    record_size: int
    value: Value


_Plan = dict[str, _InRecord | Value]

# The pickle in a file says all but the tensors' bytes, so files of a dataset often share it. It is then loaded once.
_plans: dict[bytes, _Plan] = {}


def read_values(blob: Blob, allow_pickle: bool) -> dict[str, Value]:
    """The leaves of a file, under dotted names. A lone tensor has the name ""."""
    records = _records(blob)
    description = b""
    if "data.pkl" in records and records["data.pkl"].size <= _LARGEST_PLANNED_PICKLE and not allow_pickle:
        description = zips.open_member(blob, records["data.pkl"]).read(0, _LARGEST_PLANNED_PICKLE)
    plan = _plans.get(description)
    if plan is None or not _holds(records, plan):
        plan, is_reusable = _plan(blob, records, allow_pickle)
        if description and is_reusable:
            if len(_plans) >= _MOST_PLANS:
                _plans.clear()
            _plans[description] = plan
    return {
        name: item.value._replace(offset=zips.packed_part(blob, records[item.record]).start + item.value.offset)
        if isinstance(item, _InRecord)
        else item
        for name, item in plan.items()
    }


def read_arrays(file: File, cache: Cache, allow_pickle: bool) -> dict[str, StoredArray]:
    """Tensors, and lists with an item for each row. Other leaves are single values."""
    arrays = {}
    for name, value in read_values(file, allow_pickle).items():
        if value.dtype == "json" and isinstance(items := json.loads(value.read(file)), list):
            dtype, shape, _ = _list_as_rows(items)
            size = None
        elif value.load and value.shape:
            dtype, shape, size = value.dtype, value.shape, value.size
        else:
            arrays[name] = StoredArray(file, value.offset, value.dtype, value.shape or ())
            continue
        converted = DerivedFile(file, cache, f"pt-{name!a}", partial(_write_rows, name, allow_pickle), size)
        arrays[name] = StoredArray(converted, 0, dtype, shape)
    return arrays


def _write_rows(name: str, allow_pickle: bool, file: File, stream: BinaryIO) -> None:
    value = read_values(file, allow_pickle)[name]
    data = value.read(file)
    rows = _list_as_rows(json.loads(data))[2] if value.dtype == "json" else data
    if isinstance(rows, bytes):
        stream.write(rows)
    else:
        write_values(rows, stream)


def _list_as_rows(items: list[Any]) -> tuple[str, tuple[int, ...], bytes | list[bytes]]:
    kinds = set(map(type, items))
    if kinds == {str}:
        return "text", (len(items),), [item.encode(errors="backslashreplace") for item in items]
    if kinds <= {bool, int, float} and (array := np.array(items)).dtype.name in ITEM_SIZES:
        return array.dtype.name, array.shape, array.tobytes()
    return "json", (len(items),), [json.dumps(item).encode() for item in items]


def _records(blob: Blob) -> dict[str, zips.Member]:
    """The members of the archive without their common folder, if they can be read as they lie."""
    head = blob.read(0, 32)
    if not head.startswith(zips.MAGIC):
        # The format before this one was a tar, which older releases of torch unpickle even with weights_only.
        if head[:1] != b"\x80" or _OLD_MAGIC not in head:
            raise not_valid(blob, "torch.save", f"it starts with {head[:8]!r}")
        return {}
    records = {name.partition("/")[2]: member for name, member in zips.read_members(blob).items()}
    check_fits_memory(blob.label, sum(member.size for member in records.values() if member.is_deflated))
    if "byteorder" in records and zips.open_member(blob, records["byteorder"]).read(0, 8) != b"little":
        return {}
    return {} if any(member.is_deflated for member in records.values()) else records


def _holds(records: Mapping[str, zips.Member], plan: _Plan) -> bool:
    return all(
        item.record in records and records[item.record].size == item.record_size
        for item in plan.values()
        if isinstance(item, _InRecord)
    )


def _plan(blob: Blob, records: Mapping[str, zips.Member], allow_pickle: bool) -> tuple[_Plan, bool]:
    """Also whether the plan is free of bytes from the records, so that it serves every file with the same pickle."""
    content, storages = _load(blob, bool(records), allow_pickle)
    numbers = {storage.data_ptr(): number for number, storage in enumerate(storages)}
    plan: _Plan = {}
    is_reusable = True
    try:
        _check_count(content, _FREE_VALUES + _VALUES_PER_BYTE * blob.size)
        for name, leaf in _leaves(content, "", 0):
            if name in plan or len(plan) >= _MOST_LEAVES:
                raise ValueError(f"it holds {name!r} twice, or more than {_MOST_LEAVES:,} values")
            if not isinstance(leaf, torch.Tensor):
                plan[name] = other = _other_value(leaf, allow_pickle)
                is_reusable &= other.dtype != "pickle"
                continue
            value, storage = _tensor_value(name, leaf), leaf.untyped_storage()
            # Torch numbers the storages in the order in which it meets them. The comparison makes sure of it.
            record = f"data/{numbers.get(storage.data_ptr())}"
            if record in records and records[record].size == storage.nbytes() and _lies_plainly(leaf, value):
                stored = zips.packed_part(blob, records[record]).read(value.offset, min(value.size, _COMPARED_BYTES))
                if stored == _tensor_bytes(leaf.view(-1)[: _COMPARED_BYTES // leaf.element_size()]):
                    plan[name] = _InRecord(record, storage.nbytes(), value)
                    continue
            if value.size > storage.nbytes():
                check_fits_memory(blob.label, value.size)
            plan[name], is_reusable = value._replace(load=partial(_tensor_bytes, leaf)), False
    except (ValueError, TypeError, RuntimeError, OverflowError) as error:
        raise not_valid(blob, "torch.save", error) from error
    return plan, is_reusable


def _load(blob: Blob, can_map: bool, allow_pickle: bool) -> tuple[Any, list[Any]]:
    storages: list[Any] = []

    def keep_on_cpu(storage: Any, device: str) -> Any:
        storages.append(storage)
        return storage

    path = blob.path if isinstance(blob, LocalFile) and can_map else None
    if path is None:
        check_fits_memory(blob.label, blob.size)
    given = path or io.BytesIO(blob.read(0, blob.size))
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return torch.load(given, keep_on_cpu, weights_only=not allow_pickle, mmap=bool(path)), storages
    except Exception as error:
        if isinstance(error, pickle.UnpicklingError) and not allow_pickle:
            raise LatentsError(
                f"{blob.label} is damaged, or holds more than tensors and plain values, such as NumPy arrays. "
                "Unpickling those can run any code: set allow_pickle=True if you trust this file."
            ) from error
        raise not_valid(blob, "torch.save", f"{type(error).__name__}: {error}") from error


def _check_count(content: Any, most: int) -> None:
    """A pickle can refer to one list many times over, so that a tiny file unfolds without end."""
    pending, count = [content], 0
    while pending:
        item = pending.pop()
        if isinstance(item, dict | list | tuple):
            if (count := count + len(item)) > most:
                raise ValueError(f"it holds more values than the limit of {most:,} for its size")
            pending += item.values() if isinstance(item, dict) else item


def _leaves(content: Any, name: str, depth: int) -> Iterator[tuple[str, Any]]:
    if depth > DEEPEST_NESTING:
        raise ValueError(f"its values are nested deeper than the limit of {DEEPEST_NESTING}")
    if isinstance(content, Mapping):
        items = list(content.items())
    elif isinstance(content, list | tuple) and (
        (isinstance(content, tuple) and not depth) or any(map(_holds_array, content))
    ):
        items = list(enumerate(content))
    else:
        yield name, content
        return
    for key, item in items:
        yield from _leaves(item, f"{name}.{key}" if depth else str(key), depth + 1)


def _holds_array(item: Any) -> bool:
    inner = item.values() if isinstance(item, Mapping) else item if isinstance(item, list | tuple) else [item]
    return any(isinstance(value, torch.Tensor | np.ndarray) for value in inner)


def _tensor_value(name: str, tensor: torch.Tensor) -> Value:
    dtype = str(tensor.dtype).removeprefix("torch.")
    if dtype not in ITEM_SIZES or tensor.layout != torch.strided or tensor.device.type != "cpu":
        raise ValueError(f"{name!r} is not a dense tensor of a known dtype")
    size, offset = tensor.element_size(), int(tensor.storage_offset())
    last = offset + sum((length - 1) * step for length, step in zip(tensor.shape, tensor.stride(), strict=True))
    if tensor.numel() and (last + 1) * size > tensor.untyped_storage().nbytes():
        raise ValueError(f"{name!r} reaches beyond its stored bytes")
    return Value(dtype, tuple(tensor.shape), offset * size, tensor.numel() * size)


def _lies_plainly(tensor: torch.Tensor, value: Value) -> bool:
    return bool(value.size) and tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()


def _tensor_bytes(tensor: torch.Tensor) -> bytes:
    if not tensor.numel():
        return b""
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous().view(-1)
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy().tobytes()


def _other_value(leaf: Any, allow_pickle: bool) -> Value:
    if isinstance(leaf, bool | int | float | np.generic | np.ndarray):
        array = np.asarray(leaf)
        if array.dtype.name in ITEM_SIZES:
            return Value.of(array.dtype.name, array.shape, array.astype(array.dtype.newbyteorder("<")).tobytes())
    if isinstance(leaf, str):
        return Value.of("text", None, leaf.encode())
    if isinstance(leaf, bytes):
        return Value.of("bytes", None, leaf)
    try:
        return Value.of("json", None, json.dumps(leaf, default=None if allow_pickle else _describe).encode())
    except TypeError:
        return Value.of("pickle", None, pickle.dumps(leaf))


def _describe(leaf: Any) -> str:
    """Settings that are often saved beside tensors."""
    if not isinstance(leaf, torch.dtype | torch.device):
        raise TypeError
    return str(leaf)
