"""Open a LitData dataset, as its samples or as blocks of tokens."""

import reprlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np

from lightning_latents.arrays import Ints
from lightning_latents.config import Source
from lightning_latents.dtypes import ITEM_SIZES
from lightning_latents.errors import LatentsError, examples
from lightning_latents.formats.base import Cells, FileSeries, StoredField, Table, spread
from lightning_latents.formats.indexed.index import Index, refuse_other_format, refuse_repeats
from lightning_latents.formats.indexed.parts import dataset_label, read_indexes
from lightning_latents.formats.indexed.rows import RowTable
from lightning_latents.formats.indexed.shards import IndexedTable, header_size, order_of_names
from lightning_latents.formats.litdata.arrow import POINTER, can_point
from lightning_latents.formats.litdata.chunks import StoredChunk, open_chunks
from lightning_latents.formats.litdata.layouts import POINTERS_MARK, PackedChunk
from lightning_latents.formats.litdata.leaves import column_of, flat_dtype
from lightning_latents.formats.litdata.schema import Leaf, leaf_names, read_leaves
from lightning_latents.formats.tokens.cut import Cut
from lightning_latents.storage.files.fileset import FileSet
from lightning_latents.storage.files.location import Location

_SAMPLED_CHUNKS = 4


class _Chunks(IndexedTable):
    """What the two tables of LitData share: how their chunks are known again."""

    format = "litdata"
    _chunks: Sequence[StoredChunk]

    def sample(self) -> Iterator[bytes]:
        for number in spread(len(self._chunks), _SAMPLED_CHUNKS):
            yield from self._chunks[number].sample()

    def file_series(self, names: Sequence[str]) -> list[FileSeries]:
        files = [chunk.stored for chunk in self._chunks]
        sample = chain(self.sample(), [order_of_names(files)])
        marks = (f"{chunk.items} {chunk.sizes[0]}".encode() for chunk in self._chunks)
        return [FileSeries(names, files, sample, marks)]


class SampleTable(_Chunks, RowTable):
    """The samples of a LitData dataset, with a field for each leaf."""

    def __init__(self, label: str, chunks: Sequence[StoredChunk], leaves: list[Leaf]) -> None:
        self._chunks = chunks
        names = leaf_names(leaves, label.rstrip("/").rpartition("/")[2])
        columns = dict(zip(names, map(column_of, leaves), strict=True))
        in_place = any(chunk.in_place for chunk in chunks)
        self._originals = FileSet([chunk.stored for chunk in chunks] if in_place else [])
        self._pointed = {name for name, leaf in zip(names, leaves, strict=True) if in_place and can_point(leaf)}
        self._points = np.zeros(len(chunks), bool)  # known once the chunk is checked
        super().__init__(label, [chunk.file for chunk in chunks], [chunk.items for chunk in chunks], columns)

    def locate(self, rows: Ints, names: Sequence[str]) -> dict[str, Cells]:
        cells = super().locate(rows, names)
        pointed = self._pointed.intersection(names)
        if pointed:
            shards = self.split(rows)[0]
            cells.update({name: self._follow(cells[name], shards) for name in pointed})
        return cells

    def file_sets(self) -> Sequence[FileSet]:
        return [self.files, self._originals] if self._pointed else [self.files]

    def _follow(self, cells: Cells, shards: Ints) -> Cells:
        """Replace pointers into Arrow chunks with what they point to. The writer can mix in plain chunks."""
        points = self._points[shards]
        if not points.any():
            return cells
        places = slice(None) if points.all() else np.flatnonzero(points)
        offsets, sizes = cells.spans[places].gather(POINTER.size).view("<u4").T.astype(np.int64, order="C")
        shapes = None if cells.shapes is None else sizes[:, None] // POINTER.size
        found = Cells(self._originals.spans(shards[places], offsets, sizes), shapes)
        if points.all():
            return found
        others = np.flatnonzero(~points)
        return Cells.merge(len(shards), [(places, found), (others, cells[others])])

    def _check_layout(self, shards: Ints, header_ends: Ints, starts: Ints, ends: Ints) -> None:
        files = [self.files.files[shard] for shard in shards.tolist()]
        may_point = np.array([isinstance(file, PackedChunk) and file.may_point for file in files])
        points = may_point & (starts == header_ends + len(POINTERS_MARK))
        super()._check_layout(shards, np.where(points, starts, header_ends), starts, ends)
        self._points[shards] = points


