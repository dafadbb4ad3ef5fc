"""Tar archives."""

import gzip
import shutil
import tarfile
import zlib
from typing import BinaryIO

from lightning_latents.errors import LatentsError
from lightning_latents.formats.arrays.blobs import (
    LONGEST_NAME,
    Blob,
    BlobStream,
    Part,
    check_end,
    member_label,
    not_valid,
)
from lightning_latents.formats.arrays.parsers import magics
from lightning_latents.storage.files.base import File

_PIECE_BYTES = 2**22


def read_members(blob: Blob) -> dict[str, Part]:
    """The files of an archive, in stored order."""
    if blob.read(0, len(magics.GZIP)) == magics.GZIP:
        raise LatentsError(f"{blob.label} is compressed with gzip. Give it the extension .tar.gz, or inflate it.")
    members: dict[str, Part] = {}
    end = 0
    try:
        with tarfile.TarFile(fileobj=BlobStream(blob)) as archive:
            for info in archive:
                if info.size < 0 or info.offset < end or len(info.name) > LONGEST_NAME:
                    raise ValueError(f"the header at byte {end:,} is damaged")
                end = archive.offset
                if not info.isdir():
                    members[_tidy(info.name)] = _find_content(blob, info, members)
    except (tarfile.TarError, ValueError, LookupError, OverflowError, RecursionError) as error:
        if not end:
            magics.refuse_other_format(blob, "tar")
        raise not_valid(blob, "tar", error) from error
    _check_rest(blob, end)
    return members


def gunzip(file: File, stream: BinaryIO) -> None:
    try:
        with gzip.GzipFile(fileobj=BlobStream(file)) as inflated:
            shutil.copyfileobj(inflated, stream, _PIECE_BYTES)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        magics.refuse_other_format(file, "gzip")
        raise not_valid(file, "gzip", error) from error


def _find_content(blob: Blob, info: tarfile.TarInfo, earlier: dict[str, Part]) -> Part:
    name = _tidy(info.name)
    if name in earlier:
        raise LatentsError(
            f"{blob.label} holds {name!r} twice, and either could be meant. Write it again with a name for each."
        )
    if info.isreg() and not info.issparse():
        check_end(blob.label, blob.size, info.offset_data + info.size)
        return Part(member_label(blob, name), blob, info.offset_data, info.size)
    if info.islnk() and _tidy(info.linkname) in earlier:
        return earlier[_tidy(info.linkname)]
    raise LatentsError(
        f"{member_label(blob, name)} is a link, a sparse file or a special one, so the archive lacks its bytes. "
        "Write it again with `tar --dereference`, and without --sparse."
    )


def _check_rest(blob: Blob, end: int) -> None:
    """Only zeros may follow the last member.

    `tarfile` takes a damaged header, a cut between members or the join of two archives for the end.
    """
    problem = f"at byte {end:,} it has neither a member nor a proper end"
    if blob.size < end + tarfile.BLOCKSIZE:
        raise not_valid(blob, "tar", problem)
    for offset in range(end, blob.size, _PIECE_BYTES):
        piece = blob.read(offset, _PIECE_BYTES)
        rest = piece.lstrip(b"\0")
        if not rest:
            continue
        start = offset + len(piece) - len(rest)
        if start > end and magics.format_by_content(Part(blob.label, blob, start, blob.size - start)) == "tar":
            raise LatentsError(
                f"{blob.label} is several archives that were joined, and all after the first would be lost. "
                "Give them as separate files, or join them with `tar --concatenate`."
            )
        raise not_valid(blob, "tar", problem)


def _tidy(name: str) -> str:
    return name.removeprefix("./").lstrip("/")
