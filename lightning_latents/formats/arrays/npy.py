"""NumPy's `.npy` files."""

import ast
import io
import json
import math
import pickle
import re
import warnings
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from typing import Any, BinaryIO

import numpy as np

from lightning_latents.dtypes import ITEM_SIZES
from lightning_latents.errors import LatentsError
from lightning_latents.formats.arrays.blobs import (
    LARGEST_NPY_HEADER,
    LFS_POINTER,
    Blob,
    Part,
    Stream,
    Value,
    check_end,
    check_fits_memory,
    is_shape,
    not_valid,
)
from lightning_latents.formats.arrays.magics import format_by_content
from lightning_latents.formats.arrays.stacked import StoredArray, write_values
from lightning_latents.formats.tokens.raw import declaration, likely_dtype
from lightning_latents.storage.cache.cache import Cache, DerivedFile
from lightning_latents.storage.files.base import HEAD_BYTES, File
from lightning_latents.storage.files.fileset import FileSet

MAGIC = b"\x93NUMPY"
_FIRST_READ = 512
_BLOCK_BYTES = 64 * 2**20
_PYTHON_2_LONG = re.compile(r"(?<=[0-9])L(?=[,)])")


@dataclass(frozen=True)
class Header:
    length: int
    stored: np.dtype[Any]
    shape: tuple[int, ...]
    is_fortran: bool

    @cached_property
    def dtype(self) -> str:
        """In the terms of `StoredArray`. Strings are "text" even where a row holds several."""
        if self.stored.hasobject:
            return "pickle"
        if self.stored.kind in "US":
            return "text"
        return self.stored.name if self.stored.name in ITEM_SIZES else f"void{self.stored.itemsize}"

    @cached_property
    def end(self) -> int:
        return self.length + (0 if self.stored.hasobject else math.prod(self.shape) * self.stored.itemsize)

    @cached_property
    def is_plain(self) -> bool:
        """Whether the bytes can be used as they lie."""
        is_ordered = not self.is_fortran or sum(size > 1 for size in self.shape) < 2
        return is_ordered and self.stored.isnative and self.dtype not in ("pickle", "text")


def _header_length(head: bytes) -> int:
    """From a file's first 12 bytes."""
    return (
        10 + int.from_bytes(head[8:10], "little") if head[6:7] == b"\1" else 12 + int.from_bytes(head[8:12], "little")
    )


def read_header(blob: Blob) -> Header:
    head = blob.read(0, _FIRST_READ)
    try:
        if not head.startswith(MAGIC) or head[6:8] not in (b"\1\0", b"\2\0", b"\3\0"):
            raise ValueError(f"it starts with {head[:8]!r}")
        length = _header_length(head)
        if length > LARGEST_NPY_HEADER:
            raise ValueError(f"its header has {length:,} bytes, and the limit is {LARGEST_NPY_HEADER:,}")
        check_end(blob.label, blob.size, length)
        header = _parse(head[:length] if length <= len(head) else blob.read(0, length))
    except ValueError as error:
        raise not_valid(blob, ".npy", error) from error
    check_end(blob.label, blob.size, header.end)
    if blob.size > header.end and not header.stored.hasobject:
        raise LatentsError(
            f"{blob.label} has {blob.size:,} bytes, but its header accounts for {header.end:,}. Either it is damaged, "
            "or several arrays were appended to it, and all but the first would be lost. Save each in its own file."
        )
    return header


