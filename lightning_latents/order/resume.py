"""Carry a saved state over to the data and settings of the run that loads it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields, replace
from typing import Literal

from lightning_latents.errors import LatentsError
from lightning_latents.order.quotas import first_state, grouping, new_stretch
from lightning_latents.order.recipe import Layout, Recipe, Settings, SourceFacts
from lightning_latents.order.state import LaneState, OpenPass, State

OnDataChange = Literal["error", "continue", "restart"]

# From the surest match to the loosest. The first tells apart two sources with the same content.
_IDENTITIES: tuple[Callable[[SourceFacts], object], ...] = (
    lambda source: (source.fingerprint, source.name),
    lambda source: source.fingerprint,
    lambda source: (source.name, source.rows),
)


@dataclass(frozen=True)
class Resumed:
    state: State
    changes: tuple[str, ...]


def resume(saved: State, recipe: Recipe, layout: Layout, on_data_change: OnDataChange) -> Resumed:
    matches = _match(saved, recipe)
    new_keys = iter(range(saved.next_key, saved.next_key + len(recipe.sources)))
    keys = tuple(saved.keys[matches[now]] if now in matches else next(new_keys) for now in range(len(recipe.sources)))
    next_key = max(saved.next_key, max(keys) + 1)
    changes = tuple(_changes(saved, recipe, matches, keys))

    if changes and on_data_change == "error":
        raise LatentsError(
            "The data differs from what the checkpoint was trained on:",
            *(f"  - {change}" for change in changes),
            "Restore it, or set on_data_change='continue' (kept sources carry on, new ones start) or "
            "on_data_change='restart' (the data starts afresh). Both keep the optimizer and the step.",
        )
    if changes and on_data_change == "restart":
        return Resumed(replace(first_state(recipe, layout, keys), epoch=saved.epoch, next_key=next_key), changes)

    kept = {
        (lane.source, lane.bucket, lane.rows): _keep_pass(lane, saved.settings, recipe.settings) for lane in saved.lanes
    }
    identities = [(keys[lane.source], lane.bucket, lane.rows) for lane in recipe.lanes]
    lanes = tuple(kept.get(identity) or LaneState(*identity, 0, 0, 0) for identity in identities)
    state = replace(saved, settings=recipe.settings, sources=recipe.sources, keys=keys, next_key=next_key, lanes=lanes)
    is_same_stretch = not changes and state.grouping == grouping(recipe, layout)
    return Resumed(state if is_same_stretch else new_stretch(state, recipe, layout), changes)


def _match(saved: State, recipe: Recipe) -> dict[int, int]:
    """Place in today's list of sources -> place in the saved list."""
    matches: dict[int, int] = {}
    for identity in _IDENTITIES:
        unmatched: dict[object, list[int]] = {}
        taken = set(matches.values())
        for then, source in enumerate(saved.sources):
            if then not in taken:
                unmatched.setdefault(identity(source), []).append(then)
        for now, source in enumerate(recipe.sources):
            if now not in matches and (candidates := unmatched.get(identity(source))):
                matches[now] = candidates.pop(0)
    return matches


def _changes(saved: State, recipe: Recipe, matches: dict[int, int], keys: tuple[int, ...]) -> Iterator[str]:
    for setting in fields(Settings):
        old, new = getattr(saved.settings, setting.name), getattr(recipe.settings, setting.name)
        if old != new:
            yield f"{setting.name} was {old!r} and is now {new!r}"

    dropped = [source for then, source in enumerate(saved.sources) if then not in matches.values()]
    for now, source in enumerate(recipe.sources):
        if now in matches:
            yield from _source_changes(saved.sources[matches[now]], source)
            old_buckets = {(lane.bucket, lane.rows) for lane in saved.lanes if lane.source == keys[now]}
            new_buckets = {(lane.bucket, lane.rows) for lane in recipe.lanes if lane.source == now}
            if old_buckets != new_buckets and saved.settings.bucket_by == recipe.settings.bucket_by:
                yield f"source {source.name!r} has other buckets ({len(old_buckets)} then, {len(new_buckets)} now)"
        elif namesake := next((other for other in dropped if other.name == source.name), None):
            dropped.remove(namesake)
            yield f"source {source.name!r} had {namesake.rows:,} rows and now has {source.rows:,}, so it counts as new"
        else:
            yield f"source {source.name!r} ({source.rows:,} rows) is new"
    for source in dropped:
        yield f"source {source.name!r} ({source.rows:,} rows) is gone"


def _source_changes(old: SourceFacts, new: SourceFacts) -> Iterator[str]:
    if old.fingerprint != new.fingerprint:
        yield (
            f"source {new.name!r} has other content or another selection "
            f"(fingerprint {old.fingerprint} then, {new.fingerprint} now)"
        )
    if old.weight != new.weight:
        then, now = ("no weight" if item.weight is None else f"weight {float(item.weight):g}" for item in (old, new))
        yield f"source {new.name!r} had {then} and now has {now}"


def _keep_pass(lane: LaneState, old: Settings, new: Settings) -> LaneState:
    """Let a pass that is under way end in the order in which it began."""
    if lane.open_pass and lane.count < lane.open_pass.end:
        return lane
    if (old.seed, old.shuffle) == (new.seed, new.shuffle) or lane.count % lane.rows == 0:
        return lane
    return replace(lane, open_pass=OpenPass(lane.count + -lane.count % lane.rows, old.seed, old.shuffle))
