"""Reused shared memory that carries batches from workers to their parent.

PyTorch makes a new segment in /dev/shm for every tensor, which costs ten times the read. These slots are regions of one
nameless, sparse file. It does not count against the size of /dev/shm, and it vanishes with the last process.
"""

import ctypes
import io
import mmap
import os
import pickle
import tempfile
import weakref
from multiprocessing.reduction import DupFd
from typing import Any

import numpy as np
import torch

from lightning_latents.arrays import Bytes
from lightning_latents.dataset.batch.tensors import Allocate, as_tensor
from lightning_latents.errors import LatentsError
from lightning_latents.storage.memory.maps import MAP_FAILED, libc

_SLOT_SPAN = 2**36
_ALIGNMENT = 64
_SMALLEST_MAP = 2**20
_CLOSE_ON_EXEC = 1  # MFD_CLOEXEC


class Slots:
    """Some slots, each of which holds the tensors of one batch. A worker fills one at a time."""

    def __init__(self, count: int, descriptor: int | None = None) -> None:
        if descriptor is None:
            descriptor = _nameless_file()
            os.ftruncate(descriptor, count * _SLOT_SPAN)
        self.count = count
        self._descriptor = descriptor
        self._memory: dict[int, Bytes] = {}
        self._close = weakref.finalize(self, os.close, descriptor)
        self._slot = 0  # the one that this worker is filling
        self._used = 0  # of its bytes

    def __reduce__(self) -> Any:
        """Only when a worker is spawned, which is when a descriptor can be passed."""
        return _inherit, (self.count, DupFd(self._descriptor))

    def close(self) -> None:
        self._memory.clear()
        self._close()

    def begin(self, slot: int) -> None:
        """In a worker: start to fill this slot."""
        self._slot = slot
        self._used = 0

    def allocate(self, size: int) -> Bytes:
        """In a worker: an `Allocate` from the current slot."""
        start = self._used
        self._used += size + -size % _ALIGNMENT
        return self._map(self._slot, start + size)[start : start + size]

    def pack(self, value: object) -> bytes:
        """In a worker: tensors go to the current slot, unless they were gathered there, and the rest to bytes."""
        stream = io.BytesIO()
        _Pickler(stream, self).dump(value)
        return stream.getvalue()

    def unpack(self, slot: int, packed: bytes, allocate: Allocate) -> Any:
        """In the parent: copy the tensors out, so that the batch is the caller's and the slot is free again."""
        return _Unpickler(packed, self, slot, allocate).load()

    def store(self, tensor: torch.Tensor) -> int:
        """The offset of a tensor's bytes in the current slot."""
        memory = self._memory.get(self._slot)
        if memory is not None and tensor.is_contiguous():
            offset = tensor.data_ptr() - memory.ctypes.data
            if 0 <= offset < len(memory):
                return offset
        offset = self._used
        as_tensor(self.allocate(tensor.nbytes), tensor.dtype, tensor.shape).copy_(tensor)
        return offset

    def fetch(self, slot: int, offset: int, size: int, allocate: Allocate) -> Bytes | torch.Tensor:
        copy = allocate(size)
        np.asarray(copy)[:] = self._map(slot, offset + size)[offset : offset + size]
        return copy

    def _map(self, slot: int, size: int) -> Bytes:
        """At least the first `size` bytes of a slot. An outgrown map lasts as long as the tensors in it."""
        if slot not in self._memory or len(self._memory[slot]) < size:
            length = min(max(2 * size, _SMALLEST_MAP), _SLOT_SPAN)
            access = mmap.PROT_READ | mmap.PROT_WRITE
            address = libc.mmap(None, length, access, mmap.MAP_SHARED, self._descriptor, slot * _SLOT_SPAN)
            if address == MAP_FAILED or size > length:
                raise LatentsError(f"Cannot share a batch of {size:,} bytes between processes. Use num_workers=0.")
            buffer = (ctypes.c_char * length).from_address(address)
            weakref.finalize(buffer, libc.munmap, address, length).atexit = False
            self._memory[slot] = np.frombuffer(memoryview(buffer), np.uint8)
        return self._memory[slot]


class _Pickler(pickle.Pickler):
    """Writes a reference to the current slot in place of each plain tensor."""

    def __init__(self, stream: io.BytesIO, slots: Slots) -> None:
        super().__init__(stream, pickle.HIGHEST_PROTOCOL)
        self._slots = slots

    def persistent_id(self, value: Any) -> Any:
        is_plain = type(value) is torch.Tensor and value.is_cpu and value.layout is torch.strided
        if not is_plain or value.requires_grad or value.is_quantized or value.is_nested:
            return None
        offset = self._slots.store(value.resolve_conj().resolve_neg()) if value.numel() else 0
        return offset, value.nbytes, value.dtype, tuple(value.shape)


class _Unpickler(pickle.Unpickler):
    """Copies each tensor that `_Pickler` referred to out of its slot."""

    def __init__(self, packed: bytes, slots: Slots, slot: int, allocate: Allocate) -> None:
        super().__init__(io.BytesIO(packed))
        self._slots = slots
        self._slot = slot
        self._allocate = allocate

    def persistent_load(self, reference: Any) -> torch.Tensor:
        offset, size, dtype, shape = reference
        if not size:
            return torch.empty(shape, dtype=dtype)
        return as_tensor(self._slots.fetch(self._slot, offset, size, self._allocate), dtype, shape)


def _inherit(count: int, duplicate: Any) -> Slots:
    return Slots(count, duplicate.detach())


def _nameless_file() -> int:
    if hasattr(libc, "memfd_create"):
        # conda builds Python against a C library that is too old for `os.memfd_create`, but runs it on the system's.
        descriptor: int = libc.memfd_create(b"lightning-latents", _CLOSE_ON_EXEC)
        if descriptor >= 0:
            return descriptor
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())
