"""A shard that is downloaded, copied or inflated into the part of the cache that evicts."""

import io
import logging
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from lightning_latents.errors import LatentsError
from lightning_latents.storage.cache.folder import CacheFolder, CacheItem, NoRoom
from lightning_latents.storage.cache.leases import Lease
from lightning_latents.storage.memory.maps import Map, MemoryMap
from lightning_latents.storage.memory.page_hints import available_memory
from lightning_latents.storage.progress import CacheWrite

logger = logging.getLogger("lightning_latents")

_SHARE_OF_MEMORY = 1 / 16
_MOST_ATTEMPTS = 4

_warned: set[Path] = set()


class CachedShard:
    """One file of the folder that evicts, which need not be there yet. Get it from `Cache.shard`."""

    def __init__(self, folder: CacheFolder, limit: int | None, content: CacheItem, label: str) -> None:
        self.name = content.name
        self.folder = folder
        self._limit = limit
        self._content = content
        self._label = label

    @property
    def is_stored(self) -> bool:
        return self.folder.stored_size(self._content) is not None

    def lease(self) -> Lease:
        """Keep the shard from being evicted. This fetches nothing."""
        return self.folder.leases.add(self.name)

    def prefetch(self, distance: int) -> None:
        """Fetch it for a batch `distance` ahead, unless another does. `NoRoom` if that evicts what is needed as soon.

        It shows no bar, since the training's own has the line.
        """
        if not self.is_stored:
            self.folder.try_to_store(self._content, self._limit, distance)

    def peek(self, offset: int, size: int) -> bytes | None:
        """Some bytes, if this node has the shard."""
        memory = self.folder.leases.in_memory.get(self.name)
        if memory is not None:
            return memory.content[offset : offset + size]
        stored = self.folder.stored_size(self._content)
        if stored is None:
            return None
        with suppress(OSError), open(self.folder.path / self.name, "rb") as stream:
            stream.seek(offset)
            return stream.read(max(min(size, stored - offset), 0))
        return None

    def map(self) -> Map:
        """The whole shard, fetched if need be. Whoever keeps the map takes a `lease` first.

        Waiting for other readers to finish could deadlock a node, so a shard that finds no room goes to memory.
        """
        memory = self.folder.leases.in_memory.get(self.name)
        if memory is not None:
            return memory
        with self.lease(), suppress(NoRoom):
            return self._map_stored()
        return self._map_in_memory()

    def _map_stored(self) -> Map:
        task = CacheWrite(self._label, self._content.size if self._content.is_exact else None)
        path = self.folder.path / self.name
        for _ in range(_MOST_ATTEMPTS):
            self.folder.store(replace(self._content, task=task), self._limit)
            try:
                return Map(str(path), path.stat().st_size, self._label)
            except (OSError, LatentsError):
                if self.is_stored:  # or else someone is deleting the cache
                    raise
        raise NoRoom

    def _map_in_memory(self) -> Map:
        leases = self.folder.leases
        leases.recall(list(leases.in_memory))
        size = self._content.size
        limit = "" if self._limit is None else f" within cache_limit ({self._limit:,} bytes)"
        problem = (
            f"The cache folder {self.folder.path} has no room for {self._label} ({size:,} bytes){limit}: "
            "its disk or quota is full, or all of its shards are in use"
        )
        way_out = "Free the disk, raise cache_limit, or use a BlockShuffle with fewer window_blocks."
        held = sum(memory.size for memory in list(leases.in_memory.values()))
        if held + size > _SHARE_OF_MEMORY * available_memory():
            raise LatentsError(f"{problem}, and memory holds {held:,} bytes of shards already. {way_out}")
        if self.folder.path not in _warned:
            _warned.add(self.folder.path)
            logger.warning(f"{problem}. Each reader now fetches such shards into its own memory. {way_out}")
        stream = io.BytesIO()
        self._content.write(stream)
        memory = MemoryMap(stream.getvalue())
        with self.lease():  # the last lease on the shard takes it out of memory again
            leases.in_memory[self.name] = memory
        return memory
