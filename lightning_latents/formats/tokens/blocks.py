"""Streams of tokens, cut into blocks that do not overlap or cross files. Each file's remainder is dropped."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from lightning_latents.formats.arrays.stacking.stacked import StackedTable
from lightning_latents.formats.arrays.stored import StoredArray
from lightning_latents.formats.base import FileSeries

FIELD = "tokens"


class TokenTable(StackedTable):
    """A row is a block. Each of `streams` is a flat array, and gives a shard."""

    is_token_stream = True

    def __init__(self, file_format: str, label: str, streams: Sequence[StoredArray], block_size: int) -> None:
        shards = [{FIELD: replace(stream, shape=(stream.shape[0] // block_size, block_size))} for stream in streams]
        super().__init__(file_format, label, shards)
        self.format = "tokens"
        self._block_size = block_size

    def sample(self) -> Iterable[bytes]:
        """Two block sizes can give one row count."""
        return [self._block_size.to_bytes(8, "little"), *super().sample()]

    def file_series(self, names: Sequence[str]) -> list[FileSeries]:
        return [replace(series, sample=self.sample()) for series in super().file_series(names)]
