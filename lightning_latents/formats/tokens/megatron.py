"""The `.idx` that Megatron and fairseq write beside a `.bin` of bare tokens.

After a header, it has each sequence's length (int32) and offset in bytes (int64). Megatron's then has the first
sequence of each document, and the count of sequences (int64). In fairseq's, each sequence is a document.
"""

import struct
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from lightning_latents.arrays import Ints
from lightning_latents.dtypes import ITEM_SIZES
from lightning_latents.errors import LatentsError
from lightning_latents.formats.arrays.blobs import LFS_POINTER
from lightning_latents.formats.tokens.borders import read_in_pieces, read_numbers
from lightning_latents.formats.tokens.headers import TokenHeader, UnreadableIndex, dtype_of_code
from lightning_latents.storage.files.base import HEAD_BYTES, File

MAGIC = b"MMIDIDX\0\0"
_HEADER = struct.Struct("<9xQBQQ")  # version, dtype code, sequences, length of the table of documents
_FAIRSEQ_HEADER_SIZE = _HEADER.size - 8
_BYTES_PER_SEQUENCE = 12

OLD_MAGIC = b"TNTIDX\0\0"  # of the "lazy" and "cached" datasets
_OLD_HEADER = struct.Struct("<8xQQ")  # version, dtype code

_WAY_OUT = 'Restore it, or do without it: set format="tokens", and documents to the id that ends a document.'


@dataclass(frozen=True)
class Tables:
    """Where the tables of an index lie."""

    start: int
    item_size: int
    sequences: int
    documents: int

    def count_tokens(self, index: File) -> int:
        return int(self._sequence_ends(index, self.sequences - 1, self.sequences)[0]) if self.sequences else 0

    def document_ends(self, index: File) -> Iterator[Ints]:
        self._check_sequences(index)
        if self.start == _FAIRSEQ_HEADER_SIZE:
            yield self._sequence_ends(index, 0, self.sequences)
            return
        table = self.start + _BYTES_PER_SEQUENCE * self.sequences
        seen = 0
        first = 0
        # With the table's leading zero left out, each entry is the sequence after a document's last.
        for stops in read_in_pieces(index, table + 8, "int64", self.documents):
            firsts = np.append(first, stops[:-1])
            is_wrong = (stops < firsts) | (stops > self.sequences)
            if is_wrong.any():
                place = int(is_wrong.argmax())
                raise LatentsError(
                    f"{index.label} is damaged: document {seen + place:,} runs from sequence {firsts[place]:,} to "
                    f"{stops[place]:,}, of {self.sequences:,}. {_WAY_OUT}"
                )
            before = max(first - 1, 0)
            ends = np.append(0, self._sequence_ends(index, before, int(stops[-1])))
            yield ends[stops - before]
            seen += len(stops)
            first = int(stops[-1])

    def _sequence_ends(self, index: File, start: int, stop: int) -> Ints:
        lengths = read_numbers(index, self.start, "int32", start, stop)
        offsets = read_numbers(index, self.start + 4 * self.sequences, "int64", start, stop)
        return offsets // self.item_size + lengths

    def _check_sequences(self, index: File) -> None:
        """Each must begin where the one before it ends."""
        all_lengths = read_in_pieces(index, self.start, "int32", self.sequences)
        all_offsets = read_in_pieces(index, self.start + 4 * self.sequences, "int64", self.sequences)
        seen = 0
        end = 0
        for lengths, offsets in zip(all_lengths, all_offsets, strict=True):
            bounds = end + self.item_size * np.append(0, np.cumsum(lengths))
            is_wrong = (offsets != bounds[:-1]) | (lengths < 0)
            if is_wrong.any():
                place = int(is_wrong.argmax())
                raise LatentsError(
                    f"{index.label} is damaged: sequence {seen + place:,} has {lengths[place]:,} tokens from byte "
                    f"{offsets[place]:,} on, and those before it end at byte {bounds[place]:,}. {_WAY_OUT}"
                )
            seen += len(lengths)
            end = int(bounds[-1])


def read_index(index: File) -> TokenHeader | None:
    """None for another program's `.idx`."""
    head = index.read(0, HEAD_BYTES)
    dtype = _read_dtype(index, head)
    if dtype is None:
        return None
    tables = _find_tables(index, head, dtype)
    return TokenHeader(index.label, dtype, 0, tables.count_tokens(index) if tables else None)


def read_tables(index: File) -> Tables:
    """For those who need the documents, and not only the dtype."""
    head = index.read(0, HEAD_BYTES)
    try:
        dtype = _read_dtype(index, head)
    except UnreadableIndex as error:
        raise LatentsError(f"{index.label} {error}. {_WAY_OUT}") from None
    tables = _find_tables(index, head, dtype) if dtype else None
    if tables is None:
        raise LatentsError(
            f"{index.label} starts with {head[: len(MAGIC)]!r} and has {index.size:,} bytes, but Megatron's index "
            f"starts with {MAGIC!r} and has the size that its header gives. {_WAY_OUT}"
        )
    return tables


def _read_dtype(index: File, head: bytes) -> str | None:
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
    return dtype_of_code(code, index.label)


def _find_tables(index: File, head: bytes, dtype: str) -> Tables | None:
    """None if the tables do not fit the size of the index, as in a fork that has added to them."""
    if head.startswith(OLD_MAGIC):
        return None
    _, _, sequences, entries = _HEADER.unpack_from(head.ljust(_HEADER.size, b"\0"))
    sequence_bytes = _BYTES_PER_SEQUENCE * sequences
    megatron_size = _HEADER.size + sequence_bytes + 8 * entries
    if index.size in (megatron_size, megatron_size + sequences):  # A multimodal one ends in a byte for each sequence.
        return Tables(_HEADER.size, ITEM_SIZES[dtype], sequences, max(entries - 1, 0))
    if index.size == _FAIRSEQ_HEADER_SIZE + sequence_bytes:
        return Tables(_FAIRSEQ_HEADER_SIZE, ITEM_SIZES[dtype], sequences, sequences)
    return None
