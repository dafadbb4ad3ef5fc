"""Zip archives, which `.npz` and `.pt` files are too.

They are read without `zipfile`, which does not tell where a member's bytes lie, and is slow for small members: with it,
a row that is a `.npz` or `.pt` file took half as long again, and the scan of a compressed zip up to twice as long.
"""

import struct
import zlib
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice
from typing import NamedTuple

from lightning_latents.errors import LatentsError
from lightning_latents.formats.arrays.blobs import (
    LONGEST_NAME,
    Blob,
    Buffered,
    Converted,
    Memory,
    Part,
    member_label,
    not_valid,
    pieces_of,
)
from lightning_latents.formats.arrays.parsers import magics

LARGEST_DIRECTORY = 2**31

_END = struct.Struct("<10xHII2x")  # the number of entries, and the directory's size and start
_END_64 = struct.Struct("<32xQQQ")  # the same; it comes before a locator, which comes before `_END`
_END_MAGIC = b"PK\5\6"
_LOCATOR_MAGIC = b"PK\6\7"
_LOCATOR_SIZE = 20
_LONGEST_COMMENT = 0xFFFF
_LOCAL_HEADER = struct.Struct("<4s22xHH")  # the magic, and the sizes of the name and the extra field
# The magic, flags, method, CRC, both sizes, the sizes of the name, extra field and comment, and the header's offset.
_ENTRY = struct.Struct("<4s4xHH4xIIIHHH8xI")
_ENTRY_MAGIC = b"PK\1\2"
_EXTRA_HEADER = struct.Struct("<HH")  # a tag and a size
_ZIP64_TAG = 1
_IN_ZIP64 = 0xFFFFFFFF  # stands for a number that lies in the extra field
_ENCRYPTED_FLAG = 0x1
_STORED = 0
_DEFLATED = 8
_BEST_RATIO = 1032  # of the deflate format
_MOST_UNREAD = 64
_FIRST_PIECE = 4096
_LARGEST_PIECE = 2**22


class Member(NamedTuple):
    """An entry of the directory."""

    header_offset: int
    packed_size: int
    size: int
    crc: int
    is_compressed: bool


class Archive:
    """An open zip. `members` has its files by name, in stored order."""

    def __init__(self, blob: Blob) -> None:
        self.blob = blob if isinstance(blob, Memory | Buffered) else Buffered(blob)
        self.members: dict[str, Member] = {}
        count, start, size = _read_end(self.blob)
        packed_size = 0
        for name, member in _read_entries(blob, self.blob.read(start, size)):
            count -= 1
            packed_size += member.packed_size
            if name in self.members:
                raise LatentsError(
                    f"{blob.label} holds {name!r} twice, and either could be meant. Write it again with one of them."
                )
            if not name.endswith("/"):
                self.members[name] = member
            elif member.size:
                self._find_bytes(name, member)  # A folder has no bytes, so this may be a file with a damaged name.
        # Some writers let the count wrap around.
        if count % 2**16 or packed_size > start:
            raise not_valid(blob, "zip", "its directory disagrees with its size")

    @property
    def has_crcs(self) -> bool:
        """`torch.save` can be told to write zeros in their place."""
        return any(member.crc for member in self.members.values())

    def open(self, name: str) -> Blob:
        """A member: a `Part` of the archive, unless it is compressed."""
        member = self.members[name]
        packed = self._find_bytes(name, member)
        if member.is_compressed:
            return Converted(packed.label, member.size, partial(_read_pieces, packed, member))
        return packed

    def compare_crc(self, name: str) -> None:
        """Read a member, and raise if it does not have its CRC."""
        member = self.members[name]
        for _ in _read_pieces(self._find_bytes(name, member), member):
            pass

    def check_unread(self, names: Iterable[str]) -> None:
        """Check members that are passed over for their names, since a damaged name would lose a row in silence.

        Each has its name in its own header too. Looking costs a read, so it is done only where they are few.
        """
        unread = list(islice(names, _MOST_UNREAD + 1))
        if len(unread) <= _MOST_UNREAD:
            for name in unread:
                self._find_bytes(name, self.members[name])

    def _find_bytes(self, name: str, member: Member) -> Part:
        """A member's bytes as they are stored: after a header of its own, whose size the directory does not give."""
        blob = self.blob
        name_start = member.header_offset + _LOCAL_HEADER.size
        if name_start <= blob.size:
            magic, name_size, extra_size = _LOCAL_HEADER.unpack(blob.read(member.header_offset, _LOCAL_HEADER.size))
            start = name_start + name_size + extra_size
            fits = start + member.packed_size <= blob.size
            if magic == magics.ZIP and fits and _decode_name(blob.read(name_start, name_size)) == name:
                return Part(member_label(blob, name), blob, start, member.packed_size)
        raise not_valid(blob, "zip", f"{name!r} is not at byte {member.header_offset:,}, as its directory says")


def count_members(blob: Blob) -> int:
    """From the archive's end alone. Folders count too."""
    return _read_end(blob)[0]


def has_crcs(blob: Blob) -> bool:
    """Whether a `.npz`, `.zip` or `.pt` file has CRCs to compare. True if it does not open: comparing says why."""
    try:
        return not magics.is_old_torch_file(blob.read(0, 32)) and Archive(blob).has_crcs
    except LatentsError:
        return True


def compare_crcs(blob: Blob) -> None:
    """Read every member of an archive, and raise for the first that does not have its CRC."""
    archive = Archive(blob)
    for name in archive.members:
        archive.compare_crc(name)


