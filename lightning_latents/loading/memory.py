"""The memory that batches are copied into.

The C library hands large blocks back to the kernel, and getting fresh pages costs more than the copy into them. So
the memory of a batch that the caller has dropped is used again, either by the C library or by a `Recycler`.
"""

import weakref
from collections import deque

import numpy as np
import torch

from lightning_latents.arrays import Bytes
from lightning_latents.storage.memory.maps import libc

_LARGEST_KEPT_BY_LIBC = 2**24
_LARGEST_THRESHOLD = 31 * 2**20  # glibc learns nothing from a larger block
_SMALLEST_RECYCLED = 2**17
_MOST_SPARE_BLOCKS = 4  # of one size
_MOST_SIZES = 8


def needs_recycler(batch_bytes: int) -> bool:
    """Smaller batches are left to NumPy. A gather into given memory needs torch, and wakes its threads."""
    return batch_bytes >= _LARGEST_KEPT_BY_LIBC


def raise_malloc_threshold(bytes_in_use: int) -> None:
    """Have glibc keep twice as much freed memory as batches use. This holds for the whole process, from now on.

    glibc raises its mmap threshold to the largest block that any code has freed, up to 32 MiB, and then keeps twice
    that many free bytes (see mallopt). So one block is allocated and freed. None of its pages is touched, and a
    threshold that the user has set stays.
    """
    libc.free(libc.malloc(min(bytes_in_use, _LARGEST_THRESHOLD)))


class Recycler:
    """An `Allocate` that lends out blocks. A block comes back when it would otherwise be freed, from any thread."""

    def __init__(self) -> None:
        self._spare: dict[int, deque[Bytes]] = {}

    def __call__(self, size: int) -> Bytes:
        if size < _SMALLEST_RECYCLED:
            return np.empty(size, np.uint8)
        # Under a budget each bucket's batches have a size of their own, but all are close, so they can share blocks.
        block_size = 1 << (size - 1).bit_length()
        if block_size not in self._spare and len(self._spare) >= _MOST_SIZES:
            self._spare = {}
        spare = self._spare.setdefault(block_size, deque(maxlen=_MOST_SPARE_BLOCKS))
        try:
            block = spare.pop()  # the last to come back is the likeliest to be in the processor's cache
        except IndexError:
            block = np.empty(block_size, np.uint8)  # pages that no batch reaches take no memory
        # NumPy's views refer to the array that they came from, up to the first that is not itself a view of an array.
        lent = np.frombuffer(block.data, np.uint8, size)
        weakref.finalize(lent, _give_back, weakref.ref(spare), block).atexit = False
        return lent


def _give_back(spare: "weakref.ref[deque[Bytes]]", block: Bytes) -> None:
    blocks = spare()
    if blocks is not None:
        blocks.append(block)


class PinnedMemory:
    """An `Allocate` from PyTorch's pinned allocator, which reuses a block only after the copies from it have ended."""

    def __init__(self, device: torch.device | None) -> None:
        is_cuda = device is not None and device.type == "cuda"
        self._device = device if is_cuda else torch.cuda.current_device()

    def __call__(self, size: int) -> torch.Tensor:
        # A new thread starts on device 0, where pinning would create a context for every rank.
        with torch.cuda.device(self._device):
            return torch.empty(size, dtype=torch.uint8, pin_memory=True)
