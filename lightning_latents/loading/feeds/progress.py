"""How much of each source a run has trained on. It follows from the state, so every rank knows it."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from lightning_latents.config import Buckets
from lightning_latents.config.fields import field_names
from lightning_latents.config.uneven import BY_SOURCE
from lightning_latents.dataset.lanes import Lanes
from lightning_latents.dataset.lanes.measures import row_lengths
from lightning_latents.loading.options import Options
from lightning_latents.order.saving.state import State

SourceProgress = dict[str, dict[str, float]]

_PART_ROWS = 2**18


@dataclass(frozen=True)
class _Length:
    """Where the rows' lengths come from: an axis of a field, which the argument `setting` has had measured."""

    field: str
    axis: int
    setting: str
    limit: int | None = None


class ProgressCounter:
    """Counts rows exactly. Where rows differ in length, the pass under way is counted at its average."""

    def __init__(self, lanes: Lanes, options: Options) -> None:
        self.lanes = lanes
        length = _known_length(lanes, options)
        self._tokens = [_tokens_of_a_pass(lanes, number, length) for number in range(len(lanes.recipe.lanes))]

    def count(self, state: State) -> SourceProgress:
        """`state` must have been made or resumed for these lanes."""
        recipe = self.lanes.recipe
        rows: dict[int, Fraction] = defaultdict(Fraction)
        tokens: dict[int, Fraction] = defaultdict(Fraction)
        for lane, place, pass_tokens in zip(recipe.lanes, state.lanes, self._tokens, strict=True):
            passes = Fraction(place.count - place.passed_over, lane.items)
            rows[lane.source] += passes * (lane.rows if lane.packing else lane.items)
            if pass_tokens is not None:
                tokens[lane.source] += passes * pass_tokens

        progress: SourceProgress = {}
        names = Counter(source.name for source in recipe.sources)
        for number, source in enumerate(recipe.sources):
            name = source.name if names[source.name] == 1 else f"{source.name} #{number}"
            progress[name] = {"rows": round(rows[number]), "passes": float(rows[number] / max(source.rows, 1))}
            if number in tokens:
                progress[name]["tokens"] = round(tokens[number])
        return progress


def _known_length(lanes: Lanes, options: Options) -> _Length | None:
    pack = options.pack
    if pack:
        return _Length(field_names("pack", pack.fields)[0], pack.axis, "pack", pack.length)
    buckets = options.bucket_by
    if not isinstance(buckets, Buckets) or buckets.edges is None:
        return None
    ranged = [name for name in field_names("by", buckets.by) if name != BY_SOURCE][-1]
    output = lanes.outputs.get(str(ranged))
    return _Length(str(ranged), buckets.axis, "bucket_by") if output and output.shape else None


def _tokens_of_a_pass(lanes: Lanes, number: int, length: _Length | None) -> int | None:
    lane = lanes.recipe.lanes[number]
    reader = lanes.readers[lane.source]
    if length is None:
        block_size = reader.source.config.block_size
        return None if block_size is None else block_size * lane.rows
    if lane.shares:  # its rows do not come equally often
        return None
    lengths = row_lengths(reader, length.field, length.axis, length.setting).of_lane(lanes.selection(number))
    total = 0
    for start in range(0, lane.rows, _PART_ROWS):
        part = lengths.take(np.arange(start, min(start + _PART_ROWS, lane.rows)))
        total += int(part.clip(0, length.limit).sum())
    return total
