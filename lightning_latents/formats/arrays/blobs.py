"""What the parsers read from: a file, a part of one, or bytes in memory. Also the limits that they share."""

import io
import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from lightning_latents.errors import LatentsError

LARGEST_NPY_HEADER = 64 * 1024
LARGEST_JSON_HEADER = 100_000_000  # the limit of the safetensors library
LARGEST_ROW_FILE = 4 * 2**30  # of what is inflated or decoded in memory
DEEPEST_NESTING = 32
MOST_FIELDS = 4096
LONGEST_NAME = 4096

_STREAM_BUFFER = 16 * 1024
LFS_POINTER = b"version https://git-lfs"


class Blob(Protocol):
    @property
    def label(self) -> str: ...

    @property
    def size(self) -> int: ...

    def read(self, offset: int, size: int) -> bytes:
        """Up to `size` bytes."""


@dataclass(slots=True)
class Memory:
    label: str
    data: bytes

    @property
    def size(self) -> int:
        return len(self.data)

    def read(self, offset: int, size: int) -> bytes:
        return self.data[offset : offset + size]


@dataclass(slots=True)
class Part:
    label: str
    whole: Blob
    start: int
    size: int

    def read(self, offset: int, size: int) -> bytes:
        return self.whole.read(self.start + offset, max(min(size, self.size - offset), 0))


class Value(NamedTuple):
    """One value in a blob. Its `size` plain bytes lie at `offset`, unless `load` has to make them.

    `dtype` is as in `stacked.StoredArray`, and only arrays have a `shape`.
    """

    dtype: str
    shape: tuple[int, ...] | None
    offset: int
    size: int
    load: Callable[[], bytes] | None = None

    @classmethod
    def of(cls, dtype: str, shape: tuple[int, ...] | None, data: bytes) -> "Value":
        return cls(dtype, shape, 0, len(data), lambda: data)

    def read(self, blob: Blob) -> bytes:
        return self.load() if self.load else blob.read(self.offset, self.size)


class Buffered:
    """Serves neighbouring small reads from one larger read."""

    def __init__(self, blob: Blob, capacity: int = _STREAM_BUFFER) -> None:
        self.label, self.size, self._blob, self._capacity = blob.label, blob.size, blob, capacity
        self._start, self._data = 0, b""

    def read(self, offset: int, size: int) -> bytes:
        size = min(size, self.size - offset)
        if size >= self._capacity:
            return self._blob.read(offset, size)
        if not self._start <= offset <= self._start + len(self._data) - size:
            self._start, self._data = offset, self._blob.read(offset, self._capacity)
        return self._data[offset - self._start : offset - self._start + max(size, 0)]


class Stream(io.RawIOBase):
    """A blob as a file object, for other libraries. No read allocates more than the blob holds."""

    def __init__(self, blob: Blob) -> None:
        self._blob, self._at = blob, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._at

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = max(offset + (0, self._at, self._blob.size)[whence], 0)
        return self._at

    def read(self, size: int | None = -1) -> bytes:
        left = max(self._blob.size - self._at, 0)
        data = self._blob.read(self._at, left if size is None or size < 0 else min(size, left)) if left else b""
        self._at += len(data)
        return data

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        data = self.read(len(view))
        view[: len(data)] = data
        return len(data)


def refuse_lfs_pointer(blob: Blob) -> None:
    if blob.read(0, len(LFS_POINTER)) == LFS_POINTER:
        raise LatentsError(f"{blob.label} is a Git LFS pointer, not the data. Fetch the data with `git lfs pull`.")


def member_label(archive: Blob, name: str) -> str:
    return f"{name!r} in {archive.label}"


def check_fits_memory(label: str, size: int) -> None:
    if size > LARGEST_ROW_FILE:
        raise LatentsError(
            f"{label} would take {size:,} bytes of memory to decode, and the limit is {LARGEST_ROW_FILE:,}. "
            "If it is not damaged, save it uncompressed and in C order."
        )


def not_valid(blob: Blob, kind: str, problem: object) -> LatentsError:
    """The error for a file that its parser refuses. Some files only stand in for the real one."""
    refuse_lfs_pointer(blob)
    if not blob.size:
        problem = "it is empty"
    # Other libraries quote the damaged bytes in their messages.
    reason = "".join(letter if letter.isprintable() else "?" for letter in str(problem)[:300]).rstrip(".?")
    return LatentsError(f"{blob.label} is not a valid {kind} file: {reason}. Restore it, or write it again.")


def check_end(label: str, size: int, needed: int) -> None:
    if needed > size:
        raise LatentsError(
            f"{label} has {size:,} bytes, but its header needs {needed:,}. "
            "It was truncated: restore it, or copy it again."
        )


def is_shape(shape: object) -> bool:
    """An empty array's other dimensions are bounded too, since no file size vouches for them."""
    return (
        isinstance(shape, Sequence)
        and len(shape) <= DEEPEST_NESTING
        and all(type(size) is int and size >= 0 for size in shape)
        and math.prod(max(size, 1) for size in shape) < 2**56
    )
