"""NumPy's `.npy` files."""

import io
import json
import math
import re
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

from lightning_latents.dtypes import ITEM_SIZES
from lightning_latents.errors import LatentsError
from lightning_latents.formats.arrays.blobs import (
    LFS_POINTER,
    Blob,
    Converted,
    check_end,
    check_fits_memory,
    is_shape,
    not_valid,
    outermost,
    pieces_of,
)
from lightning_latents.formats.arrays.parsers import magics
from lightning_latents.formats.arrays.stored import StoredArray
from lightning_latents.formats.tokens.raw import declaration, likely_dtype
from lightning_latents.lazy import cached_property
from lightning_latents.storage.files.base import HEAD_BYTES, File, LocalFile
from lightning_latents.storage.files.fileset import FileSet

MAGIC = magics.NPY
LARGEST_HEADER = 64 * 1024

_FIRST_READ = 512
_BLOCK_BYTES = 64 * 2**20
_MOST_STRINGS = 2**32
_LENGTH_START = 8  # after the magic and the version
_TEXT_STARTS = {b"\1\0": 10, b"\2\0": 12, b"\3\0": 12}  # by version; the text's length comes just before
_PYTHON_2_LONG = re.compile(r"(?<=[0-9])L(?=[,)])")


@dataclass(frozen=True)
class Header:
    """What a `.npy` file says about its array. `length` is the header's own, in bytes."""

    length: int
    stored: np.dtype[Any]
    shape: tuple[int, ...]
    is_fortran: bool

    @cached_property
    def dtype(self) -> str:
        """In the terms of `StoredArray`."""
        if self.stored.hasobject:
            return "pickle"
        if self.stored.kind in "US":
            return "json" if self.shape else "text"
        if self.stored.name in ITEM_SIZES:
            return str(self.stored.name)
        return f"void{self.stored.itemsize}"

    @cached_property
    def end(self) -> int:
        """Where the array ends. A pickle's end is not known, so that is where it starts."""
        if self.stored.hasobject:
            return self.length
        return self.length + math.prod(self.shape) * self.stored.itemsize

    @cached_property
    def is_plain(self) -> bool:
        """Whether the bytes can be used as they lie."""
        is_ordered = not self.is_fortran or sum(size > 1 for size in self.shape) < 2
        return self.stored.hasobject or (is_ordered and self.stored.isnative and self.stored.kind not in "US")


def read_arrays(blob: Blob, allow_pickle: bool) -> dict[str, StoredArray]:
    try:
        return {"": read_array(blob)}
    except LatentsError:
        if isinstance(blob, File):
            _refuse_raw_tokens(blob)
        raise


def read_array(blob: Blob) -> StoredArray:
    header = read_header(blob)
    if header.is_plain:
        return StoredArray(blob, header.length, header.dtype, header.shape)
    if header.stored.kind in "US":
        converted = Converted(blob.label, None, lambda: [_encode_strings(blob, header)])
    else:
        converted = Converted(blob.label, header.end - header.length, partial(_plain_pieces, blob, header))
    return StoredArray(converted, 0, header.dtype, header.shape)


def read_header(blob: Blob) -> Header:
    """The header, once it is sure that the file's size agrees with it."""
    # A file's whole head is read, since the saved state then gets its checksum without a second read.
    head = blob.read(0, HEAD_BYTES if isinstance(blob, File) else _FIRST_READ)
    text_start = _TEXT_STARTS.get(head[len(MAGIC) : _LENGTH_START])
    if not head.startswith(MAGIC) or text_start is None:
        magics.refuse_other_format(blob, "npy")
        raise not_valid(blob, ".npy", f"it starts with {head[:_LENGTH_START]!r}")
    length = text_start + int.from_bytes(head[_LENGTH_START:text_start], "little")
    if length > LARGEST_HEADER:
        raise not_valid(blob, ".npy", f"its header has {length:,} bytes, and the limit is {LARGEST_HEADER:,}")
    check_end(blob.label, blob.size, length)
    try:
        header = _parse_header(head[:length] if length <= len(head) else blob.read(0, length))
    except ValueError as error:
        raise not_valid(blob, ".npy", error) from error
    check_end(blob.label, blob.size, header.end)
    if blob.size > header.end and not header.stored.hasobject:
        raise _bytes_left_over(blob, header)
    return header


def load(blob: Blob, header: Header) -> npt.NDArray[Any]:
    """A whole array that is not pickled, little-endian and in C order."""
    check_fits_memory(blob.label, header.end)
    array = np.frombuffer(blob.read(header.length, header.end - header.length), header.stored)
    array = array.reshape(header.shape, order="F" if header.is_fortran else "C")
    return array.astype(header.stored.newbyteorder("<"), order="C")


