"""Notes of what was read from a file. They tell a file that was only touched or copied from one that has changed."""

import os
import struct
import zlib

_NOTE = struct.Struct("<QII")  # a range's offset and size, and the CRC-32 of its bytes
_MOST_READS = 64
_MOST_BYTES = 2**20

_SAMPLES = 8
_SAMPLE_BYTES = 4096
_TAIL_BYTES = 16 * 1024  # a tar ends with up to 11 KiB of zeros


class Notes:
    """The checksums of a file's first reads, which are those of its header and footer. Later reads are of rows."""

    __slots__ = ("_bytes_left", "packed")

    def __init__(self) -> None:
        self.packed = b""
        self._bytes_left = _MOST_BYTES

    def add(self, offset: int, content: bytes) -> None:
        if self._bytes_left <= 0 or len(self.packed) >= _MOST_READS * _NOTE.size:
            return
        note = note_of(offset, content)
        if note not in self.packed:
            self.packed += note
            self._bytes_left -= len(content)

    def find(self, offset: int, size: int) -> bytes | None:
        """The note of a read of just this range, if there was one."""
        for noted_offset, noted_size, crc in _NOTE.iter_unpack(self.packed):
            if noted_offset == offset and noted_size == size:
                return _NOTE.pack(offset, size, crc)
        return None

    def hold_for(self, descriptor: int) -> bool:
        """Whether an open file has the noted bytes."""
        notes = _NOTE.iter_unpack(self.packed)
        return all(zlib.crc32(os.pread(descriptor, size, offset)) == crc for offset, size, crc in notes)


def note_of(offset: int, content: bytes) -> bytes:
    return _NOTE.pack(offset, len(content), zlib.crc32(content))


def sampled_ranges(size: int) -> list[tuple[int, int]]:
    """The offset and size of each range that stands for a file whose headers lie all over it."""
    tail = max(size - _TAIL_BYTES, 0)
    samples = [(tail * number // _SAMPLES, _SAMPLE_BYTES) for number in range(_SAMPLES)]
    return [*samples, (tail, _TAIL_BYTES)]
