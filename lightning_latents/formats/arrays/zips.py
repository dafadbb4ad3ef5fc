"""Zip archives, which `.npz` and `.pt` files are too. `zipfile` reads the directory, inflates and compares CRCs.

Two things are read here, because `zipfile` does not tell them: where a member's bytes lie, and what the archive's end
says. The latter gives the number of members without reading a directory of a million.
"""

import io
import struct
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice

from lightning_latents.errors import LatentsError
from lightning_latents.formats.arrays import magics
from lightning_latents.formats.arrays.blobs import (
    LONGEST_NAME,
    Blob,
    Buffered,
    Converted,
    Memory,
    Part,
    Stream,
    member_label,
    not_valid,
)

LARGEST_DIRECTORY = 2**31

_END = struct.Struct("<10xHII2x")  # the number of entries, and the directory's size and start
_END_64 = struct.Struct("<32xQQQ")  # the same; it comes before a locator, which comes before `_END`
_END_MAGIC = b"PK\5\6"
_LOCATOR_MAGIC = b"PK\6\7"
_LOCATOR_SIZE = 20
_LONGEST_COMMENT = 0xFFFF
_LOCAL_HEADER = struct.Struct("<4s22xHH")  # the magic, and the sizes of the name and the extra field
_ENCRYPTED_FLAG = 0x1
_UTF8_FLAG = 0x800
_BEST_RATIO = 1032  # of the deflate format
_MOST_UNREAD = 64
_FIRST_PIECE = 4096
_LARGEST_PIECE = 2**22

# What `zipfile` raises for bytes that make no sense.
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, struct.error, EOFError, ValueError, OverflowError, RuntimeError)


class Archive:
    """An open zip. `members` has its files by name, in stored order."""

    def __init__(self, blob: Blob) -> None:
        self.blob = blob if isinstance(blob, Memory | Buffered) else Buffered(blob)
        count, directory_start = _read_end(self.blob)
        try:
            self._zip = zipfile.ZipFile(io.BytesIO(blob.data) if isinstance(blob, Memory) else Stream(self.blob))
        except _ZIP_ERRORS as error:
            raise not_valid(blob, "zip", error) from error
        entries = self._zip.infolist()
        # Some writers let the count wrap around.
        if (count - len(entries)) % 2**16 or sum(entry.compress_size for entry in entries) > directory_start:
            raise not_valid(blob, "zip", "its directory disagrees with its size")
        self.members: dict[str, zipfile.ZipInfo] = {}
        for entry in entries:
            name = _name_of(entry)
            self._check_entry(name, entry)
            if not name.endswith("/"):
                self.members[name] = entry
            elif entry.file_size:
                self._find_bytes(name, entry)  # A folder has no bytes, so this may be a file with a damaged name.

    @property
    def has_crcs(self) -> bool:
        """`torch.save` can be told to write zeros in their place."""
        return any(entry.CRC for entry in self.members.values())

    def is_compressed(self, name: str) -> bool:
        return self.members[name].compress_type != zipfile.ZIP_STORED

    def open(self, name: str) -> Blob:
        """A member: a `Part` of the archive, unless it is compressed."""
        entry = self.members[name]
        label = member_label(self.blob, name)
        if self.is_compressed(name):
            return Converted(label, entry.file_size, partial(self._read_pieces, name))
        return Part(label, self.blob, self._find_bytes(name, entry), entry.file_size)

    def compare_crc(self, name: str) -> None:
        """Read a member, and raise if it does not have its CRC."""
        for _ in self._read_pieces(name):
            pass

    def check_unread(self, names: Iterable[str]) -> None:
        """Check members that are passed over for their names, since a damaged name would lose a row in silence.

        Each has its name in its own header too. Looking costs a read, so it is done only where they are few.
        """
        unread = list(islice(names, _MOST_UNREAD + 1))
        if len(unread) <= _MOST_UNREAD:
            for name in unread:
                self._find_bytes(name, self.members[name])

    def _check_entry(self, name: str, entry: zipfile.ZipInfo) -> None:
        if len(name) > LONGEST_NAME:
            raise not_valid(self.blob, "zip", "its directory is damaged")
        if name in self.members:
            raise LatentsError(
                f"{self.blob.label} holds {name!r} twice, and either could be meant. Write it again with one of them."
            )
        if entry.flag_bits & _ENCRYPTED_FLAG or entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise LatentsError(
                f"{member_label(self.blob, name)} is encrypted, or compressed by another method than deflate. "
                'Unpack the archive, and give the folder as the path, with layout="samples" if each file is a row.'
            )
        if entry.compress_type == zipfile.ZIP_DEFLATED:
            is_plausible = entry.file_size <= _BEST_RATIO * entry.compress_size
        else:
            is_plausible = entry.file_size == entry.compress_size
        if not is_plausible:
            claim = f"{name!r} claims to hold {entry.file_size:,} bytes in {entry.compress_size:,}"
            raise not_valid(self.blob, "zip", claim)

    def _find_bytes(self, name: str, entry: zipfile.ZipInfo) -> int:
        """Where a member's bytes start: after a header of its own, whose size the directory does not give."""
        name_start = entry.header_offset + _LOCAL_HEADER.size
        if name_start <= self.blob.size:
            magic, name_size, extra_size = _LOCAL_HEADER.unpack(self.blob.read(entry.header_offset, _LOCAL_HEADER.size))
            start = name_start + name_size + extra_size
            fits = start + entry.compress_size <= self.blob.size
            if magic == magics.ZIP and fits and _decode_name(self.blob.read(name_start, name_size)) == name:
                return int(start)
        raise not_valid(self.blob, "zip", f"{name!r} is not at byte {entry.header_offset:,}, as its directory says")

    def _read_pieces(self, name: str) -> Iterator[bytes]:
        """A member's content. The last piece comes only after the CRC of all has been compared."""
        entry = self.members[name]
        left = entry.file_size
        piece_size = _FIRST_PIECE
        try:
            with self._zip.open(entry) as member:
                while left:
                    piece = member.read(piece_size)
                    if not piece:
                        raise EOFError
                    left -= len(piece)
                    piece_size = min(8 * piece_size, _LARGEST_PIECE)
                    yield piece
        except _ZIP_ERRORS as error:
            raise LatentsError(
                f"{member_label(self.blob, name)} is damaged: it does not give the {entry.file_size:,} bytes with the "
                f"checksum (CRC-32) {entry.CRC:08x} that the archive records. Restore the archive, or write it again."
            ) from error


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


def _read_end(blob: Blob) -> tuple[int, int]:
    """The number of entries in the directory, and where it starts."""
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
    # Of archives that were joined, `zipfile` would read the last without a word.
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
    return count, start


def _name_of(entry: zipfile.ZipInfo) -> str:
    name = entry.orig_filename
    if name.isascii() or entry.flag_bits & _UTF8_FLAG:
        return name.replace("\\", "/")
    return _decode_name(name.encode("cp437"))


def _decode_name(stored: bytes) -> str:
    """Many writers use UTF-8 without setting its flag, and some use Windows' separator."""
    try:
        name = stored.decode()
    except UnicodeDecodeError:
        name = stored.decode("cp437")
    return name.replace("\\", "/")