@lru_cache(maxsize=4096)
def _parse_header(data: bytes) -> Header:
    """NumPy has no public reader for version 3, and warns of Python 2's `3L`. So it gets each header as version 2."""
    version = data[len(MAGIC) : _LENGTH_START]
    try:
        text = data[_TEXT_STARTS[version] :].decode("utf-8" if version == b"\3\0" else "latin1")
        plain = _PYTHON_2_LONG.sub("", text).encode("ascii", "backslashreplace")
        stream = io.BytesIO(len(plain).to_bytes(4, "little") + plain)
        shape, is_fortran, dtype = np.lib.format.read_array_header_2_0(stream, max_header_size=len(plain))
    except Exception as error:  # A damaged header can raise nearly anything.
        raise ValueError(f"its header cannot be parsed ({type(error).__name__})") from error
    if not is_shape(shape):
        raise ValueError(f"its header gives the shape {shape!r}")
    has_too_many_strings = dtype.kind in "US" and math.prod(max(size, 1) for size in shape) > _MOST_STRINGS
    if dtype.shape or not dtype.itemsize or has_too_many_strings:
        raise ValueError(f"its header gives the dtype {dtype}")
    return Header(len(data), dtype, shape, is_fortran)


def _bytes_left_over(blob: Blob, header: Header) -> LatentsError:
    problem = f"{blob.label} has {blob.size:,} bytes, but its header accounts for {header.end:,}"
    if blob.read(header.end, len(MAGIC)) == MAGIC:
        return LatentsError(
            f"{problem}: several arrays were appended to it, and all but the first would be lost. "
            "Save each in its own file."
        )
    return LatentsError(f"{problem}, and the rest would be lost. Restore it, or save it again with np.save.")


def has_no_header(file: File) -> bool:
    """Whether a file starts with bare values: not with NumPy's header, a damaged one, or that of another format."""
    head = file.read(0, HEAD_BYTES)
    has_header = MAGIC.startswith(head[: len(MAGIC)]) or b"'fortran_order'" in head
    return not (has_header or head.startswith(LFS_POINTER) or magics.format_by_content(file) or magics.is_pickle(file))


def _refuse_raw_tokens(file: File) -> None:
    """OLMo and Dolma give the extension .npy to tokens with no header."""
    if not has_no_header(file):
        return
    head = file.read(0, HEAD_BYTES)
    raise LatentsError(
        f"{file.label} starts with {head[:8]!r} and not with NumPy's header, so nothing records its dtype or shape. "
        'If it holds raw tokens, as the files of OLMo and Dolma do, give the file or a glob such as "*.npy" as the '
        'path, and set format="tokens", block_size, and the dtype that they were written in: they look like '
        f"{declaration(likely_dtype(head))}. If np.memmap or tofile wrote other values to it, set "
        'format="raw", and declare the dtype and shape of a row. Otherwise copy it again.'
    ) from None


def _encode_strings(blob: Blob, header: Header) -> bytes:
    """A lone string as UTF-8, and an array of them as JSON."""
    array = load(blob, header)
    try:
        if array.dtype.kind == "U":
            # NumPy would cut a larger number down to some other character.
            if np.frombuffer(array.tobytes(), "<u4").max(initial=0) > sys.maxunicode:
                raise ValueError("not a code point")
            array = np.char.encode(array, "utf-8")
        strings = np.char.decode(array, "utf-8").tolist()
    except (ValueError, SystemError) as error:
        raise LatentsError(f"{blob.label} holds strings that are not valid text. Save such values as uint8.") from error
    text = json.dumps(strings) if header.shape else str(strings)
    return text.encode()


def _plain_pieces(blob: Blob, header: Header) -> Iterator[bytes]:
    """The array, little-endian and in C order. It need not fit in memory."""
    if header.end - header.length <= _BLOCK_BYTES or not header.shape:
        yield load(blob, header).tobytes()
        return
    file, start = outermost(blob)
    if isinstance(file, File):
        yield from _plain_blocks(file, start + header.length, header)
        return
    # A compressed member can only be read from start to end, and a row in Fortran order lies all over it.
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "inflated.npy")
        with path.open("wb") as stream:
            stream.writelines(pieces_of(blob))
        yield from _plain_blocks(LocalFile(str(path), path.stat()), header.length, header)


def _plain_blocks(file: File, start: int, header: Header) -> Iterator[bytes]:
    """A block of rows at a time. `start` is where the array's bytes lie in the file."""
    count, *row_shape = header.shape
    row_elements = math.prod(row_shape)
    item_size = header.stored.itemsize
    row_size = row_elements * item_size
    files = FileSet([file])
    step = max(_BLOCK_BYTES // row_size, 1)
    for first in range(0, count, step):
        rows = min(step, count - first)
        if header.is_fortran:
            offsets = start + (np.arange(row_elements) * count + first) * item_size
            columns = files.spans(np.zeros_like(offsets), offsets, rows * item_size).gather(rows * item_size)
            block = columns.view(header.stored).reshape(*row_shape[::-1], rows).T
        else:
            block = np.frombuffer(file.read(start + first * row_size, rows * row_size), header.stored)
        yield block.astype(header.stored.newbyteorder("<"), order="C").tobytes()