class TokenChunks(_Chunks):
    """The tokens of a LitData dataset, cut into blocks.

    As with `TokensLoader`, blocks cross documents but not chunks, and each chunk's remainder is left out.
    """

    has_blocks = True

    def __init__(self, label: str, chunks: Sequence[StoredChunk], dtype: str, cut: Cut) -> None:
        self._chunks = chunks
        super().__init__(label, [chunk.file for chunk in chunks], [chunk.items for chunk in chunks])
        tokens = np.array([_token_count(chunk, dtype) for chunk in chunks], np.int64)
        most = int(tokens.max())
        if cut.size > most:
            raise LatentsError(
                f"block_size is {cut.size:,}, but the largest chunk of {label} has {most:,} tokens, and blocks do "
                "not cross chunks. Lower block_size, or write larger chunks."
            )
        self.shard_rows = cut.shard_rows(tokens.tolist(), label)
        self.fields = {"tokens": StoredField("array", dtype, (cut.size,))}
        self._cut = cut
        self._block_bytes = cut.size * ITEM_SIZES[dtype]
        self._stride_bytes = cut.stride * ITEM_SIZES[dtype]
        self._token_bytes = tokens * ITEM_SIZES[dtype]

    def locate(self, rows: Ints, names: Sequence[str]) -> dict[str, Cells]:
        shards, places = self.split(rows)
        offsets = self._first_offsets(shards) + places * self._stride_bytes
        return dict.fromkeys(names, Cells(self.files.spans(shards, offsets, self._block_bytes)))

    def sample(self) -> Iterator[bytes]:
        yield from self._cut.sample(self._block_bytes)
        yield from super().sample()

    def _check_layout(self, shards: Ints, header_ends: Ints, starts: Ints, ends: Ints) -> None:
        super()._check_layout(shards, header_ends, starts, ends)
        needed = self._token_bytes[shards]
        self._expect(shards, ends - starts, needed, "its tokens take {:,} bytes, but should take {:,}")


def _token_count(chunk: StoredChunk, dtype: str) -> int:
    """The index has no count for a chunk whose first document is empty."""
    if chunk.tokens is None:
        return (chunk.file.size - header_size(chunk.items)) // ITEM_SIZES[dtype]
    needed = header_size(chunk.items) + chunk.tokens * ITEM_SIZES[dtype]
    if needed not in chunk.sizes:
        raise LatentsError(
            f"The index gives {chunk.file.label} {chunk.sizes[0]:,} bytes, but its {chunk.tokens:,} tokens of {dtype} "
            f"need {needed:,}. Write the dataset again, with one dtype and one dimension for all documents."
        )
    return chunk.tokens


def open_litdata(location: Location, source: Source) -> Table:
    label = dataset_label(location)
    parts = []
    for index in read_indexes(location):
        refuse_other_format(index, "chunks")
        if index.get(index.content, "chunks", list):
            parts.append((index, _config(index)))
    if not parts:
        raise LatentsError(f"The index of {label} lists no chunks. Write the dataset again, or correct the path.")
    leaves = _common_leaves(parts)
    chunks = [chunk for index, config in parts for chunk in open_chunks(index, config, leaves, location.cache)]
    refuse_repeats(label, (chunk.file for chunk in chunks))

    # Releases up to 0.2.21 record no loader.
    if parts[0][1].get("item_loader") != "TokensLoader" and all(chunk.tokens is None for chunk in chunks):
        return SampleTable(label, chunks, leaves)
    dtype = flat_dtype(leaves[0].serializer)
    if dtype is None:
        raise parts[0][0].damaged(f"it describes tokens, but as {leaves[0]!r}, not as arrays of one dimension")
    if source.block_size is None:
        raise LatentsError(
            f"{label} holds a stream of tokens, and does not record the length of a row. "
            "Set block_size: for next-token training, the context length plus 1."
        )
    return TokenChunks(label, chunks, dtype, Cut.of(source))


def _config(index: Index) -> dict[str, Any]:
    config = index.get(index.content, "config", dict)
    if config.get("encryption"):
        raise LatentsError(f"{index.label} describes encrypted chunks. Write the dataset without encryption.")
    loader = config.get("item_loader")
    if loader not in (None, "PyTreeLoader", "TokensLoader"):
        way_out = (
            "Give its files with a glob, '*.parquet'" if loader == "ParquetLoader" else "Write it with one of them"
        )
        raise LatentsError(
            f"{index.label} is for LitData's {reprlib.repr(loader)}, but only chunks for 'PyTreeLoader' and "
            f"'TokensLoader' can be read. {way_out}."
        )
    return config


def _common_leaves(parts: Sequence[tuple[Index, dict[str, Any]]]) -> list[Leaf]:
    (first, first_config), *others = parts
    leaves = read_leaves(first, first_config)
    for index, config in others:
        own = read_leaves(index, config)
        loaders = [each.get("item_loader") for each in (config, first_config)]
        if _stored(own) != _stored(leaves) or loaders.count("TokensLoader") == 1:
            raise LatentsError(
                f"{index.label} has the fields {examples(own, 30)} for {loaders[0]}, but {first.label} has "
                f"{examples(leaves, 30)} for {loaders[1]}. Open them as separate sources."
            )
        # A list is an array only if it is one in every part.
        pairs = zip(leaves, own, strict=True)
        leaves = [leaf if leaf == other else replace(leaf, list_dtype=None) for leaf, other in pairs]
    return leaves


def _stored(leaves: Sequence[Leaf]) -> list[tuple[tuple[str, ...], str]]:
    return [(leaf.path, leaf.serializer) for leaf in leaves]
