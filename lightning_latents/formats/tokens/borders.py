"""Where the documents of a stream of tokens begin and end.

Whatever recorded them, they are checked once and written to a file of borders in the cache. That holds a zero, and then
the end of each document, as int64 counts of tokens.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import BinaryIO

import numpy as np

from lightning_latents.arrays import Ints
from lightning_latents.dtypes import ITEM_SIZES
from lightning_latents.errors import LatentsError
from lightning_latents.formats.arrays.blobs import Blob
from lightning_latents.formats.arrays.stored import StoredArray
from lightning_latents.storage.cache.cache import Cache, DerivedFile
from lightning_latents.storage.files.base import File
from lightning_latents.storage.files.fileset import FileSet

ReadEnds = Callable[[File], Iterable[Ints]]  # gives the end of each document, in pieces

BORDER_BYTES = 8
PIECE_NUMBERS = 2**20


@dataclass(frozen=True)
class Segments:
    """The parts of documents that some blocks are made of, in order. None is empty."""

    documents: Ints
    starts: Ints  # within the document
    lengths: Ints


def border_file(
    index: File, read_ends: ReadEnds, documents: int | None, stream: StoredArray, cache: Cache, recipe: str = ""
) -> File:
    """The borders that `index` gives to `stream`. They are made when they are first read, or counted."""
    size = None if documents is None else BORDER_BYTES * (documents + 1)
    write = partial(_write_checked, read_ends, stream)
    return DerivedFile(index, cache, f"borders {stream.dtype} {stream.shape} {recipe}", write, size)


def count_documents(borders: File) -> int:
    return borders.size // BORDER_BYTES - 1


def read_numbers(file: Blob, offset: int, dtype: str, start: int, stop: int) -> Ints:
    """A part of the table that lies at `offset`."""
    size = ITEM_SIZES[dtype]
    return np.frombuffer(file.read(offset + start * size, (stop - start) * size), dtype).astype(np.int64)


def read_in_pieces(file: Blob, offset: int, dtype: str, count: int) -> Iterator[Ints]:
    for start in range(0, count, PIECE_NUMBERS):
        yield read_numbers(file, offset, dtype, start, min(start + PIECE_NUMBERS, count))


def ends_after(token: int, stream: StoredArray, file: File) -> Iterator[Ints]:
    """Each document ends with `token`, but for a last one that is unfinished."""
    seen = 0
    for tokens in read_in_pieces(file, stream.offset, stream.dtype, stream.shape[0]):
        is_last = tokens == token
        is_last[-1] |= seen + len(tokens) == stream.shape[0]
        yield seen + np.flatnonzero(is_last) + 1
        seen += len(tokens)


def document_bounds(files: FileSet, numbers: Ints, documents: Ints) -> tuple[Ints, Ints]:
    """The start and the end of each document. `numbers` gives its file of borders among `files`."""
    bounds = files.numbers(numbers, BORDER_BYTES * documents, "<i8", 2)
    return bounds[:, 0], bounds[:, 1]


def find_segments(files: FileSet, numbers: Ints, starts: Ints, block_size: int) -> Segments:
    """Cut blocks at the borders. `numbers` gives each block's file of borders among `files`."""
    first_and_last = np.concatenate([starts, starts + block_size - 1])
    firsts, lasts = _documents_at(files, np.tile(numbers, 2), first_and_last).reshape(2, -1)
    counts = lasts - firsts + 1
    blocks = np.repeat(np.arange(len(starts)), counts)
    documents = firsts[blocks] + positions_within(counts)
    begins, ends = document_bounds(files, numbers[blocks], documents)
    cut_begins = np.maximum(begins, starts[blocks])
    lengths = np.minimum(ends, starts[blocks] + block_size) - cut_begins
    is_filled = lengths > 0
    return Segments(documents[is_filled], (cut_begins - begins)[is_filled], lengths[is_filled])


def positions_within(lengths: Ints) -> Ints:
    """The lengths 2 and 3 give [0, 1, 0, 1, 2]."""
    return np.arange(lengths.sum()) - np.repeat(np.cumsum(lengths) - lengths, lengths)


def _documents_at(files: FileSet, numbers: Ints, tokens: Ints) -> Ints:
    """The document that holds each token, by one binary search through all of the files at once."""
    distinct, which = np.unique(numbers, return_inverse=True)
    high = np.array([count_documents(files.files[number]) for number in distinct.tolist()])[which]
    low = np.zeros_like(high)
    for _ in range(int(high.max()).bit_length()):
        middle = (low + high) // 2
        has_begun = files.numbers(numbers, BORDER_BYTES * middle, "<i8", 1)[:, 0] <= tokens
        low = np.where(has_begun, middle, low)
        high = np.where(has_begun, high, middle)
    return low


def _write_checked(read_ends: ReadEnds, stream: StoredArray, index: File, out: BinaryIO) -> None:
    count = stream.shape[0]
    out.write(bytes(BORDER_BYTES))
    documents = 0
    last_end = 0
    for ends in read_ends(index):
        starts = np.append(last_end, ends)[:-1]
        is_wrong = (ends < starts) | (ends > count)
        if is_wrong.any():
            place = int(is_wrong.argmax())
            problem = f"document {documents + place:,} runs from token {starts[place]:,} to {ends[place]:,}"
            raise _disagreement(index, stream, problem)
        out.write(ends.astype("<i8").tobytes())
        documents += len(ends)
        last_end = int(ends.max(initial=last_end))
    if last_end != count:
        raise _disagreement(index, stream, f"its {documents:,} documents end at token {last_end:,}")


def _disagreement(index: File, stream: StoredArray, problem: str) -> LatentsError:
    return LatentsError(
        f"{index.label} does not fit {stream.file.label}, which has {stream.shape[0]:,} {stream.dtype} tokens: "
        f"{problem}. Restore both files, or declare the dtype that the tokens were written in. To do without the "
        "index, set documents to the id that ends a document."
    )
