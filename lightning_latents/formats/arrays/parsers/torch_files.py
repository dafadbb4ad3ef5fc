"""Files from `torch.save`. Torch's restricted loader reads them, and we work out where their tensors lie.

Such a file is a zip. One member is a pickle that says all but the tensors' bytes, and each storage of tensors is a
member too. Torch calls the members records.
"""

import io
import pickle
import re
from typing import Any, NamedTuple

import torch

from lightning_latents.errors import LatentsError
from lightning_latents.formats.arrays.blobs import Blob, Converted, check_fits_memory, not_valid
from lightning_latents.formats.arrays.parsers import magics
from lightning_latents.formats.arrays.parsers.torch_leaves import (
    UnreadableContent,
    encode_leaf,
    find_leaves,
    tensor_bytes,
    tensor_dtype,
)
from lightning_latents.formats.arrays.parsers.zips import Archive
from lightning_latents.formats.arrays.stored import StoredArray
from lightning_latents.storage.files.base import LocalFile

_PICKLE = "data.pkl"
_SCRIPT_CONSTANTS = "constants.pkl"  # by which torch knows a file from `torch.jit.save`
_DEFAULT_PROTOCOL = b"\x80\2"
_MOST_PLANS = 1024
_LARGEST_PLANNED_PICKLE = 16 * 1024
_COMPARED_BYTES = 256


class _Records:
    """The records of a file, named without their common folder. A file from before torch 1.6 has none."""

    def __init__(self, blob: Blob) -> None:
        self._members: dict[str, str] = {}
        self.can_be_mapped = False
        head = blob.read(0, 32)
        if magics.is_old_torch_file(head):
            return
        # The format before that was a tar, which older releases of torch unpickle even with weights_only.
        if not head.startswith(magics.ZIP):
            magics.refuse_other_format(blob, "pt")
            raise not_valid(blob, "torch.save", f"it starts with {head[:8]!r}")
        self._archive = Archive(blob)
        self._members = {name.partition("/")[2]: name for name in self._archive.members}
        if _PICKLE not in self._members:
            magics.refuse_other_format(blob, "pt")
        if _SCRIPT_CONSTANTS in self._members:
            raise LatentsError(
                f"{blob.label} is a TorchScript model, not saved data. Choose the files of data with a glob."
            )
        compressed = [record for record, name in self._members.items() if self._archive.members[name].is_compressed]
        check_fits_memory(blob.label, sum(self.size(record) or 0 for record in compressed))
        is_little_endian = "byteorder" not in self._members or self.open("byteorder").read(0, 8) == b"little"
        self.can_be_mapped = is_little_endian and not compressed

    def size(self, record: str) -> int | None:
        if record not in self._members:
            return None
        return self._archive.members[self._members[record]].size

    def open(self, record: str) -> Blob:
        return self._archive.open(self._members[record])

    def small_pickle(self) -> bytes | None:
        size = self.size(_PICKLE)
        if not self.can_be_mapped or size is None or size > _LARGEST_PLANNED_PICKLE:
            return None
        return self.open(_PICKLE).read(0, size)

    def vouch_for_pickle(self) -> bool:
        """Whether a CRC shows that the pickle is as it was written. Raises if it shows the opposite."""
        if _PICKLE not in self._members or not self._archive.has_crcs:
            return False
        self._archive.compare_crc(self._members[_PICKLE])
        return True


class _InRecord(NamedTuple):
    """A tensor that lies as it is in a record, in any file with the same pickle."""

    record: str
    record_size: int
    offset: int
    dtype: str
    shape: tuple[int, ...]


_Plan = dict[str, _InRecord | StoredArray]

# The files of a dataset often have the same pickle. It is then loaded once.
_plans: dict[bytes, _Plan] = {}


def read_arrays(blob: Blob, allow_pickle: bool) -> dict[str, StoredArray]:
    """The leaves of a file, under dotted names. A lone tensor has the name ""."""
    records = _Records(blob)
    key = None if allow_pickle else records.small_pickle()
    plan = _plans.get(key) if key else None
    if plan is None or not _fits(plan, records):
        plan = _make_plan(blob, records, allow_pickle)
        if key and all(map(_is_reusable, plan.values())):
            if len(_plans) >= _MOST_PLANS:
                _plans.clear()
            _plans[key] = plan
    arrays = {}
    for name, item in plan.items():
        if isinstance(item, _InRecord):
            arrays[name] = StoredArray(records.open(item.record), item.offset, item.dtype, item.shape)
        else:
            arrays[name] = item
    return arrays


def _fits(plan: _Plan, records: _Records) -> bool:
    return all(records.size(item.record) == item.record_size for item in plan.values() if isinstance(item, _InRecord))


