"""Inflate with pyarrow's codecs, a piece at a time and never beyond a limit."""

from collections.abc import Iterator
from typing import BinaryIO

from lightning_latents.formats.indexed.index import refuse_lfs_pointer
from lightning_latents.formats.indexed.shards import damaged
from lightning_latents.storage.files.base import File

# The writers' name -> pyarrow's.
CODECS = {"zstd": "zstd", "gz": "gzip", "bz2": "bz2", "br": "brotli", "snappy": "snappy"}

_PIECE = 2**20
_ZSTD_BLOCK = 2**17
_SNAPPY_BEST_RATIO = 22  # its densest instruction makes 64 bytes of 3


def inflate(file: File, data: bytes | memoryview, codec: str, limit: int) -> Iterator[bytes]:
    """The inflated pieces of `data`, which comes from `file`."""
    import pyarrow as pa

    try:
        if codec == "snappy":
            size = _snappy_size(data)
            if size > min(limit, _SNAPPY_BEST_RATIO * len(data)):
                raise damaged(file, f"it claims to inflate to {size:,} bytes, where {limit:,} are expected")
            yield pa.decompress(data, size, "snappy", asbytes=True)
            return
        stream = pa.CompressedInputStream(pa.BufferReader(data), CODECS[codec])
        total = 0
        while piece := stream.read(_PIECE):
            total += len(piece)
            if total > limit:
                raise damaged(file, f"it inflates to more than {limit:,} bytes")
            yield piece
    except (OSError, pa.ArrowException) as error:
        refuse_lfs_pointer(file)
        raise damaged(file, f"it is not valid {codec} data ({error})") from error


def inflate_exactly(file: File, data: bytes | memoryview, codec: str, size: int, stream: BinaryIO) -> None:
    found = sum(stream.write(piece) for piece in inflate(file, data, codec, size))
    if found != size:
        raise damaged(file, f"it inflates to {found:,} bytes, where {size:,} are expected")


def inflate_file(file: File, stream: BinaryIO, *, codec: str, size: int) -> None:
    inflate_exactly(file, file.read(0, file.size), codec, size, stream)


def inflate_start(file: File, size: int) -> bytes:
    """Up to the first `size` bytes of a zstd file, in memory, from a read that is little longer."""
    import pyarrow as pa

    data = pa.BufferReader(file.read(0, size + size // 64 + 2 * _ZSTD_BLOCK))
    try:
        start: bytes = pa.CompressedInputStream(data, "zstd").read(size)
    except (OSError, pa.ArrowException) as error:
        raise damaged(file, f"it is not valid zstd data ({error})") from error
    return start


def _snappy_size(data: bytes | memoryview) -> int:
    """A raw snappy block starts with its inflated size, seven bits a byte."""
    size = 0
    for place, byte in enumerate(data[:5]):
        size |= (byte & 127) << 7 * place
        if byte < 128:
            break
    return size