@lru_cache(maxsize=4096)
def _parse(data: bytes) -> Header:
    """NumPy's own header readers do not cover version 3, and let a damaged header raise nearly anything."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            text = data[10:].decode("latin1") if data[6] == 1 else data[12:].decode()
            values = ast.literal_eval(_PYTHON_2_LONG.sub("", text))
            dtype = np.lib.format.descr_to_dtype(values["descr"])
        shape, is_fortran = values["shape"], values["fortran_order"]
    except Exception as error:
        raise ValueError(f"its header cannot be parsed ({type(error).__name__})") from error
    if not isinstance(shape, tuple) or not is_shape(shape) or not isinstance(is_fortran, bool):
        raise ValueError(f"its header gives the shape {shape!r} and the order {is_fortran!r}")
    if dtype.shape or not dtype.itemsize or (dtype.kind in "US" and math.prod(max(n, 1) for n in shape) > 2**32):
        raise ValueError(f"its header gives the dtype {dtype}")
    return Header(len(data), dtype, shape, is_fortran)


def read_value(blob: Blob) -> Value:
    """A whole file as one value."""
    header = read_header(blob)
    if header.dtype == "pickle":
        return Value("pickle", None, header.length, blob.size - header.length)
    if header.dtype == "text":
        text = strings(load(blob, header), blob.label)
        return (
            Value.of("json", None, json.dumps(text).encode()) if header.shape else Value.of("text", None, text.encode())
        )
    convert = None if header.is_plain else lambda: load(blob, header).tobytes()
    return Value(header.dtype, header.shape, header.length, header.end - header.length, convert)


def load(blob: Blob, header: Header) -> np.ndarray[Any, Any]:
    """A whole array that is not pickled, little-endian and in C order."""
    check_fits_memory(blob.label, header.end)
    array = np.frombuffer(blob.read(header.length, header.end - header.length), header.stored)
    array = array.reshape(header.shape, order="F" if header.is_fortran else "C")
    return array.astype(header.stored.newbyteorder("<"), order="C")


def strings(array: np.ndarray[Any, Any], label: str) -> Any:
    """A string, or nested lists of them."""
    try:
        if array.dtype.kind == "S":
            return np.char.decode(array, "utf-8").tolist()
        return np.char.decode(np.char.encode(array, "utf-8"), "utf-8").tolist()
    except (ValueError, SystemError) as error:
        raise LatentsError(f"{label} holds strings that are not valid text. Save such values as uint8.") from error


def unpickle(blob: Blob, header: Header, allow_pickle: bool) -> np.ndarray[Any, Any]:
    if not allow_pickle:
        raise LatentsError(
            f"{blob.label} holds pickled objects, and unpickling can run any code. "
            "Set allow_pickle=True if you trust this file."
        )
    try:
        array = pickle.load(io.BufferedReader(Stream(Part(blob.label, blob, header.length, blob.size - header.length))))
    except Exception as error:
        raise not_valid(blob, ".npy", f"its objects cannot be unpickled ({error})") from error
    if not isinstance(array, np.ndarray) or array.shape != header.shape:
        raise not_valid(blob, ".npy", f"its objects do not have the shape {header.shape}")
    return array


def read_array(file: File, cache: Cache, allow_pickle: bool) -> StoredArray:
    _refuse_raw_tokens(file)
    return stored_array(file, 0, file.size, read_header(file), cache, allow_pickle)


def _refuse_raw_tokens(file: File) -> None:
    """OLMo and Dolma give the extension .npy to tokens with no header."""
    head = file.read(0, HEAD_BYTES)
    has_header = MAGIC.startswith(head[: len(MAGIC)]) or b"'fortran_order'" in head
    if has_header or head.startswith(LFS_POINTER) or format_by_content(file):
        return
    raise LatentsError(
        f"{file.label} starts with {head[:8]!r} and not with NumPy's header, so nothing records its dtype or shape. "
        'If it holds raw tokens, as the files of OLMo and Dolma do, give the file or a glob such as "*.npy" as the '
        'path, and set format="tokens", block_size, and the dtype that they were written in: they look like '
        f"{declaration(likely_dtype(head))}. Otherwise copy it again, or save it with np.save."
    )


def stored_array(file: File, start: int, size: int, header: Header, cache: Cache, allow_pickle: bool) -> StoredArray:
    """The `.npy` that lies in a part of a file. What cannot be mapped is converted when it is first read."""
    if header.is_plain or not header.shape:
        return StoredArray(file, start + header.length, header.dtype, header.shape)
    if header.dtype in ("pickle", "text"):
        dtype = "json" if header.dtype == "text" and len(header.shape) > 1 else header.dtype
        convert = partial(_write_rows, start, size, header, allow_pickle)
        return StoredArray(DerivedFile(file, cache, f"npy-rows-{start}", convert), 0, dtype, header.shape)
    convert = partial(_write_plain, start + header.length, header)
    plain = DerivedFile(file, cache, f"npy-plain-{start}", convert, header.end - header.length)
    return StoredArray(plain, 0, header.dtype, header.shape)


def _write_rows(start: int, size: int, header: Header, allow_pickle: bool, file: File, stream: BinaryIO) -> None:
    blob = Part(file.label, file, start, size)
    if header.dtype == "pickle":
        rows = unpickle(blob, header, allow_pickle).tolist()
        write_values([pickle.dumps(row) for row in rows], stream)
    else:
        rows = strings(load(blob, header), file.label)
        write_values([(row if isinstance(row, str) else json.dumps(row)).encode() for row in rows], stream)


def _write_plain(start: int, header: Header, file: File, stream: BinaryIO) -> None:
    """A block of rows at a time, so that the array need not fit in memory."""
    count, *shape = header.shape
    elements, size = math.prod(shape), header.stored.itemsize
    if not elements:
        return
    files, step = FileSet([file]), max(_BLOCK_BYTES // (elements * size), 1)
    for first in range(0, count, step):
        rows = min(step, count - first)
        if header.is_fortran:
            offsets = start + (np.arange(elements) * count + first) * size
            columns = files.spans(np.zeros_like(offsets), offsets, rows * size).gather(rows * size)
            block = columns.view(header.stored).reshape(*shape[::-1], rows).T
        else:
            block = np.frombuffer(file.read(start + first * elements * size, rows * elements * size), header.stored)
        stream.write(block.astype(header.stored.newbyteorder("<"), order="C").tobytes())
