"""Streams of tokens, cut into blocks that do not overlap or cross files. Each file's remainder is dropped."""

import struct
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from lightning_latents.dtypes import ITEM_SIZES
from lightning_latents.errors import LatentsError, examples
from lightning_latents.formats.arrays import npy, zips
from lightning_latents.formats.arrays.blobs import refuse_lfs_pointer
from lightning_latents.formats.arrays.stacked import StackedTable, StoredArray
from lightning_latents.formats.base import FileSeries
from lightning_latents.storage.files.base import File

FIELD = "tokens"

_LLMC_HEADER = 1024
_LLMC_DTYPES = {20240520: "uint16", 20240801: "uint32"}
_LLMC_MAGICS = range(20240101, 20250101)  # dates, which its models and benchmarks start with too
_SNIFFED_BYTES = 4096
_FEWEST_SNIFFED_TOKENS = 8
_LARGEST_HIGH_HALF = 15  # of a 32-bit token, in a vocabulary of up to a million


class TokenTable(StackedTable):
    def __init__(self, label: str, shards: Sequence[Mapping[str, StoredArray]], block_size: int) -> None:
        super().__init__("tokens", label, [_as_blocks(shard, block_size) for shard in shards])
        self._block_size = block_size

    def sample(self) -> Iterable[bytes]:
        """Two block sizes can give one row count."""
        return [self._block_size.to_bytes(8, "little"), *super().sample()]

    def file_series(self, names: Sequence[str]) -> list[FileSeries]:
        return [replace(series, sample=self.sample()) for series in super().file_series(names)]


def read_stream(file: File, declared: str | None) -> StoredArray:
    """A raw file does not record its dtype. Unless the user declares one it is uint16, as in nanoGPT."""
    refuse_lfs_pointer(file)
    head = file.read(0, _SNIFFED_BYTES)
    if head.startswith((npy.MAGIC, zips.MAGIC)):
        way_out = 'format="npy"' if head.startswith(npy.MAGIC) else 'format="pt" or "npz"'
        raise LatentsError(f"{file.label} has a header, so it is not a raw stream of tokens. Set {way_out}.")
    magic, version, count = struct.unpack_from("<iii", head.ljust(12, b"\xff"))
    if magic in _LLMC_MAGICS and 0 < version < 16 and not any(head[_LLMC_HEADER // 2 : _LLMC_HEADER]):
        return _llmc_stream(file, magic, count, declared)
    dtype = declared or "uint16"
    if file.size % ITEM_SIZES[dtype]:
        raise LatentsError(
            f"{file.label} has {file.size:,} bytes, which do not divide into {dtype} tokens. It was truncated, or has "
            f'another dtype: declare it with fields={{"{FIELD}": Field(dtype=)}}.'
        )
    if declared is None and _looks_wider(head):
        raise LatentsError(
            f"{file.label} does not record its dtype, and its tokens look wider than the default, uint16. "
            f'Declare it, as in fields={{"{FIELD}": Field(dtype="uint32")}}.'
        )
    return StoredArray(file, 0, dtype, (file.size // ITEM_SIZES[dtype],))


def _as_blocks(arrays: Mapping[str, StoredArray], block_size: int) -> dict[str, StoredArray]:
    """A shard's only flat array of whole numbers, or the one named "tokens"."""
    flat = {name: array for name, array in arrays.items() if len(array.shape) == 1 and "int" in array.dtype}
    stream = flat.get(FIELD) or (next(iter(flat.values())) if len(flat) == len(arrays) == 1 else None)
    if stream is None:
        found = [f"{name}: {array.dtype} {array.shape}" for name, array in arrays.items()]
        raise LatentsError(
            f"block_size cuts one flat array of whole numbers, but {next(iter(arrays.values())).file.label} holds "
            f"{examples(found)}. Remove block_size, or choose the files of tokens with a glob."
        )
    return {FIELD: replace(stream, shape=(stream.shape[0] // block_size, block_size))}


def _llmc_stream(file: File, magic: int, count: int, declared: str | None) -> StoredArray:
    if (dtype := _LLMC_DTYPES.get(magic)) is None:
        raise LatentsError(f"{file.label} is an llm.c file of the kind {magic}, which is not tokens. Use a glob.")
    if (needed := _LLMC_HEADER + count * ITEM_SIZES[dtype]) != file.size or count < 0:
        raise LatentsError(
            f"{file.label} has {file.size:,} bytes, but its header's {count:,} tokens need {needed:,}. "
            "It was truncated or damaged: restore it, or copy it again."
        )
    if declared and ITEM_SIZES[declared] != ITEM_SIZES[dtype]:
        raise LatentsError(f"{file.label} holds {dtype} tokens, not {declared}. Convert with cast= in place of dtype=.")
    return StoredArray(file, _LLMC_HEADER, dtype, (count,))


def _looks_wider(head: bytes) -> bool:
    """Read as uint16, every second number of wider tokens is next to nothing."""
    pairs = np.frombuffer(head, "<u2", len(head) // 4 * 2).reshape(-1, 2)
    if len(pairs) < _FEWEST_SNIFFED_TOKENS:
        return False
    low, high = pairs.max(axis=0).tolist()
    return bool(high <= _LARGEST_HIGH_HALF < low or high == 0 < low)