def _read_end(blob: Blob) -> tuple[int, int, int]:
    """The number of entries in the directory, where it starts, and its size."""
    for comment_size in (0, _LONGEST_COMMENT):
        tail_start = max(blob.size - comment_size - _END.size - _LOCATOR_SIZE - _END_64.size, 0)
        tail = blob.read(tail_start, blob.size - tail_start)
        at = tail.rfind(_END_MAGIC, 0, max(len(tail) - _END.size + len(_END_MAGIC), 0))
        if at >= 0:
            break
    else:
        magics.refuse_other_format(blob, "zip", "npz", "pt")
        raise not_valid(blob, "zip", "it has no directory at its end, so it may be truncated")
    count, size, start = _END.unpack_from(tail, at)
    if at >= _LOCATOR_SIZE + _END_64.size and tail.startswith(_LOCATOR_MAGIC, at - _LOCATOR_SIZE):
        at -= _LOCATOR_SIZE + _END_64.size
        count, size, start = _END_64.unpack_from(tail, at)
    shift = tail_start + at - size - start
    if shift > 0 and blob.read(shift, len(magics.ZIP)) == magics.ZIP:
        raise LatentsError(
            f"{blob.label} has {shift:,} bytes before its archive, which would be lost. If archives were joined, give "
            "them as separate files. Otherwise unpack it, and give what it holds as the path."
        )
    if shift:
        raise not_valid(blob, "zip", f"its directory ends at byte {start + size:,}, and should at {tail_start + at:,}")
    if size > LARGEST_DIRECTORY:
        raise not_valid(blob, "zip", f"its directory has {size:,} bytes, and the limit is {LARGEST_DIRECTORY:,}")
    return count, start, size


def _read_entries(blob: Blob, directory: bytes) -> Iterator[tuple[str, Member]]:
    """Each entry of a directory, with its name."""
    at = 0
    try:
        while at < len(directory):
            entry = _ENTRY.unpack_from(directory, at)
            magic, flags, method, crc, packed_size, size, name_size, extra_size, comment_size, offset = entry
            name_start = at + _ENTRY.size
            extra_start = name_start + name_size
            at = extra_start + extra_size + comment_size
            if magic != _ENTRY_MAGIC or name_size > LONGEST_NAME or at > len(directory):
                raise struct.error
            name = _decode_name(directory[name_start:extra_start])
            if _IN_ZIP64 in (size, packed_size, offset):
                extra = directory[extra_start : extra_start + extra_size]
                size, packed_size, offset = _widen(extra, [size, packed_size, offset])

            if flags & _ENCRYPTED_FLAG or method not in (_STORED, _DEFLATED):
                raise LatentsError(
                    f"{member_label(blob, name)} is encrypted, or compressed by another method than deflate. "
                    'Unpack the archive, and give the folder as the path, with layout="samples" if each file is a row.'
                )
            is_compressed = method == _DEFLATED
            is_plausible = size <= _BEST_RATIO * packed_size if is_compressed else size == packed_size
            if not is_plausible:
                raise not_valid(blob, "zip", f"{name!r} claims to hold {size:,} bytes in {packed_size:,}")
            yield name, Member(offset, packed_size, size, crc, is_compressed)
    except struct.error:
        raise not_valid(blob, "zip", "its directory is damaged") from None


def _widen(extra: bytes, numbers: list[int]) -> list[int]:
    """Fill in those of an entry's numbers that lie in its extra field, with 64 bits."""
    at = 0
    while True:
        tag, size = _EXTRA_HEADER.unpack_from(extra, at)
        at += _EXTRA_HEADER.size
        if tag == _ZIP64_TAG:
            break
        at += size
    wide = iter(struct.unpack_from(f"<{numbers.count(_IN_ZIP64)}Q", extra, at))
    return [next(wide) if number == _IN_ZIP64 else number for number in numbers]


def _read_pieces(packed: Part, member: Member) -> Iterator[bytes]:
    """A member's content. The last piece comes only after the CRC of all has been compared."""
    left = member.size
    crc = 0
    for piece in _inflate(packed) if member.is_compressed else pieces_of(packed):
        piece = piece[:left]
        left -= len(piece)
        crc = zlib.crc32(piece, crc)
        if not left:
            break
        yield piece
    if left or crc != member.crc:
        raise LatentsError(
            f"{packed.label} is damaged: it does not give the {member.size:,} bytes with the checksum (CRC-32) "
            f"{member.crc:08x} that the archive records. Restore the archive, or write it again."
        )
    if member.size:
        yield piece


def _inflate(packed: Part) -> Iterator[bytes]:
    """Pieces that grow, so that looking at a header is cheap. They end early where the bytes are damaged."""
    inflater = zlib.decompressobj(-zlib.MAX_WBITS)
    at = 0
    most = _FIRST_PIECE
    while not inflater.eof:
        data = inflater.unconsumed_tail
        if not data:
            data = packed.read(at, most)
            at += len(data)
        try:
            piece = inflater.decompress(data, most)
        except zlib.error:
            return
        if not piece and not data:
            return
        most = min(8 * most, _LARGEST_PIECE)
        yield piece


def _decode_name(stored: bytes) -> str:
    """Many writers use UTF-8 without setting its flag, and some use Windows' separator."""
    try:
        name = stored.decode()
    except UnicodeDecodeError:
        name = stored.decode("cp437")
    return name.replace("\\", "/")
