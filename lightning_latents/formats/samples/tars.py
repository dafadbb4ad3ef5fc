"""Tar archives."""

import gzip
import shutil
import tarfile
import zlib
from typing import BinaryIO

from lightning_latents.errors import LatentsError
from lightning_latents.formats.arrays.blobs import LONGEST_NAME, Blob, Part, Stream, check_end, member_label, not_valid
from lightning_latents.storage.files.base import File

_GZIP_MAGIC = b"\x1f\x8b"
_BLOCK = tarfile.BLOCKSIZE
_PIECE_BYTES = 2**22


def read_members(blob: Blob) -> dict[str, Part]:
    """The files of an archive, in stored order."""
    if blob.read(0, len(_GZIP_MAGIC)) == _GZIP_MAGIC:
        raise LatentsError(f"{blob.label} is compressed with gzip. Give it the extension .tar.gz, or inflate it.")
    members: dict[str, Part] = {}
    end = 0
    try:
        with tarfile.TarFile(fileobj=Stream(blob)) as archive:
            for info in archive:
                if info.size < 0 or info.offset < end or len(info.name) > LONGEST_NAME:
                    raise ValueError(f"the header at byte {end:,} is damaged")
                name, end = _tidy(info.name), archive.offset
                if name in members:
                    raise ValueError(f"it holds {name!r} twice")
                if info.isreg() and not info.issparse():
                    check_end(blob.label, blob.size, info.offset_data + info.size)
                    members[name] = Part(member_label(blob, name), blob, info.offset_data, info.size)
                elif info.islnk() and _tidy(info.linkname) in members:
                    members[name] = members[_tidy(info.linkname)]
                elif not info.isdir():
                    raise ValueError(f"{name!r} is a link or a special file; `tar --dereference` stores the data")
    except (tarfile.TarError, ValueError, LookupError, OverflowError, RecursionError) as error:
        raise not_valid(blob, "tar", error) from error
    # `tarfile` takes a damaged header, a cut between members or the join of two archives for the end.
    rest = range(end, blob.size, _PIECE_BYTES)
    if blob.size < end + _BLOCK or any(blob.read(at, _PIECE_BYTES).strip(b"\0") for at in rest):
        raise not_valid(blob, "tar", f"at byte {end:,} it has neither a member nor a proper end")
    return members


def gunzip(file: File, stream: BinaryIO) -> None:
    try:
        with gzip.GzipFile(fileobj=Stream(file)) as inflated:
            shutil.copyfileobj(inflated, stream, _PIECE_BYTES)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise not_valid(file, "gzip", error) from error


def _tidy(name: str) -> str:
    return name.removeprefix("./").lstrip("/")
