"""How many shards a plan reads side by side, which is its window, and whether the cache has room for them."""

import math

from lightning_latents.config import BlockShuffle
from lightning_latents.errors import LatentsError, examples
from lightning_latents.loading.shards.cached import CachedShards, CachedSource
from lightning_latents.order.plans.plan import Plan
from lightning_latents.storage.cache.folder import SHARDS


def ranks_of_node(plan: Plan, per_node: int) -> range:
    first = plan.layout.rank // per_node * per_node
    return range(first, min(first + per_node, plan.layout.world_size))


def window_bytes(shards: CachedShards, plan: Plan) -> int:
    """The size of the shards that this rank reads side by side."""
    rank = range(plan.layout.rank, plan.layout.rank + 1)
    return sum(source.bytes_of(_window_shards(source, plan, rank)) for source in shards.sources.values())


def check_room(shards: CachedShards, plan: Plan, ranks: range) -> None:
    """A batch can straddle two windows, and the next window is fetched while one is read. So a node needs two."""
    for path in {source.cache.path for source in shards.sources.values()}:
        sources = [source for source in shards.sources.values() if source.cache.path == path]
        counts = [min(2 * _window_shards(source, plan, ranks), source.count) for source in sources]
        needed = sum(source.bytes_of(count) for source, count in zip(sources, counts, strict=True))
        limit = min((source.cache.limit for source in sources if source.cache.limit is not None), default=None)
        disk = sources[0].cache.folder(SHARDS).disk_usage().total
        if limit is not None and limit < needed:
            have = f"cache_limit is {limit:,} bytes"
            more = f"Set cache_limit to {needed} or more"
        elif disk < needed:
            have = f"The disk of {path} has {disk:,} bytes"
            more = "Set cache_dir to a larger disk"
        else:
            continue
        reason, fewer = _why_and_how_fewer(plan)
        raise LatentsError(
            f"{have}, but this node needs {needed:,} for {sum(counts):,} shards of "
            f"{examples(source.table.label for source in sources)}: {reason}. {more}, or {fewer}."
        )


def _why_and_how_fewer(plan: Plan) -> tuple[str, str]:
    if isinstance(plan.shuffle, BlockShuffle):
        reason = f"two windows of {plan.shuffle.window_blocks} blocks for each source and stripe that it reads"
        return reason, "lower window_blocks"
    if plan.shuffle:
        return "a full shuffle reads from all shards at once", 'set shuffle="block"'
    return "the shards of two batches", "use a smaller batch"


def _window_shards(source: CachedSource, plan: Plan, ranks: range) -> int:
    """How many of a source's shards these ranks read side by side."""
    shuffle = plan.shuffle
    for_batch = max(math.ceil(plan.largest_batch * len(ranks) / source.shard_items), source.region_shards or 1)
    if not isinstance(shuffle, BlockShuffle):
        return source.count if shuffle else for_batch
    if source.region_shards:  # packs take regions for blocks
        per_block = source.region_shards
    else:
        per_block = 1 if shuffle.block_rows is None else math.ceil(shuffle.block_rows / source.shard_items) + 1
    return max(shuffle.window_blocks * per_block * _stripes_read(plan, shuffle.stripes, ranks), for_batch)


def _stripes_read(plan: Plan, stripes: int, ranks: range) -> int:
    first = ranks.start * stripes // plan.layout.world_size
    stop = math.ceil(ranks.stop * stripes / plan.layout.world_size)
    has_one_size = not (plan.recipe.has_bucket_sizes or plan.layout.stages)
    if len(plan.recipe.sources) > 1 or not has_one_size or plan.layout.global_batch_size % stripes:
        # The stripes have unequal shares of a step, so the outer ranks also get rows of the neighbouring ones.
        first = max(first - 1, 0)
        stop = min(stop + 1, stripes)
    return stop - first
