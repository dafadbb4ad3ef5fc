"""Shards that a loader reads through the node's cache. With local sources nothing here does any work.

prefetcher.py  `ShardPrefetcher`, which follows a plan and holds the leases
cached.py      a loader's shards: their sizes, and which of them some rows lie in
room.py        how many shards a plan reads side by side, and whether the cache can hold them
schedule.py    in how many batches each shard is needed
downloads.py   the threads that fetch the nearest ones
"""

from lightning_latents.loading.shards.cached import CachedShards
from lightning_latents.loading.shards.prefetcher import ShardPrefetcher

__all__ = ["CachedShards", "ShardPrefetcher"]
