"""The data of an earlier part of a run: found among the configs at hand, or proven by the numbers in the state."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from lightning_latents.arrays import Ints
from lightning_latents.config import BlockShuffle
from lightning_latents.dataset.lanes import Lanes
from lightning_latents.dataset.select.row_lists import keep_all
from lightning_latents.dataset.source import selection_digest_of
from lightning_latents.formats.base import Table
from lightning_latents.order.recipe import Lane, Recipe, Settings, SourceFacts
from lightning_latents.order.saving.changes import is_same_data
from lightning_latents.order.saving.state import State
from lightning_latents.order.selection import Selection, split_rows, subsampled


@dataclass(frozen=True)
class _Guess:
    """What a source's lanes may have been, by bucket."""

    lanes: Mapping[str, Lane]
    selections: Mapping[str, Selection]
    table: Table | None = None  # if its files are still there as they were
    skipped: str | None = None  # the digest of the `skip_rows` that the lanes have


class EraData:
    """The recipe of the era that begins with a state, and the way from its lanes to stored rows.

    `doubts` has the places of the sources whose rows cannot be told, each with the reason. Their lanes have the right
    number of items, so the other sources' rows keep their steps.
    """

    def __init__(self, start: State, configs: Sequence[Lanes], names: Sequence[str]) -> None:
        self.names = names
        self.doubts: dict[int, str] = {}
        found = {}
        for place in range(len(start.sources)):
            outcome = _find_source(start, place, configs)
            if isinstance(outcome, str):
                self.doubts[place] = f"source {self.names[place]!r} {outcome}"
            else:
                found[place] = outcome
        self.tables = {place: guess.table for place, guess in found.items() if guess.table is not None}

        lanes = []
        self._selections: dict[int, Selection] = {}
        for number, saved in enumerate(start.lanes):
            place = start.keys.index(saved.source)
            if place in found:
                lanes.append(replace(found[place].lanes[saved.bucket], source=place))
                self._selections[number] = found[place].selections[saved.bucket]
            else:
                lanes.append(Lane(place, saved.bucket, saved.rows, np.array([saved.rows])))
        self.recipe = Recipe(start.sources, tuple(lanes), start.settings)
        if self.doubts and self._may_borrow_rows():
            self.doubts = dict.fromkeys(range(len(start.sources)), next(iter(self.doubts.values())))

    def stored_rows(self, lanes: Ints, indices: Ints) -> Ints:
        rows = np.empty_like(indices)
        for lane in np.unique(lanes).tolist():
            rows[lanes == lane] = self._selections[lane].rows(indices[lanes == lane])
        return rows

    def lane_of(self, source: int, row: int) -> tuple[int, int] | None:
        """The lane of a stored row and its index there, if it takes part in training."""
        rows = np.array([row])
        for number, selection in self._selections.items():
            if self.recipe.lanes[number].source == source and selection.contains(rows)[0]:
                return number, int(selection.count_below(rows)[0])
        return None

    def _may_borrow_rows(self) -> bool:
        """A bucket whose rows are all skipped gets those of another lane, which may be of any source."""
        if self.recipe.settings.bucket_by is None:
            return False
        has_unknown_skips = any(self.recipe.sources[place].skipped for place in self.doubts)
        return has_unknown_skips or any(lane.is_all_skipped for lane in self.recipe.lanes)


def _find_source(start: State, place: int, configs: Sequence[Lanes]) -> _Guess | str:
    """A source's lanes, or why they are not known."""
    facts = start.sources[place]
    items = {lane.bucket: lane.rows for lane in start.lanes if lane.source == start.keys[place]}
    doubt = None
    for guess in _guesses(facts, start.settings, configs):
        if {bucket: lane.items for bucket, lane in guess.lanes.items()} != items:
            continue
        skipping = _with_skipped(guess, facts)
        if skipping:
            return skipping
        doubt = "had other skip_rows, and too many for a checkpoint to list"
    if doubt:
        return doubt
    if any(is_same_data(facts, today) for config in configs for today in config.recipe.sources):
        return "had other buckets, packs or row weights"
    return f"had other files or filters ({facts.rows:,} rows)"


