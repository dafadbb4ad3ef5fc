"""The files that lie beside a stream of tokens and say where its documents end.

| Tokens | Index | Written by |
| --- | --- | --- |
| `a.bin` | `a.idx` | Megatron and fairseq: see `megatron.py` |
| `a.ds` | `a.ds.index` | datatrove: the end of each document, as uint64 |
| `a.npy` | `a.csv.gz` | Dolma, for OLMo: a line for each document, which begins with its start and its end |
"""

import gzip
import io
import os
import zlib
from collections.abc import Iterator, Sequence

import numpy as np

from lightning_latents.arrays import Ints
from lightning_latents.errors import LatentsError
from lightning_latents.formats.arrays.blobs import BlobStream, refuse_lfs_pointer
from lightning_latents.formats.arrays.stored import StoredArray
from lightning_latents.formats.names import split_name
from lightning_latents.formats.tokens import megatron
from lightning_latents.formats.tokens.borders import border_file, read_in_pieces
from lightning_latents.formats.tokens.headers import TokenHeader, UnreadableIndex
from lightning_latents.storage.cache.cache import Cache
from lightning_latents.storage.files.base import File, Folder, LocalFolder

_INDEX_EXTENSIONS = {"bin": "idx", "ds": "ds.index", "npy": "csv.gz"}
_DATATROVE_DTYPES = {2: "uint16", 4: "uint32"}
_DATATROVE_END_BYTES = 8
_READ_BYTES = 2**22


def index_name(name: str) -> str | None:
    """The name that the index of this file of tokens would have."""
    stem, extension = split_name(name)
    if extension not in _INDEX_EXTENSIONS:
        return None
    index_extension = _INDEX_EXTENSIONS[extension]
    return f"{stem}.{index_extension.upper() if name[len(stem) :].isupper() else index_extension}"


def find_indexes(folder: Folder, names: Sequence[str]) -> list[File | None]:
    """The index beside each file, or else beside what it links to."""
    index_names = list(map(index_name, names))
    folder.look_up(list(filter(None, index_names)))
    beside = [folder.find(name) if name else None for name in index_names]
    paths = (os.path.join(folder.label, name) for name in names)
    return [index or _index_behind_link(path) for index, path in zip(beside, paths, strict=True)]


def read_index(index: File, tokens: File) -> TokenHeader | None:
    """What the index tells of the dtype and the count. Dolma's would have to be read to its end, and tells nothing."""
    extension = split_name(index.label)[1]
    if extension == "idx":
        return megatron.read_index(index)
    return _read_datatrove_index(index, tokens) if extension == "index" else None


def recorded_borders(index: File, stream: StoredArray, cache: Cache) -> File:
    refuse_lfs_pointer(index)
    extension = split_name(index.label)[1]
    if extension == "idx":
        tables = megatron.read_tables(index)
        return border_file(index, tables.document_ends, tables.documents, stream, cache)
    if extension == "index":
        return border_file(index, _datatrove_ends, index.size // _DATATROVE_END_BYTES, stream, cache)
    return border_file(index, _dolma_ends, None, stream, cache)


def _index_behind_link(path: str) -> File | None:
    """The index beside what a symbolic link leads to, or beside a further link on the way. A URL is no link."""
    while os.path.islink(path):
        path = os.path.join(os.path.dirname(path), os.readlink(path))
        folder, name = os.path.split(path)
        own_name = index_name(name)
        index = LocalFolder(folder).find(own_name) if own_name else None
        if index:
            return index
    return None


def _read_datatrove_index(index: File, tokens: File) -> TokenHeader | None:
    """The last document ends with the last token, so that tells a token's size."""
    if not tokens.size:
        return None
    last_end = index.read(max(index.size - _DATATROVE_END_BYTES, 0), _DATATROVE_END_BYTES)
    count = int.from_bytes(last_end, "little")
    for size, dtype in _DATATROVE_DTYPES.items():
        if count * size == tokens.size:
            return TokenHeader(index.label, dtype, 0, count)
    raise UnreadableIndex(f"counts {count:,} tokens, which do not fill {tokens.size:,} bytes")


def _datatrove_ends(index: File) -> Iterator[Ints]:
    return read_in_pieces(index, 0, "int64", index.size // _DATATROVE_END_BYTES)


def _dolma_ends(index: File) -> Iterator[Ints]:
    way_out = "Restore it, or set documents to the id that ends a document."
    try:
        packed = io.BufferedReader(BlobStream(index), _READ_BYTES)
        with gzip.open(packed, "rt", encoding="latin-1", newline="\n") as text:
            bounds = np.loadtxt(text, np.int64, comments=None, delimiter=",", usecols=(0, 1), ndmin=2, quotechar='"')
    except LatentsError:
        raise
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise LatentsError(f"{index.label} is no list of documents' starts and ends ({error}). {way_out}") from None
    starts, ends = bounds.T
    expected = np.append(0, ends)[:-1]
    if (starts != expected).any():
        row = int((starts != expected).argmax())
        raise LatentsError(
            f"Document {row:,} of {index.label} starts at token {starts[row]:,}, but those before it end at "
            f"{expected[row]:,}. {way_out}"
        )
    yield ends
