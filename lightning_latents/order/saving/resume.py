"""Carry a saved state over to the data and settings of the run that loads it."""

from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import count
from typing import Literal

import numpy as np

from lightning_latents.errors import LatentsError
from lightning_latents.order.quotas import grouping_at, new_stretch, restarted
from lightning_latents.order.recipe import Layout, Recipe, Settings, SourceFacts
from lightning_latents.order.saving.changes import Matches, has_grown, list_changes, match_sources
from lightning_latents.order.saving.state import AddedWeight, Extent, LaneState, OpenPass, State
from lightning_latents.order.steering.edits import pace_edits, reweighted_sources
from lightning_latents.order.steering.history import in_new_era
from lightning_latents.order.steering.pace import pace_of
from lightning_latents.order.steering.stages import may_have_turned, refuse_zero_weights, shares, weights_at

OnDataChange = Literal["error", "continue", "restart"]


@dataclass(frozen=True)
class Resumed:
    """The state to go on from, and how the data and the settings differ from what was saved."""

    state: State
    changes: tuple[str, ...]


def resume(saved: State, recipe: Recipe, layout: Layout, on_data_change: OnDataChange) -> Resumed:
    pace = pace_of(recipe, layout)
    matches = match_sources(saved.sources, recipe.sources)
    data_changes = tuple(list_changes(saved, recipe, matches))
    changes = (*data_changes, *pace_edits(saved, pace, layout.sizes_are_global))
    if changes and on_data_change == "error":
        raise LatentsError(
            "The data differs from what the checkpoint was trained on:",
            *(f"  - {change}" for change in changes),
            "Restore it, or set on_data_change='continue' (kept sources carry on, new ones start) or "
            "on_data_change='restart' (the data starts afresh). Both keep the optimizer and the step.",
        )

    keys = _source_keys(saved, recipe, matches)
    state = replace(
        saved,
        settings=recipe.settings,
        sources=recipe.sources if data_changes else _with_saved_proportions(saved, recipe, matches),
        keys=keys,
        next_key=max(saved.next_key, max(keys) + 1),
        lanes=_carry_lanes_over(saved, recipe, keys),
        pace=pace,
        added=_kept_stages(saved, recipe, matches),
    )
    if state.added:
        refuse_zero_weights(state.sources, [state.added_to(key) for key in keys])
    if saved.pace is None:
        state = replace(state, epoch_steps=-(-saved.position // pace.batch_size_at(0)))

    if changes and on_data_change == "restart":
        state = replace(restarted(state), epoch=saved.epoch)
    elif data_changes or _is_regrouped(saved, state):
        state = new_stretch(state)
    elif not changes and _has_same_past(saved, state, matches):
        return Resumed(state, changes)
    return Resumed(in_new_era(state, saved), changes)


def _is_regrouped(saved: State, state: State) -> bool:
    """Whether the buckets' steps have other sizes now, for another reason than a stage that begins here."""
    old = saved.pace
    if old is not None and not old.has_same_buckets(state.known_pace):
        return True
    if saved.grouping == grouping_at(state, saved.step):
        return False
    return saved.grouping != grouping_at(state, max((saved.step or 0) - 1, 0))


def _has_same_past(saved: State, state: State, matches: Matches) -> bool:
    """Whether the settings that may change without a word would have given the steps that have passed."""
    old = saved.pace
    new = state.known_pace
    if old is None or old.drop_last != new.drop_last:
        return False
    now = saved.step or 0
    if may_have_turned(saved) and _stage_of(saved) != _stage_of(state):
        return False
    same_rows = all(saved.sources[then].skipped == state.sources[place].skipped for place, then in matches.items())
    return same_rows and old.batch_sizes_before(now) == new.batch_sizes_before(now)


def _stage_of(state: State) -> tuple[int, dict[int, Fraction]]:
    """The global batch size of its step, and each source's share by its key."""
    step = state.step or 0
    by_key = dict(zip(state.keys, shares(weights_at(state, step)) or (), strict=False))
    return state.known_pace.batch_size_at(step), by_key


def _with_saved_proportions(saved: State, recipe: Recipe, matches: Matches) -> tuple[SourceFacts, ...]:
    """The same proportions may be rounded in another way, which could move a row to another step."""
    olds = [saved.sources[matches[now]] for now in range(len(recipe.sources))]
    old_shares = shares([source.weight for source in olds])
    if old_shares is None or any(source.schedule for source in (*olds, *recipe.sources)):
        return recipe.sources
    total = sum(source.weight or 0 for source in recipe.sources)
    pairs = zip(recipe.sources, old_shares, strict=True)
    return tuple(replace(source, weight=share * total) for source, share in pairs)


def _kept_stages(saved: State, recipe: Recipe, matches: Matches) -> tuple[AddedWeight, ...]:
    """What `set_weights` has added. A weight that was edited since wins over it."""
    if not saved.added:
        return ()
    edited = dict(reweighted_sources(saved, recipe, matches))
    kept = {saved.keys[then] for now, then in matches.items() if now not in edited}
    return tuple(stage for stage in saved.added if stage.source in kept)


def _source_keys(saved: State, recipe: Recipe, matches: Matches) -> tuple[int, ...]:
    new_keys = count(saved.next_key)
    return tuple(saved.keys[matches[now]] if now in matches else next(new_keys) for now in range(len(recipe.sources)))


def _carry_lanes_over(saved: State, recipe: Recipe, keys: tuple[int, ...]) -> tuple[LaneState, ...]:
    """A lane goes on if it has the same source, bucket and row count, but for appended rows. Any other starts at 0."""
    known = {(lane.source, lane.bucket, lane.rows): lane for lane in saved.lanes}
    old_sources = dict(zip(saved.keys, saved.sources, strict=True))
    old_shards = list(map(_shards_before_growth, map(old_sources.get, keys), recipe.sources))
    lanes = []
    for lane in recipe.lanes:
        source = recipe.sources[lane.source]
        identity = (keys[lane.source], lane.bucket, lane.items)
        shards = old_shards[lane.source]
        old_rows = int(np.asarray(lane.shard_ends)[shards - 1]) if shards else lane.items
        kept = known.get((keys[lane.source], lane.bucket, old_rows))
        if kept:
            kept = _keep_pass(kept, saved.settings, recipe.settings)
            if old_rows < lane.items:
                kept = _grown(kept, lane.items, shards, old_sources[kept.source], recipe.settings)
            lanes.append(_with_repeats(kept, old_sources[kept.source], source))
        else:
            quota = 0 if source.repeats == 1 else source.epoch_items(lane.items)
            lanes.append(LaneState(*identity, start=0, quota=quota, count=0))
    return tuple(lanes)


def _shards_before_growth(old: SourceFacts | None, new: SourceFacts) -> int:
    """It is 0 for a source that has not grown."""
    if old and old.content and old.content.shards and has_grown(old, new):
        return old.content.shards[0]
    return 0


def _grown(lane: LaneState, rows: int, old_shards: int, source: SourceFacts, settings: Settings) -> LaneState:
    """At the same place of the same pass, which the new rows now end. Earlier passes count as if they had had them."""
    passes, place = divmod(lane.count, lane.rows)
    shift = passes * (rows - lane.rows)
    open_pass = None
    if place:
        begun = OpenPass(0, settings.seed, settings.shuffle)
        if lane.open_pass and lane.count < lane.open_pass.end:
            begun = lane.open_pass
        open_pass = replace(begun, end=(passes + 1) * rows, earlier=(*begun.earlier, Extent(lane.rows, old_shards)))
    more = 0 if source.repeats == 1 else source.epoch_items(rows) - source.epoch_items(lane.rows)
    return replace(
        lane,
        rows=rows,
        start=lane.start + shift,
        quota=lane.quota + more,
        count=lane.count + shift,
        open_pass=open_pass,
        passed_over=lane.passed_over + shift,
    )


def _with_repeats(lane: LaneState, old: SourceFacts, new: SourceFacts) -> LaneState:
    """The epoch under way gains or loses what a whole one would."""
    if old.repeats == new.repeats:
        return lane
    quota = lane.quota + new.epoch_items(lane.rows) - old.epoch_items(lane.rows)
    return replace(lane, quota=max(quota, lane.count - lane.start))


def _keep_pass(lane: LaneState, old: Settings, new: Settings) -> LaneState:
    """Let a pass that is under way end in the order in which it began."""
    if lane.open_pass and lane.count < lane.open_pass.end:
        return lane
    left_of_pass = -lane.count % lane.rows
    if (old.seed, old.shuffle) == (new.seed, new.shuffle) or not left_of_pass:
        return lane
    return replace(lane, open_pass=OpenPass(lane.count + left_of_pass, old.seed, old.shuffle))
