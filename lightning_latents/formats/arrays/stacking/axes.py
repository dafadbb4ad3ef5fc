"""Notice a shard of one row that has lost its first axis, as `squeeze` leaves a last batch of one."""

from collections.abc import Collection, Iterator, Sequence

from lightning_latents.errors import LatentsError
from lightning_latents.formats.arrays.layouts.hints import Arrays
from lightning_latents.formats.arrays.stored import StoredArray

_WAY_OUT = "Save it again with that axis, as `array[None]`, or give a glob or a list of the other files as the path."


def refuse_lost_axis(shards: Sequence[Arrays], wanted: Collection[str]) -> None:
    """Refuse an array whose whole shape is that of a row in another shard."""
    for name, short, full in _rank_differences(shards, wanted):
        if short.shape in ((), full.shape[1:]):
            raise LatentsError(f"{_describe(name, short, full)}, so it is one row with no first axis. {_WAY_OUT}")


def doubt_ranks(shards: Sequence[Arrays], wanted: Collection[str]) -> str | None:
    """Other differences may be meant, as between images and videos."""
    for name, short, full in _rank_differences(shards, wanted):
        return (
            f"{_describe(name, short, full)}. It is read as {short.shape[0]:,} rows: in its Source, set "
            f'layout="stacked" if that is meant. It may also be one row that has lost its first axis. {_WAY_OUT}'
        )
    return None


def _rank_differences(
    shards: Sequence[Arrays], wanted: Collection[str]
) -> Iterator[tuple[str, StoredArray, StoredArray]]:
    """For each field that is read, each array with fewer axes than others, and one of those others."""
    for name in [name for name in wanted if name in shards[0]] or shards[0]:
        # The shape of an empty shard is often arbitrary.
        arrays = [shard[name] for shard in shards if name in shard and shard[name].shape[:1] != (0,)]
        ranks = {len(array.shape) for array in arrays}
        if len(ranks) < 2:
            continue
        rank = max(ranks)
        by_row_shape = {array.shape[1:]: array for array in arrays if len(array.shape) == rank}
        for array in arrays:
            if len(array.shape) < rank:
                yield name, array, by_row_shape.get(array.shape) or next(iter(by_row_shape.values()))


def _describe(name: str, short: StoredArray, full: StoredArray) -> str:
    return f"{name!r} has the shape {short.shape} in {short.file.label}, but {full.shape} in {full.file.label}"
