"""The `.idx` that Megatron and fairseq write beside a `.bin` of bare tokens.

After a header, it has each sequence's length (int32) and offset in bytes (int64). Megatron's also has a table of
documents, whose length is in its header. Only the dtype and the end of the last sequence are read here.
"""

import struct

from lightning_latents.dtypes import ITEM_SIZES
from lightning_latents.formats.arrays.blobs import LFS_POINTER
from lightning_latents.formats.tokens.headers import TokenHeader, dtype_of_code
from lightning_latents.storage.files.base import HEAD_BYTES, File

MAGIC = b"MMIDIDX\0\0"
_HEADER = struct.Struct("<9xQBQQ")  # version, dtype code, sequences, length of the table of documents
_FAIRSEQ_HEADER_SIZE = _HEADER.size - 8
_BYTES_PER_SEQUENCE = 12

OLD_MAGIC = b"TNTIDX\0\0"  # of the "lazy" and "cached" datasets
_OLD_HEADER = struct.Struct("<8xQQ")  # version, dtype code


class UnreadableIndex(Exception):
    """An `.idx` may be Megatron's, but does not give the dtype. The argument continues a sentence about it."""


def index_name(name: str) -> str | None:
    """The name that the index of this file of tokens would have."""
    stem, _, extension = name.rpartition(".")
    if extension.lower() != "bin":
        return None
    return f"{stem}.IDX" if extension.isupper() else f"{stem}.idx"


def read_index(index: File) -> TokenHeader | None:
    """None for another program's `.idx`."""
    head = index.read(0, HEAD_BYTES)
    if head.startswith(LFS_POINTER):
        raise UnreadableIndex("is a Git LFS pointer, which `git lfs pull` replaces with the index")
    is_old = head.startswith(OLD_MAGIC)
    if not is_old and not MAGIC.startswith(head[: len(MAGIC)]):
        return None
    if len(head) < _FAIRSEQ_HEADER_SIZE:
        raise UnreadableIndex("ends within its header")
    version, code = (_OLD_HEADER if is_old else _HEADER).unpack_from(head.ljust(_HEADER.size, b"\0"))[:2]
    if version != 1:
        raise UnreadableIndex(f"has the version {version}, and only version 1 is read")
    dtype = dtype_of_code(code, index.label)
    count = None if is_old else _count_tokens(index, head, ITEM_SIZES[dtype])
    return TokenHeader(index.label, dtype, 0, count)


def _count_tokens(index: File, head: bytes, item_size: int) -> int | None:
    """None if the tables do not fit the size of the index, as in a fork that has added to them."""
    _, _, sequences, documents = _HEADER.unpack_from(head.ljust(_HEADER.size, b"\0"))
    tables = _BYTES_PER_SEQUENCE * sequences
    megatron_size = _HEADER.size + tables + 8 * documents
    if index.size in (megatron_size, megatron_size + sequences):  # A multimodal one ends in a byte for each sequence.
        start = _HEADER.size
    elif index.size == _FAIRSEQ_HEADER_SIZE + tables:
        start = _FAIRSEQ_HEADER_SIZE
    else:
        return None
    if not sequences:
        return 0
    last_length = int.from_bytes(index.read(start + 4 * (sequences - 1), 4), "little", signed=True)
    last_offset = int.from_bytes(index.read(start + tables - 8, 8), "little", signed=True)
    return last_offset // item_size + last_length
