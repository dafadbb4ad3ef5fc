"""The chunks that a LitData index lists."""

import hashlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from lightning_latents.errors import LatentsError
from lightning_latents.formats.base import sample_files
from lightning_latents.formats.indexed.compression import inflate_start
from lightning_latents.formats.indexed.index import Index
from lightning_latents.formats.indexed.shards import header_size
from lightning_latents.formats.litdata.arrow import can_point, may_be_arrow
from lightning_latents.formats.litdata.layouts import ZSTD_MAGIC, PackedChunk, Packing
from lightning_latents.formats.litdata.schema import Leaf
from lightning_latents.storage.cache.cache import Cache
from lightning_latents.storage.files.base import File, LocalFile

_SAMPLE_BYTES = 4096
_FURTHEST_SAMPLE = 2**20


@dataclass(frozen=True)
class StoredChunk:
    """One chunk, as the index describes it. Its `file` reads in the plain layout, however it is stored."""

    file: File
    items: int
    sizes: tuple[int, ...]  # those that the index allows
    tokens: int | None
    in_place: bool  # if it turns out to be an Arrow chunk, its large values may stay where they are
    whole_file: bool  # written as one zstd stream, though LitData's reader may have inflated it since

    @property
    def stored(self) -> File:
        return self.file.origin if isinstance(self.file, PackedChunk) else self.file

    def sample(self) -> Iterator[bytes]:
        """For a whole-file chunk, only what can be had cheaply and alike from both of its forms."""
        stored = self.stored
        if not self.whole_file:
            yield from sample_files([stored])
            return
        yield f"{self.items}:{self.sizes[0]}".encode()
        end = min(header_size(self.items), _FURTHEST_SAMPLE) + _SAMPLE_BYTES
        is_compressed = stored.read(0, 4) == ZSTD_MAGIC
        yield inflate_start(stored, end) if is_compressed else stored.read(0, end)


def open_chunks(index: Index, config: dict[str, Any], leaves: Sequence[Leaf], cache: Cache) -> list[StoredChunk]:
    compression = config.get("compression")
    level = config.get("compression_level")
    if compression and not str(compression).startswith("zstd"):
        raise LatentsError(
            f"{index.label} names the compression {str(compression)[:40]!r}, but only zstd can be read. "
            "Write the dataset with zstd, or with none."
        )
    whole_file = bool(compression) and level in (None, "chunk")
    # Releases that write Arrow chunks also record `types`.
    may_be_packed = bool(compression) or ("types" in config and may_be_arrow(leaves))
    is_compressed = compression or config.get("ipc_compression")
    has_pointers = may_be_packed and not is_compressed and any(map(can_point, leaves))
    digest = hashlib.sha256(ascii([vars(leaf) for leaf in leaves]).encode()).hexdigest()

    entries = index.get(index.content, "chunks", list)
    chunks = []
    for number, entry in enumerate(entries):
        name = index.get(entry, "filename", str)
        items = index.count(entry, "chunk_size")
        size = index.count(entry, "chunk_bytes")
        # Up to release 0.2.39 the size leaves out the header.
        sizes = (size,) if "types" in config else (size, size + header_size(items))
        file = _whole_file(index, name, sizes) if whole_file else index.file(name, *sizes)
        room = max(sizes) if whole_file else file.rough_size
        if header_size(items) > room:
            raise index.damaged(f"it gives {name!r} {items:,} rows, too many for its {size:,} bytes")
        # A remote chunk is copied to the cache anyway.
        in_place = has_pointers and isinstance(file, LocalFile)
        if may_be_packed:
            packing = Packing(items, sizes, whole_file, level == "sample", in_place, leaves, digest)
            file = PackedChunk(file, cache, packing, (number, len(entries)))
        tokens = None if entry.get("dim") is None else index.count(entry, "dim")
        chunks.append(StoredChunk(file, items, sizes, tokens, in_place, whole_file))
    return chunks


def _whole_file(index: Index, name: str, sizes: tuple[int, ...]) -> File:
    """LitData's reader replaces `chunk.zstd.bin` with `chunk.bin`, and leaves the index as it is."""
    inflated_name = re.sub(r"\.zstd(:\d+)?\.bin$", ".bin", name)
    inflated = index.find_inflated(inflated_name)
    if inflated and (inflated.size in sizes or not index.find(name)):
        return index.file(inflated_name, *sizes)
    return index.file(name, rough_size=max(sizes), or_else=inflated_name)
