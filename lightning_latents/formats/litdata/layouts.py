"""Rewrite a compressed or Arrow chunk in the plain layout, which can be mapped."""

import struct
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import BinaryIO

import numpy as np

from lightning_latents.formats.indexed.compression import inflate, inflate_exactly
from lightning_latents.formats.indexed.index import LARGEST_SHARD
from lightning_latents.formats.indexed.shards import damaged, header_size
from lightning_latents.formats.litdata.arrow import ARROW_MAGIC, ArrowChunk
from lightning_latents.formats.litdata.schema import Leaf
from lightning_latents.storage.cache.cache import Cache, DerivedFile
from lightning_latents.storage.cache.shard import CachedShard
from lightning_latents.storage.files.base import File
from lightning_latents.storage.memory.maps import Map

ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
POINTERS_MARK = b"POINTERS"  # follows the offsets of a rewritten chunk that points into its original

_FRAMED_MAGIC = b"LDFZ01\0\0"
_FRAMED_PREFIX = struct.Struct("<8sHHIII")
_FRAME = struct.Struct("<IIQII")


@dataclass(frozen=True)
class Packing:
    """What the index says about one chunk."""

    items: int
    sizes: tuple[int, ...]  # those that the index allows, after any whole-file compression is undone
    whole_file: bool
    each_item: bool
    in_place: bool  # an Arrow chunk's large values may stay where they are
    leaves: Sequence[Leaf]
    leaves_digest: str


class PackedChunk(DerivedFile):
    """A chunk that may need rewriting. The index does not tell, so the file is asked when it is first read."""

    def __init__(self, origin: File, cache: Cache, packing: Packing, place: tuple[int, int]) -> None:
        recipe = (
            f"litdata:{packing.items}:{packing.sizes}:{packing.each_item}:{packing.in_place}:{packing.leaves_digest}"
        )
        super().__init__(origin, cache, recipe, partial(write_plain, packing=packing), None, place)
        self._packing = packing
        self._found_plain: bool | None = None

    @property
    def _is_plain(self) -> bool:
        # Before Python 3.12 `cached_property` holds a lock meanwhile, which a worker that is forked then never gets.
        if self._found_plain is None:
            self._found_plain = self._looks_plain()
        return self._found_plain

    def _looks_plain(self) -> bool:
        read = self.origin.read
        if read(0, 8).startswith((ZSTD_MAGIC, _FRAMED_MAGIC)) or self.origin.size not in self._packing.sizes:
            return False
        if self._packing.each_item and read(header_size(self._packing.items), 4) == ZSTD_MAGIC:
            return False
        # A plain chunk's last value could end in the magic by chance, but then its offsets reach the end.
        rows_end = int.from_bytes(read(header_size(self._packing.items) - 4, 4), "little")
        return rows_end == self.origin.size or not _ends_like_arrow(self.origin)

    @property
    def may_point(self) -> bool:
        return self._packing.in_place and not self._is_plain

    @property
    def size(self) -> int:
        return self.origin.size if self._is_plain else super().size

    def read(self, offset: int, size: int) -> bytes:
        return self.origin.read(offset, size) if self._is_plain else super().read(offset, size)

    def map(self) -> Map:
        return self.origin.map() if self._is_plain else super().map()

    def cached_shard(self) -> CachedShard | None:
        return self.origin.cached_shard() if self._is_plain else super().cached_shard()


def write_plain(file: File, stream: BinaryIO, *, packing: Packing) -> None:
    head = file.read(0, 8)
    if packing.whole_file and (head.startswith(ZSTD_MAGIC) or file.size not in packing.sizes):
        pieces = inflate(file, file.read(0, file.size), "zstd", max(packing.sizes))
        size = sum(stream.write(piece) for piece in pieces)
        if size not in packing.sizes:
            raise damaged(file, f"it inflates to {size:,} bytes, but its index says {packing.sizes[0]:,}")
    elif head == _FRAMED_MAGIC:
        _write_frames(file, memoryview(file.read(0, file.size)), packing.items, stream)
    else:
        _check_count(file, int.from_bytes(head[:4], "little"), packing.items)
        if _ends_like_arrow(file):
            chunk = ArrowChunk(file, packing.items, packing.leaves, packing.in_place)
            mark = POINTERS_MARK if chunk.points else b""
            _write_items(file, ([item] for item in chunk.items()), packing.items, stream, mark)
        else:
            items = _inflated_items(file, memoryview(file.read(0, file.size)), packing.items)
            _write_items(file, items, packing.items, stream)


def _ends_like_arrow(file: File) -> bool:
    return file.read(max(file.size - len(ARROW_MAGIC), 0), len(ARROW_MAGIC)) == ARROW_MAGIC


def _check_count(file: File, found: int, items: int) -> None:
    if found != items:
        raise damaged(file, f"its header counts {found:,} rows, but the index says {items:,}")


def _write_items(file: File, items: Iterable[Iterable[bytes]], count: int, stream: BinaryIO, mark: bytes = b"") -> None:
    end = stream.seek(header_size(count) + len(mark))
    offsets = [end]
    for pieces in items:
        for piece in pieces:
            end += len(piece)
            if end > LARGEST_SHARD:
                raise damaged(file, f"it inflates to more than {LARGEST_SHARD:,} bytes")
            stream.write(piece)
        offsets.append(end)
    _check_count(file, len(offsets) - 1, count)
    stream.seek(0)
    stream.write(np.array([count, *offsets], "<u4").tobytes() + mark)


def _inflated_items(file: File, data: memoryview, count: int) -> Iterator[Iterator[bytes]]:
    offsets = np.frombuffer(data, "<u4", count + 1, 4).astype(np.int64)
    if offsets[0] != header_size(count) or offsets[-1] != len(data) or (np.diff(offsets) <= 0).any():
        raise damaged(file, f"its offsets do not rise from byte {header_size(count):,} to {len(data):,}")
    for start, end in pairwise(offsets.tolist()):
        yield inflate(file, data[start:end], "zstd", LARGEST_SHARD)


def _write_frames(file: File, data: memoryview, count: int, stream: BinaryIO) -> None:
    table_start = _FRAMED_PREFIX.size + 4 * (count + 1)
    if len(data) < table_start:
        raise damaged(file, f"it has {len(data):,} bytes, but its header needs {table_start:,}")
    _, version, flags, found, _, frames = _FRAMED_PREFIX.unpack_from(data)
    if (version, flags) != (1, 0):
        raise damaged(file, f"its frames have version {version} and flags {flags}, but only 1 and 0 are known")
    _check_count(file, found, count)
    table_end = table_start + frames * _FRAME.size
    if len(data) < table_end:
        raise damaged(file, f"it has {len(data):,} bytes, but its header needs {table_end:,}")
    offsets = np.frombuffer(data, "<u4", count + 1, _FRAMED_PREFIX.size).astype(np.int64) + header_size(count)
    if offsets.max() > LARGEST_SHARD:
        raise damaged(file, f"it claims to inflate to more than {LARGEST_SHARD:,} bytes")
    stream.write(struct.pack("<I", count) + offsets.astype("<u4").tobytes())

    done = 0
    position = table_end
    for first, items, start, packed_size, size in _FRAME.iter_unpack(data[table_start:table_end]):
        follows_last = first == done and start == position
        if not follows_last or done + items > count or offsets[done + items] - offsets[done] != size:
            raise damaged(file, f"the frame that follows its first {done:,} rows does not match its offsets")
        inflate_exactly(file, data[start : start + packed_size], "zstd", size, stream)
        done += items
        position += packed_size
    _check_count(file, done, count)
