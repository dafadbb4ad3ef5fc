"""Zip archives, which `.npz` and `.pt` files are too.

`zipfile` does not tell where a member's bytes lie, and takes longer to open a small archive than we take for a row.
"""

import struct
import zlib
from collections.abc import Iterator
from typing import NamedTuple

from lightning_latents.errors import LatentsError
from lightning_latents.formats.arrays.blobs import LONGEST_NAME, Blob, Part, check_fits_memory, member_label, not_valid

MAGIC = b"PK\3\4"
LARGEST_DIRECTORY = 2**31

_END = struct.Struct("<4s6xHIIH")
_END_64 = struct.Struct("<4s28xQQQ")
_ENTRY = struct.Struct("<4s4xHH4xIIIHHH8xI")
_LOCAL = struct.Struct("<4s22xHH")
_LOCATOR_SIZE = 20
_LONGEST_COMMENT = 0xFFFF
_IN_EXTRA = 0xFFFFFFFF
_STORED, _DEFLATED = 0, 8
_BEST_RATIO = 1032  # of the deflate format
_FIRST_PIECE, _LARGEST_PIECE = 4096, 2**22


class Member(NamedTuple):
    name: str
    header: int
    packed_size: int
    size: int
    crc: int
    is_deflated: bool


def count_members(blob: Blob) -> int:
    """From the archive's end alone. Folders count too."""
    return _find_directory(blob)[0]


def read_members(blob: Blob) -> dict[str, Member]:
    """The files of an archive, in stored order."""
    count, start, size = _find_directory(blob)
    directory, at, packed, members = blob.read(start, size), 0, 0, {}
    try:
        while at < size:
            member, at = _entry(directory, at)
            count, packed = count - 1, packed + member.packed_size
            if member.name in members:
                raise ValueError(f"it holds {member.name!r} twice")
            if not member.name.endswith("/"):
                members[member.name] = member
        # Some writers let the count wrap around.
        if count % 2**16 or at != size or packed > start:
            raise ValueError("its directory disagrees with its size")
    except (ValueError, struct.error) as error:
        raise not_valid(blob, "zip", error) from error
    return members


def packed_part(blob: Blob, member: Member) -> Part:
    head = blob.read(member.header, _LOCAL.size) if member.header < blob.size else b""
    magic, name_size, extra_size = _LOCAL.unpack(head.ljust(_LOCAL.size))
    start = member.header + _LOCAL.size + name_size + extra_size
    if (
        magic != MAGIC
        or start + member.packed_size > blob.size
        or _name(blob.read(member.header + _LOCAL.size, name_size)) != member.name
    ):
        raise not_valid(blob, "zip", f"{member.name!r} is not at byte {member.header:,}, where its directory puts it")
    return Part(member_label(blob, member.name), blob, start, member.packed_size)


def open_member(blob: Blob, member: Member) -> Blob:
    """A `Part` of the blob, unless the member is compressed."""
    part = packed_part(blob, member)
    return Inflated(part, member) if member.is_deflated else part


class Inflated:
    """A compressed member. It is inflated as far as it is read, so looking at a header is cheap."""

    def __init__(self, packed: Blob, member: Member) -> None:
        self.label, self.size = packed.label, member.size
        self._packed, self._member = packed, member
        self._pieces, self._data = inflate(packed, member), bytearray()

    def read(self, offset: int, size: int) -> bytes:
        end = min(offset + size, self.size)
        check_fits_memory(self.label, end)
        try:
            while len(self._data) < end:
                self._data += next(self._pieces)
        except LatentsError:
            # A generator that has raised is spent, and the next read must raise too.
            self._pieces, self._data = inflate(self._packed, self._member), bytearray()
            raise
        return bytes(memoryview(self._data)[offset:end])


def inflate(packed: Blob, member: Member) -> Iterator[bytes]:
    """The member in pieces. The last comes only after the checksum of all has been compared."""
    inflater, at, left, crc, most = zlib.decompressobj(-zlib.MAX_WBITS), 0, member.size, 0, _FIRST_PIECE
    problem = f"it does not inflate to its {member.size:,} bytes and their checksum"
    try:
        while left:
            if not (data := inflater.unconsumed_tail):
                data = packed.read(at, most)
                at += len(data)
            piece = inflater.decompress(data, min(most, left))
            left, crc, most = left - len(piece), zlib.crc32(piece, crc), min(8 * most, _LARGEST_PIECE)
            if (not piece and (not data or inflater.eof)) or (not left and crc != member.crc):
                raise zlib.error(problem)
            yield piece
    except zlib.error as error:
        raise LatentsError(f"{packed.label} is damaged: {problem}. Restore the archive, or write it again.") from error


def _find_directory(blob: Blob) -> tuple[int, int, int]:
    """The number of entries, and where they start, and their size."""
    for most in (_END.size, _END.size + _LONGEST_COMMENT):
        first = max(blob.size - most - _LOCATOR_SIZE - _END_64.size, 0)
        tail = blob.read(first, blob.size - first)
        if (at := tail.rfind(b"PK\5\6", 0, max(len(tail) - _END.size + 4, 0))) >= 0:
            break
    else:
        raise not_valid(blob, "zip", "it has no directory at its end, so it may be truncated")
    _, count, size, start, _ = _END.unpack_from(tail, at)
    if at >= _LOCATOR_SIZE + _END_64.size and tail.startswith(b"PK\6\7", at - _LOCATOR_SIZE):
        at -= _LOCATOR_SIZE + _END_64.size
        _, count, size, start = _END_64.unpack_from(tail, at)
    if start + size != first + at:
        raise not_valid(blob, "zip", f"its directory ends at byte {start + size:,}, and should at {first + at:,}")
    if size > LARGEST_DIRECTORY:
        raise not_valid(blob, "zip", f"its directory has {size:,} bytes, and the limit is {LARGEST_DIRECTORY:,}")
    return count, start, size


def _entry(directory: bytes, at: int) -> tuple[Member, int]:
    magic, flags, method, crc, packed_size, size, name_size, extra_size, comment_size, header = _ENTRY.unpack_from(
        directory, at
    )
    if magic != b"PK\1\2" or name_size > LONGEST_NAME:
        raise ValueError("its directory is damaged")
    extra = at + _ENTRY.size + name_size
    name = _name(directory[at + _ENTRY.size : extra])
    if _IN_EXTRA in (size, packed_size, header):
        size, packed_size, header = _widen(directory[extra : extra + extra_size], size, packed_size, header)
    if flags & 1 or method not in (_STORED, _DEFLATED):
        raise ValueError(f"{name!r} is encrypted, or compressed by another method than deflate")
    if size > _BEST_RATIO * packed_size if method == _DEFLATED else size != packed_size:
        raise ValueError(f"{name!r} claims to hold {size:,} bytes in {packed_size:,}")
    return Member(name, header, packed_size, size, crc, method == _DEFLATED), extra + extra_size + comment_size


def _widen(extra: bytes, *values: int) -> list[int]:
    """Values beyond 32 bits lie in the extra field with the tag 1."""
    at = 0
    while (found := struct.unpack_from("<HH", extra, at))[0] != 1:
        at += 4 + found[1]
    wide = list(struct.unpack_from(f"<{values.count(_IN_EXTRA)}Q", extra, at + 4))
    return [wide.pop(0) if value == _IN_EXTRA else value for value in values]


def _name(stored: bytes) -> str:
    """Many writers use UTF-8 without setting its flag, and some use Windows' separator."""
    try:
        return stored.decode().replace("\\", "/")
    except UnicodeDecodeError:
        return stored.decode("cp437").replace("\\", "/")
