"""Carry a saved state over to the data and settings of the run that loads it."""

from dataclasses import dataclass, replace
from itertools import count
from typing import Literal

from lightning_latents.errors import LatentsError
from lightning_latents.order.quotas import first_state, grouping, new_stretch
from lightning_latents.order.recipe import Layout, Recipe, Settings
from lightning_latents.order.saving.changes import Matches, list_changes, match_sources
from lightning_latents.order.saving.state import LaneState, OpenPass, State

OnDataChange = Literal["error", "continue", "restart"]


@dataclass(frozen=True)
class Resumed:
    """The state to go on from, and how the data and the settings differ from what was saved."""

    state: State
    changes: tuple[str, ...]


def resume(saved: State, recipe: Recipe, layout: Layout, on_data_change: OnDataChange) -> Resumed:
    matches = match_sources(saved.sources, recipe.sources)
    changes = tuple(list_changes(saved, recipe, matches))
    if changes and on_data_change == "error":
        raise LatentsError(
            "The data differs from what the checkpoint was trained on:",
            *(f"  - {change}" for change in changes),
            "Restore it, or set on_data_change='continue' (kept sources carry on, new ones start) or "
            "on_data_change='restart' (the data starts afresh). Both keep the optimizer and the step.",
        )

    keys = _source_keys(saved, recipe, matches)
    next_key = max(saved.next_key, max(keys) + 1)
    if changes and on_data_change == "restart":
        fresh = first_state(recipe, layout, keys)
        return Resumed(replace(fresh, epoch=saved.epoch, step=saved.step, next_key=next_key), changes)

    sources = recipe.sources
    if not changes:
        # The same proportions may be rounded in another way, which could move a row to another step.
        weights = [saved.sources[matches[now]].weight for now in range(len(sources))]
        sources = tuple(replace(source, weight=weight) for source, weight in zip(sources, weights, strict=True))
    lanes = _carry_lanes_over(saved, recipe, keys)
    state = replace(saved, settings=recipe.settings, sources=sources, keys=keys, next_key=next_key, lanes=lanes)
    if changes or state.grouping != grouping(recipe, layout):
        state = new_stretch(state, recipe, layout)
    return Resumed(state, changes)


def _source_keys(saved: State, recipe: Recipe, matches: Matches) -> tuple[int, ...]:
    new_keys = count(saved.next_key)
    return tuple(saved.keys[matches[now]] if now in matches else next(new_keys) for now in range(len(recipe.sources)))


def _carry_lanes_over(saved: State, recipe: Recipe, keys: tuple[int, ...]) -> tuple[LaneState, ...]:
    """A lane goes on where it was if it has the same source, bucket and row count. Any other starts at 0."""
    known = {(lane.source, lane.bucket, lane.rows): lane for lane in saved.lanes}
    lanes = []
    for lane in recipe.lanes:
        identity = (keys[lane.source], lane.bucket, lane.rows)
        if identity in known:
            lanes.append(_keep_pass(known[identity], saved.settings, recipe.settings))
        else:
            lanes.append(LaneState(*identity, start=0, quota=0, count=0))
    return tuple(lanes)


def _keep_pass(lane: LaneState, old: Settings, new: Settings) -> LaneState:
    """Let a pass that is under way end in the order in which it began."""
    if lane.open_pass and lane.count < lane.open_pass.end:
        return lane
    left_of_pass = -lane.count % lane.rows
    if (old.seed, old.shuffle) == (new.seed, new.shuffle) or not left_of_pass:
        return lane
    return replace(lane, open_pass=OpenPass(lane.count + left_of_pass, old.seed, old.shuffle))
