"""Memory for batches, which is used again once nothing refers to it any more.

The C library hands large blocks back to the kernel, and getting fresh pages costs more than the copy into them.
"""

import weakref
from collections import deque

import numpy as np

from lightning_latents.arrays import Bytes

_LARGEST_KEPT_BY_LIBC = 2**24
_LARGEST_THRESHOLD = 31 * 2**20  # glibc learns nothing from a larger block
_SMALLEST_RECYCLED = 2**17
_MOST_SPARE_BLOCKS = 4  # of one size
_MOST_SIZES = 8


class Recycler:
    """An `Allocate`. A block comes back at the moment when it would otherwise be freed, from any thread."""

    def __init__(self) -> None:
        self._spare: dict[int, deque[Bytes]] = {}

    def for_batches_of(self, size: int) -> "Recycler | None":
        """None where NumPy's own allocation will do. A gather into given memory needs torch, and wakes its threads."""
        if size >= _LARGEST_KEPT_BY_LIBC:
            return self
        # Once glibc has freed a block, it keeps up to twice as many free bytes (see mallopt). No page is touched.
        np.empty(min(4 * size, _LARGEST_THRESHOLD), np.uint8)
        return None

    def __call__(self, size: int) -> Bytes:
        if size < _SMALLEST_RECYCLED:
            return np.empty(size, np.uint8)
        if size not in self._spare and len(self._spare) >= _MOST_SIZES:  # buckets have many
            self._spare = {}
        spare = self._spare.setdefault(size, deque(maxlen=_MOST_SPARE_BLOCKS))
        try:
            block = spare.pop()  # the last to come back is the likeliest to be in the processor's cache
        except IndexError:
            block = np.empty(size, np.uint8)
        # NumPy's views refer to the array that they came from, up to the first that is not itself a view of an array.
        lent = np.frombuffer(block.data, np.uint8)
        weakref.finalize(lent, _give_back, weakref.ref(spare), block).atexit = False
        return lent


def _give_back(spare: "weakref.ref[deque[Bytes]]", block: Bytes) -> None:
    if (blocks := spare()) is not None:
        blocks.append(block)