def _guesses(facts: SourceFacts, settings: Settings, configs: Sequence[Lanes]) -> Iterator[_Guess]:
    """The surest come first. Each is backed by the digests in `facts`."""
    is_plain = settings.bucket_by is None and settings.pack is None and facts.row_weights is None
    candidates = [(config, place) for config in configs for place in range(len(config.sources))]
    # Among copies of the same data, the one of the same name has the right files.
    candidates.sort(key=lambda pair: pair[0].sources[pair[1]].name != facts.name)
    for config, place in candidates:
        source = config.sources[place]
        if not is_same_data(facts, config.recipe.sources[place]):
            continue
        if _is_cut_alike(facts, settings, config.recipe, place):
            yield _configured(facts, settings, config, place)
        elif is_plain:
            yield _one_lane(source.selection, source.table)

    needs_shards = isinstance(settings.shuffle, BlockShuffle) and settings.shuffle.block_rows is None
    if not is_plain or needs_shards or facts.content is None:
        return
    for config, place in candidates:
        if config.sources[place].selection_digest == facts.content.selection:
            yield _one_lane(config.sources[place].selection, None)
    unfiltered = _unfiltered(facts)
    if unfiltered is not None:
        yield _one_lane(unfiltered, None)


def _is_cut_alike(facts: SourceFacts, settings: Settings, recipe: Recipe, place: int) -> bool:
    """Whether a config has the buckets that a source had, and its packs and row weights if it had any."""
    today = recipe.settings
    source = recipe.sources[place]
    if (settings.bucket_by, settings.edges) != (today.bucket_by, today.edges):
        return False
    if facts.content and source.content and facts.content.buckets != source.content.buckets:
        return False
    has_its_packs = settings.pack is None or (settings.pack, settings.shuffle) == (today.pack, today.shuffle)
    return has_its_packs and facts.row_weights in (None, source.row_weights)


def _configured(facts: SourceFacts, settings: Settings, config: Lanes, place: int) -> _Guess:
    lanes = {}
    selections = {}
    for number, lane in enumerate(config.recipe.lanes):
        if lane.source == place:
            packing = None if settings.pack is None else lane.packing
            shares = None if facts.row_weights is None else lane.shares
            lanes[lane.bucket] = replace(lane, packing=packing, shares=shares)
            selections[lane.bucket] = config.selection(number)
    skipped = config.recipe.sources[place].skipped
    return _Guess(lanes, selections, config.sources[place].table, skipped.digest if skipped else None)


def _one_lane(selection: Selection, table: Table | None) -> _Guess:
    shard_ends = np.array([selection.count]) if table is None else selection.count_below(table.shard_ends)
    return _Guess({"": Lane(0, "", selection.count, shard_ends)}, {"": selection}, table)


def _unfiltered(facts: SourceFacts) -> Selection | None:
    """The rows that a source had, if its digest shows that it had no filter."""
    held_out = facts.held_out
    if held_out and held_out.split.by is not None:  # the sides are those of values in its files
        return None
    stored_rows = held_out.stored_rows if held_out else facts.rows
    kept = keep_all(stored_rows)
    selection = kept.selection
    if held_out:
        selection, _ = split_rows(subsampled(selection, held_out.subsample), held_out.split)
    is_proven = facts.content and facts.content.selection == selection_digest_of(stored_rows, kept, selection)
    return selection if is_proven else None


def _with_skipped(guess: _Guess, facts: SourceFacts) -> _Guess | None:
    """The lanes with the `skip_rows` that they had, if those are known."""
    skipped = facts.skipped
    if guess.skipped == (skipped.digest if skipped else None):
        return guess
    listed = () if skipped is None else skipped.rows
    if listed is None:
        return None
    rows = np.array(listed, np.int64)
    lanes = {}
    for bucket, selection in guess.selections.items():
        lanes[bucket] = replace(guess.lanes[bucket], skipped=selection.count_below(rows[selection.contains(rows)]))
    return replace(guess, lanes=lanes)
