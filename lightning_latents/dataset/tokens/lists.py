"""Cut columns of token lists, such as Hugging Face's `input_ids`, into blocks."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import BinaryIO

import numpy as np

from lightning_latents.arrays import Ints
from lightning_latents.config import Source
from lightning_latents.config.fields import declared_names
from lightning_latents.dataset.batch.tensors import shape_of
from lightning_latents.dataset.select.pieces import Pieces
from lightning_latents.dataset.views import identity
from lightning_latents.dtypes import ITEM_SIZES
from lightning_latents.errors import LatentsError, examples
from lightning_latents.formats.base import Cells, FileSeries, StoredField, Table
from lightning_latents.formats.tokens.borders import BORDER_BYTES, Segments, find_segments
from lightning_latents.formats.tokens.cut import Cut, warn_of_scan
from lightning_latents.order.selection import AllRows
from lightning_latents.storage.cache.cache import Cache
from lightning_latents.storage.files.base import File
from lightning_latents.storage.files.fileset import FileSet
from lightning_latents.storage.memory.spans import Spans

_USUAL_NAMES = ("input_ids", "tokens")


class ListBlocks(Table):
    """The lists of each shard of `inner` end to end, cut into blocks. Each stored row is a document.

    The first of `fields` holds the tokens. The others, such as labels, have a value for each token.
    """

    has_blocks = True

    def __init__(self, inner: Table, source: Source) -> None:
        self.format = inner.format
        self.label = inner.label
        self.layout = inner.layout
        self.provenance = inner.provenance
        self.files = inner.files
        self._inner = inner
        self._cut = Cut.of(source)
        names = _choose_columns(inner, source)
        self.fields = {name: StoredField("array", inner.fields[name].dtype, (self._cut.size,)) for name in names}

        write = partial(_write_borders, inner, names)
        self._borders = FileSet([Cache.of(source).entry("borders", f"{names!a} {identity(inner, names)}", write)])
        offsets = BORDER_BYTES * np.append(0, inner.shard_ends)
        self._first_tokens = self._borders.numbers(np.zeros_like(offsets), offsets, "<i8", 1)[:, 0]
        self.shard_rows = self._cut.shard_rows(np.diff(self._first_tokens).tolist(), self.label)

    def locate(self, rows: Ints, names: Sequence[str]) -> dict[str, Cells]:
        segments = self._segments(rows)
        # Each document once, since some formats copy it to locate it.
        documents, which = np.unique(segments.documents, return_inverse=True)
        located = {}
        for name, cells in self._inner.locate(documents, names).items():
            size = ITEM_SIZES[str(self.fields[name].dtype)]
            parts = cells.spans[which].narrow(segments.starts * size, segments.lengths * size)
            blocks = parts.concatenated().reshape(len(rows), -1)
            located[name] = Cells(Spans.of_rows(blocks))
        return located

    @property
    def locate_is_slow(self) -> bool:
        return True

    def segment_lengths(self, rows: Ints) -> Ints:
        return self._segments(rows).lengths

    def shard_files(self, shard: int) -> Sequence[int]:
        return self._inner.shard_files(shard)

    def file_of(self, row: int) -> str:
        return self._inner.file_of(int(self._segments(np.array([row])).documents[0]))

    def sample(self) -> Iterable[bytes]:
        return chain(self._cut.sample(self._cut.size), self._inner.sample())

    def file_series(self, names: Sequence[str]) -> Sequence[FileSeries]:
        cut = self._cut.sample(self._cut.size)
        return [replace(series, sample=chain(cut, series.sample)) for series in self._inner.file_series(names)]

    def user_files(self) -> Iterable[File] | None:
        return self._inner.user_files()

    def file_sets(self) -> Sequence[FileSet]:
        return [*self._inner.file_sets(), self._borders]

    def _segments(self, rows: Ints) -> Segments:
        shards, places = self.split(rows)
        starts = self._first_tokens[shards] + places * self._cut.stride
        return find_segments(self._borders, np.zeros_like(rows), starts, self._cut.size)


def _choose_columns(table: Table, source: Source) -> list[str]:
    """Those that `fields` names, or else all lists of whole numbers. A name of neither kind may be a join's."""
    lists = [name for name, field in table.fields.items() if _is_list(field)]
    tokens = [name for name in lists if "int" in str(table.fields[name].dtype)]
    named = [name for name in dict(declared_names(source.fields)) if name in table.fields]
    chosen = sorted(named or tokens, key=lambda name: (name not in _USUAL_NAMES, name not in tokens))
    if not chosen or not tokens:
        raise LatentsError(
            f"block_size={source.block_size} cuts a stream of tokens, or a column of their lists, but {table.label} "
            f"holds whole rows ({table.format}) with no list of whole numbers. Remove block_size."
        )
    others = [name for name in chosen if name not in lists]
    if others:
        raise LatentsError(
            f"block_size cuts the lists {examples(tokens)} of {table.label} into blocks, which have no single "
            f"{others[0]!r}. Leave it out of fields=, or remove block_size."
        )
    return chosen


def _is_list(field: StoredField) -> bool:
    return field.kind == "array" and (field.shape is None or len(field.shape) == 1)


def _write_borders(table: Table, names: Sequence[str], out: BinaryIO) -> None:
    if table.files.is_remote and len(table.shard_rows) > 1:
        warn_of_scan(table.label, "block_size needs the length of every list")
    out.write(bytes(BORDER_BYTES))
    end = 0
    pieces = Pieces(AllRows(table.rows), first_rows=1024)
    for rows in pieces:
        located = table.locate(rows, names)
        pieces.saw(sum(int(cells.spans.sizes.sum()) for cells in located.values()))
        ends = end + np.cumsum(_common_lengths(table, rows, located))
        out.write(ends.astype("<i8").tobytes())
        end = int(ends[-1])


def _common_lengths(table: Table, rows: Ints, located: dict[str, Cells]) -> Ints:
    first = next(iter(located))
    lengths = {name: cells.spans.sizes // ITEM_SIZES[str(table.fields[name].dtype)] for name, cells in located.items()}
    for name, cells in located.items():
        is_wrong = lengths[name] != lengths[first]
        if cells.shapes is not None:
            is_wrong |= (cells.shapes[:, 1:] >= 0).any(axis=1)
        if is_wrong.any():
            place = int(is_wrong.argmax())
            shape = (int(lengths[name][place]),) if cells.shapes is None else shape_of(cells.shapes[place])
            raise LatentsError(
                f"Column {name!r} of stored row {rows[place]} ({table.file_of(int(rows[place]))}) has shape {shape}, "
                f"but block_size needs a flat list, with a value for each of the {lengths[first][place]:,} in "
                f"{first!r}. Name the columns to cut in fields=."
            )
    return lengths[first]
