"""A lane for each bucket of a source, with its skipped rows and its rows' shares."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from lightning_latents.dataset.lanes.arrangement import Arrangement
from lightning_latents.dataset.lanes.index import SourceBuckets
from lightning_latents.dataset.lanes.rows.shares import find_shares
from lightning_latents.dataset.select.skipped import indices_among, without
from lightning_latents.dataset.source import OpenSource
from lightning_latents.errors import LatentsError, warn
from lightning_latents.order.hashing import digest
from lightning_latents.order.recipe import CompactEnds, Lane
from lightning_latents.order.saving.records import SkippedRows
from lightning_latents.order.selection import Selection
from lightning_latents.order.uneven.shares import RowShares

_MOST_LISTED = 1024  # skipped rows of a source, in a state


@dataclass(frozen=True)
class SourceLanes:
    """The lanes of one source with the rows of each, and what a state records of its skips and its rows' weights."""

    lanes: list[Lane]
    selections: list[Selection]
    skipped: SkippedRows | None
    row_weights: str | None


def source_lanes(number: int, source: OpenSource, buckets: SourceBuckets, arrangement: Arrangement) -> SourceLanes:
    """Evaluation gives each row once, so there the lanes lack the skipped rows and `row_weight` has no say."""
    rows = buckets.rows
    shares: Mapping[str, RowShares] = {}
    row_weights = None
    if not arrangement.training:
        served = {label: without(selection, source.skipped) for label, selection in rows.items()}
        rows = {label: selection for label, selection in served.items() if selection.count}
    elif source.config.row_weight is not None:
        if arrangement.pack is not None:
            raise LatentsError(
                f"Source {source.name!r} has a row_weight, but with pack each row comes exactly once in a pass. Remove "
                "one of the two, or divide the rows among sources with where= and give each a weight."
            )
        shares, row_weights = find_shares(source, buckets)
        rows = {label: rows[label] for label in shares}

    lanes = []
    for label, selection in rows.items():
        shard_ends = CompactEnds(selection.count_below(source.table.shard_ends))
        skipped = indices_among(selection, source.skipped)
        lanes.append(Lane(number, label, selection.count, shard_ends, shares=shares.get(label), skipped=skipped))
    if shares and all(lane.is_all_skipped for lane in lanes):
        raise LatentsError(
            f"skip_rows names every row of source {source.name!r} whose row_weight is above 0. Correct one of the two. "
            "To pause the source, give it the weight 0."
        )
    return SourceLanes(lanes, list(rows.values()), _skipped_rows(source), row_weights)


def warn_of_idle_repeats(sources: Sequence[OpenSource], arrangement: Arrangement) -> None:
    """With `epoch_size`, `repeats` only sets the sources' proportions."""
    repeats = {source.config.repeats for source in sources}
    if arrangement.training and arrangement.epoch_size is not None and len(repeats) == 1 and repeats != {1}:
        warn(
            f"repeats={repeats.pop():g} has no effect, since every source has it and epoch_size="
            f"{arrangement.epoch_size} fixes the length of an epoch. Remove one of the two."
        )


def _skipped_rows(source: OpenSource) -> SkippedRows | None:
    indices = indices_among(source.selection, source.skipped)
    if not len(indices):
        return None
    rows = source.selection.rows(indices)
    listed = tuple(rows.tolist()) if len(rows) <= _MOST_LISTED else None
    return SkippedRows(digest([rows.astype("<i8").tobytes()]), listed)