def _is_reusable(item: _InRecord | StoredArray) -> bool:
    """Whether it is free of bytes from the records, which differ between files with the same pickle."""
    return isinstance(item, _InRecord) or not (isinstance(item.file, Converted) or item.dtype == "pickle")


def _make_plan(blob: Blob, records: _Records, allow_pickle: bool) -> _Plan:
    content, storages = _load(blob, records, allow_pickle)
    # Torch numbers the storages in the order in which it meets them. `_find_in_record` makes sure of it.
    record_at = {storage.data_ptr(): f"data/{number}" for number, storage in enumerate(storages)}
    plan: _Plan = {}
    try:
        for name, leaf in find_leaves(content, blob.size).items():
            if not isinstance(leaf, torch.Tensor):
                plan[name] = encode_leaf(leaf, allow_pickle)
                continue
            dtype = tensor_dtype(name, leaf)
            record = record_at.get(leaf.untyped_storage().data_ptr(), "")
            plan[name] = _find_in_record(leaf, dtype, records, record) or _convert_tensor(leaf, dtype, blob.label)
    except UnreadableContent as error:
        raise LatentsError(f"{blob.label} {error}.") from None
    except (ValueError, TypeError, RuntimeError, OverflowError) as error:
        raise not_valid(blob, "torch.save", error) from error
    return plan


def _find_in_record(tensor: torch.Tensor, dtype: str, records: _Records, record: str) -> _InRecord | None:
    """None unless the record holds the tensor's bytes as they are needed."""
    record_size = tensor.untyped_storage().nbytes()
    if not records.can_be_mapped or records.size(record) != record_size:
        return None
    if not tensor.numel() or not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg():
        return None
    offset = int(tensor.storage_offset()) * tensor.element_size()
    first_bytes = tensor_bytes(tensor.view(-1)[: _COMPARED_BYTES // tensor.element_size()])
    if records.open(record).read(offset, len(first_bytes)) != first_bytes:
        return None
    return _InRecord(record, record_size, offset, dtype, tuple(tensor.shape))


def _convert_tensor(tensor: torch.Tensor, dtype: str, label: str) -> StoredArray:
    size = tensor.numel() * tensor.element_size()
    if size > tensor.untyped_storage().nbytes():  # It was expanded, so no file size limits it.
        check_fits_memory(label, size)
    return StoredArray(Converted(label, size, lambda: [tensor_bytes(tensor)]), 0, dtype, tuple(tensor.shape))


def _load(blob: Blob, records: _Records, allow_pickle: bool) -> tuple[Any, list[Any]]:
    """What the file holds, and its storages in the order in which torch met them."""
    storages: list[Any] = []

    def keep_on_cpu(storage: Any, device: str) -> Any:
        storages.append(storage)
        return storage

    given: str | io.BytesIO
    if isinstance(blob, LocalFile) and records.can_be_mapped:
        given = blob.path
    else:
        check_fits_memory(blob.label, blob.size)
        given = io.BytesIO(blob.read(0, blob.size))
    try:
        content = torch.load(given, keep_on_cpu, weights_only=not allow_pickle, mmap=isinstance(given, str))
    except Exception as error:
        raise _explain(error, blob, records, allow_pickle) from error
    return content, storages


def _explain(error: Exception, blob: Blob, records: _Records, allow_pickle: bool) -> LatentsError:
    """Tell a sound file that needs more than the restricted loader, or than is installed, from a damaged one."""
    is_sound = records.vouch_for_pickle()
    if isinstance(error, pickle.UnpicklingError) and not allow_pickle:
        way_out = "Unpickling it can run any code: set allow_pickle=True if you trust this file."
        needed = re.search(r"GLOBAL (\S+)", str(error))
        if needed:
            return LatentsError(
                f"{blob.label} holds more than tensors and plain values, such as NumPy arrays or other objects: it "
                f"needs {needed[1]!r:.100}. {way_out}"
            )
        start = records.open(_PICKLE).read(0, 2) if records.size(_PICKLE) else blob.read(0, 2)
        if is_sound or start != _DEFAULT_PROTOCOL:
            return LatentsError(f"{blob.label} is pickled in a way that torch's restricted loader refuses. {way_out}")
        return not_valid(blob, "torch.save", "its description of the tensors cannot be parsed")
    if isinstance(error, ImportError | AttributeError) and allow_pickle:
        return LatentsError(
            f"{blob.label} holds an object whose class cannot be found ({error}). "
            "Install the code that wrote it, or save only tensors."
        )
    return not_valid(blob, "torch.save", f"{type(error).__name__}: {error}")
