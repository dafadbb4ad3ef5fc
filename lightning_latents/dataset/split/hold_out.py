"""Split opened sources into rows to train on and rows for validation."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from lightning_latents.config import Source
from lightning_latents.dataset.digests import Digests
from lightning_latents.dataset.source import OpenSource
from lightning_latents.dataset.split.by_value import SplitValues, split_by_value
from lightning_latents.dataset.split.overlap import refuse_overlap
from lightning_latents.dataset.split.shared_joins import warn_of_shared_joins
from lightning_latents.dataset.views import View
from lightning_latents.errors import LatentsError, examples, warn
from lightning_latents.formats.base import spread
from lightning_latents.order.saving.records import HeldOut, Split
from lightning_latents.order.selection import Selection, split_rows

# A state lists so many held-out rows of a filtered source at most, and fewer for each where there are many sources.
_MOST_EXAMPLES = 256
_FEWEST_EXAMPLES = 8
_EXAMPLES_IN_ALL = 2048


def split_sources(sources: Sequence[OpenSource], split: Split) -> tuple[list[OpenSource], list[OpenSource]]:
    """Each source with its rows to train on, and each with its rows that are held out."""
    sides = [_split_source(source, split) for source in sources]
    training = [side.selection for side, _ in sides]
    held = [side.selection for _, side in sides]
    if not all(rows.count for rows in training) or not any(rows.count for rows in held):
        counts = {source.name: source.selection.count for source in sources}
        cause = "" if split.by is None else f" split_by={split.by!r} keeps each value on one side, so it needs many."
        raise LatentsError(
            f"val_fraction={split.fraction} leaves no rows on one side of {counts}.{cause} Change the fraction, or "
            "give val= in its place."
        )
    refuse_overlap(sources, training, held, split.by)
    warn_of_shared_joins(sources, training, held)
    _warn_of_shared_parts(sources, split.by)
    return [side for side, _ in sides], [side for _, side in sides]


def _split_source(source: OpenSource, split: Split) -> tuple[OpenSource, OpenSource]:
    if split.by is None:
        training, held = split_rows(source.selection, split)
    else:
        training, held, files = split_by_value(source, split)
        source = replace(source, table=View(source.table, [files]))
    return replace(source, selection=training), replace(source, selection=held)


def _warn_of_shared_parts(sources: Sequence[OpenSource], by: str | None) -> None:
    flat = [source for source in sources if source.config.flatten]
    cut = [source.name for source in flat if by is None or not SplitValues(source, by).keeps_sequences]
    if cut:
        warn(
            f"val_fraction holds out single rows, so with flatten=True the sequences of {examples(cut)} are "
            "split: validation sees parts of sequences that are trained on. To hold out whole sequences in a new run, "
            'give split_by="_row", or split_by a field that each sequence has once.'
        )
    overlapping = [source.name for source in sources if _shared_tokens(source.config) > 1]
    if overlapping:
        warn(
            f"val_fraction holds out single blocks, and by their stride those of {examples(overlapping)} overlap: "
            "validation sees tokens that are trained on. Give val= files of its own."
        )


def _shared_tokens(source: Source) -> int:
    """Between neighbouring blocks. One is the last target of a block and the first input of the next, and no leak."""
    return source.block_size - source.stride if source.block_size and source.stride else 0


def record_held_out(source: OpenSource, digests: Digests, split: Split, held: Selection, sources: int) -> HeldOut:
    """What a state needs in order to refuse a later run that would train on `held`. `sources` is their number."""
    kept_rows = source.kept.selection.count
    listed = 0
    if kept_rows < source.table.rows or split.by is not None:
        listed = min(max(_EXAMPLES_IN_ALL // sources, _FEWEST_EXAMPLES), _MOST_EXAMPLES)
    return HeldOut(
        split=split,
        subsample=source.config.subsample,
        stored_rows=source.table.rows,
        kept_rows=kept_rows,
        kept_checksum=f"{source.kept.checksum:016x}",
        examples=tuple(held.rows(np.array(_example_indices(held.count, listed), np.int64)).tolist()),
        row_landmarks=digests.row_landmarks,
        shard_landmarks=digests.shard_landmarks,
    )


def _example_indices(count: int, most: int) -> list[int]:
    """A row that comes or goes moves every pick after it, so the last picks tell the most."""
    if not most:
        return []
    last = min(most // 2, count)
    return [*spread(count - last, most // 2), *range(count - last, count)]
