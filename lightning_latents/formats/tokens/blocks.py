"""The tables of streams of tokens. A row is a block or a document, and neither crosses files."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from lightning_latents.arrays import Ints
from lightning_latents.dtypes import ITEM_SIZES
from lightning_latents.formats.arrays.stacking.stacked import StackedTable
from lightning_latents.formats.arrays.stored import StoredArray
from lightning_latents.formats.base import Cells, FileSeries, StoredField
from lightning_latents.formats.tokens.borders import count_documents, document_bounds, find_segments
from lightning_latents.formats.tokens.cut import Cut
from lightning_latents.storage.files.base import File
from lightning_latents.storage.files.fileset import FileSet

FIELD = "tokens"


class _Streams(StackedTable):
    """Flat arrays with `counts` rows each. `borders` has a file for each of them, or is empty.

    The base class knows the shards, and their fingerprints. Where a row lies in its shard is left to the subclasses.
    """

    is_token_stream = True

    def __init__(
        self, format: str, label: str, streams: Sequence[StoredArray], counts: Sequence[int], borders: Sequence[File]
    ) -> None:
        shards = [{FIELD: replace(stream, shape=(count, 0))} for stream, count in zip(streams, counts, strict=True)]
        super().__init__(format, label, shards)
        self.format = "megatron" if format == "megatron" else "tokens"
        kept = np.flatnonzero(counts).tolist()
        self._dtype = streams[kept[0]].dtype
        self._token_bytes = ITEM_SIZES[self._dtype]
        self._offsets = np.array([streams[number].offset for number in kept])
        self._first_rows = self.shard_ends - self.shard_rows
        self._has_borders = bool(borders)
        if borders:
            self.files = FileSet([*self.files.files, *(borders[number] for number in kept)])

    def shard_files(self, shard: int) -> Sequence[int]:
        return [shard, len(self.shard_rows) + shard] if self._has_borders else [shard]

    def file_of(self, row: int) -> str:
        shards, _ = self.split(np.array([row]))
        return self.files.files[int(shards[0])].label

    def split(self, rows: Ints) -> tuple[Ints, Ints]:
        shards = self._finder.find(rows)
        return shards, rows - self._first_rows.take(shards)

    def file_series(self, names: Sequence[str]) -> list[FileSeries]:
        return [replace(series, sample=self.sample()) for series in super().file_series(names)]

    def _tokens(self, shards: Ints, starts: Ints, lengths: Ints | int) -> Cells:
        offsets = self._offsets.take(shards) + starts * self._token_bytes
        return Cells(self.files.spans(shards, offsets, lengths * self._token_bytes))


class TokenTable(_Streams):
    """A row is a block. Each file's remainder is dropped."""

    has_blocks = True

    def __init__(
        self, format: str, label: str, streams: Sequence[StoredArray], cut: Cut, borders: Sequence[File]
    ) -> None:
        counts = cut.shard_rows([stream.shape[0] for stream in streams], label)
        super().__init__(format, label, streams, counts.tolist(), borders)
        self.fields = {FIELD: StoredField("array", self._dtype, (cut.size,))}
        self._cut = cut

    def locate(self, rows: Ints, names: Sequence[str]) -> dict[str, Cells]:
        shards, places = self.split(rows)
        return dict.fromkeys(names, self._tokens(shards, places * self._cut.stride, self._cut.size))

    def segment_lengths(self, rows: Ints) -> Ints:
        shards, places = self.split(rows)
        starts = places * self._cut.stride
        return find_segments(self.files, len(self.shard_rows) + shards, starts, self._cut.size).lengths

    def sample(self) -> Iterable[bytes]:
        return [*self._cut.sample(self._cut.size), *super().sample()]


class DocumentTable(_Streams):
    """A row is a document."""

    def __init__(self, format: str, label: str, streams: Sequence[StoredArray], borders: Sequence[File]) -> None:
        super().__init__(format, label, streams, list(map(count_documents, borders)), borders)
        self.fields = {FIELD: StoredField("array", self._dtype)}

    def locate(self, rows: Ints, names: Sequence[str]) -> dict[str, Cells]:
        shards, places = self.split(rows)
        starts, ends = document_bounds(self.files, len(self.shard_rows) + shards, places)
        lengths = ends - starts
        return dict.fromkeys(names, replace(self._tokens(shards, starts, lengths), shapes=lengths[:, None]))

    def sample(self) -> Iterable[bytes]:
        return [b"documents", *super().sample()]
