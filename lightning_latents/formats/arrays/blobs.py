"""What the parsers read from: a file, a part of one, or bytes that are made on demand. Also their limits and errors."""

import io
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from lightning_latents.errors import LatentsError

LARGEST_ROW_FILE = 4 * 2**30  # of what is inflated or decoded in memory
DEEPEST_NESTING = 32
MOST_FIELDS = 4096
LONGEST_NAME = 4096

LFS_POINTER = b"version https://git-lfs"

_BUFFER_BYTES = 16 * 1024
_PIECE_BYTES = 2**22
_LONGEST_REASON = 300


class Blob(Protocol):
    """Bytes that can be read at any offset. A `File` is one."""

    @property
    def label(self) -> str: ...

    @property
    def size(self) -> int: ...

    def read(self, offset: int, size: int) -> bytes:
        """Up to `size` bytes."""


@dataclass(slots=True)
class Memory:
    """Bytes that are at hand."""

    label: str
    data: bytes

    @property
    def size(self) -> int:
        return len(self.data)

    def read(self, offset: int, size: int) -> bytes:
        return self.data[offset : offset + size]


@dataclass(slots=True)
class Part:
    """A range of another blob, such as a member of an archive that is stored as it is."""

    label: str
    whole: Blob
    start: int
    size: int

    def read(self, offset: int, size: int) -> bytes:
        return self.whole.read(self.start + offset, max(min(size, self.size - offset), 0))


class Buffered:
    """A blob that serves neighbouring small reads from one larger read."""

    def __init__(self, whole: Blob, capacity: int = _BUFFER_BYTES) -> None:
        self.label = whole.label
        self.size = whole.size
        self.whole = whole
        self._capacity = capacity
        self._start = 0
        self._data = b""

    def read(self, offset: int, size: int) -> bytes:
        size = max(min(size, self.size - offset), 0)
        if size >= self._capacity:
            return self.whole.read(offset, size)
        if not self._start <= offset <= self._start + len(self._data) - size:
            self._data = self.whole.read(offset, self._capacity)
            self._start = offset
        return self._data[offset - self._start : offset - self._start + size]


class Converted:
    """Bytes that lie in no file, such as those of a compressed member. `make_pieces` gives them from the start.

    They are made only as far as they are read, so looking at a header is cheap.
    If `size` is not given, all are made when it is asked for.
    """

    def __init__(self, label: str, size: int | None, make_pieces: Callable[[], Iterable[bytes]]) -> None:
        self.label = label
        self.make_pieces = make_pieces
        self._size = size
        self._data = bytearray()
        self._pieces: Iterator[bytes] | None = None

    @property
    def size(self) -> int:
        if self._size is None:
            self._data = bytearray().join(self.make_pieces())
            self._size = len(self._data)
        return self._size

    def read(self, offset: int, size: int) -> bytes:
        end = min(offset + size, self.size)
        check_fits_memory(self.label, end)
        try:
            while len(self._data) < end:
                self._pieces = self._pieces or iter(self.make_pieces())
                self._data += next(self._pieces)
        except LatentsError:
            # A generator that has raised is spent, and the next read must raise too.
            self._pieces = None
            self._data = bytearray()
            raise
        return bytes(memoryview(self._data)[offset:end])


class BlobStream(io.RawIOBase):
    """A blob as a file object, for other libraries. No read allocates more than the blob holds."""

    def __init__(self, blob: Blob) -> None:
        self._blob = blob
        self._size = blob.size
        self._at = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._at

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origin = (0, self._at, self._size)[whence]
        self._at = max(origin + offset, 0)
        return self._at

    def read(self, size: int | None = -1) -> bytes:
        left = self._size - self._at
        if left <= 0:
            return b""
        if size is None or not 0 <= size <= left:
            size = left
        data = self._blob.read(self._at, size)
        self._at += len(data)
        return data

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        data = self.read(len(view))
        view[: len(data)] = data
        return len(data)


def outermost(blob: Blob) -> tuple[Blob, int]:
    """The file, or the bytes in no file, that a blob is a part of, and where it starts there."""
    start = 0
    while isinstance(blob, Part | Buffered):
        if isinstance(blob, Part):
            start += blob.start
        blob = blob.whole
    return blob, start


def pieces_of(blob: Blob) -> Iterable[bytes]:
    """All of a blob's bytes, in bounded memory."""
    if isinstance(blob, Converted):
        return blob.make_pieces()
    return (blob.read(offset, _PIECE_BYTES) for offset in range(0, blob.size, _PIECE_BYTES))


def member_label(archive: Blob, name: str) -> str:
    return f"{name!r} in {archive.label}"


def is_shape(shape: object) -> bool:
    """Whether a header's value can be a shape. No file size limits an empty array's other axes, so this does."""
    return (
        isinstance(shape, Sequence)
        and len(shape) <= DEEPEST_NESTING
        and all(type(size) is int and size >= 0 for size in shape)
        and math.prod(max(size, 1) for size in shape) < 2**56
    )


def refuse_lfs_pointer(blob: Blob) -> None:
    if blob.read(0, len(LFS_POINTER)) == LFS_POINTER:
        raise LatentsError(f"{blob.label} is a Git LFS pointer, not the data. Fetch the data with `git lfs pull`.")


def not_valid(blob: Blob, kind: str, problem: object) -> LatentsError:
    """The error for a file that breaks the rules of its format. It is not for a sound file that we cannot read."""
    refuse_lfs_pointer(blob)
    if not blob.size:
        problem = "it is empty"
    reason = str(problem)[:_LONGEST_REASON].rstrip(".?\n")
    return LatentsError(f"{blob.label} is not a valid {kind} file: {reason}. Restore it, or write it again.")


def check_end(label: str, size: int, needed: int) -> None:
    if needed > size:
        raise LatentsError(
            f"{label} has {size:,} bytes, but its header needs {needed:,}. "
            "It was truncated: restore it, or copy it again."
        )


def check_fits_memory(label: str, size: int) -> None:
    if size > LARGEST_ROW_FILE:
        raise LatentsError(
            f"{label} would take {size:,} bytes of memory to decode, and the limit is {LARGEST_ROW_FILE:,}. "
            "Save it in smaller parts, or as stacked numbers that are not compressed."
        )
