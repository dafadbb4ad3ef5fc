"""Refuse, before a run starts, the settings that would hide rows or leave it without a step."""

from collections import Counter
from dataclasses import replace

from lightning_latents.errors import LatentsError
from lightning_latents.order.plans.stretch import Stretch
from lightning_latents.order.plans.training import TrainingPlan
from lightning_latents.order.quotas import first_state, new_stretch
from lightning_latents.order.recipe import Layout, Recipe
from lightning_latents.order.saving.state import State
from lightning_latents.order.steering.pace import pace_of
from lightning_latents.order.steering.stages import refuse_zero_weights


def whole_epoch(recipe: Recipe, layout: Layout) -> TrainingPlan:
    """The first epoch of a fresh run, checked. Unless the run is steered, every whole epoch has its length."""
    refuse_zero_weights(recipe.sources, [()] * len(recipe.sources))
    _refuse_endless_epoch(recipe)
    state = first_state(recipe, layout)
    for step, size in state.known_pace.batch_sizes:
        if layout.drop_last:
            _refuse_hidden_buckets(recipe, state, step, size)
            _refuse_empty_epoch(recipe, layout, new_stretch(replace(state, step=step)) if step else state)
    return TrainingPlan(recipe, state, layout)


def largest_global_batch(recipe: Recipe, layout: Layout) -> int:
    """The largest that `whole_epoch` admits with `drop_last`. A bucket that fills a size of its own sets no limit."""
    limits = [recipe.epoch_size]
    if recipe.settings.bucket_by is not None and recipe.is_single_pass:
        pace = pace_of(recipe, layout)
        for name, items in _items_by_bucket(recipe).items():
            if pace.part_rows(name, recipe.epoch_size) > items:
                limits.append(items * pace.per_step)
    return min(limits)


def _refuse_endless_epoch(recipe: Recipe) -> None:
    if recipe.epoch_size >= 2**63:
        raise LatentsError(f"An epoch has more {_unit(recipe)} than 64 bits can count. Lower epoch_size or repeats.")


def _refuse_hidden_buckets(recipe: Recipe, state: State, step: int, size: int) -> None:
    if recipe.settings.bucket_by is None or not recipe.is_single_pass:
        return
    pace = state.known_pace
    items = _items_by_bucket(recipe)
    needed = {name: pace.part_rows(name, size) for name in items}
    hidden = [name for name, count in items.items() if count < needed[name]]
    if not hidden:
        return
    unit = _unit(recipe)
    if all(needed[name] == size for name in hidden):
        bound = f"the global batch of {size} {unit}"
        listed = [f"{name} ({items[name]} {unit})" for name in hidden]
    else:
        bound = "their share of a step"
        listed = [f"{name} ({items[name]} of {needed[name]} {unit})" for name in hidden]
    raise LatentsError(
        f"{len(hidden)} of {len(items)} buckets of {recipe.settings.bucket_by!r} are below {bound}{_from(step)}, so "
        f"drop_last=True would hide them for ever: {', '.join(listed[:8])}. Set drop_last=False, use a smaller batch, "
        "give them smaller steps with Buckets(sizes=) or Buckets(per_step=), or leave those rows out with where=."
    )


def _refuse_empty_epoch(recipe: Recipe, layout: Layout, state: State) -> None:
    stretch = Stretch(state)
    if stretch.steps:
        return
    size = stretch.batch_size
    unit = _unit(recipe)
    raise LatentsError(
        f"An epoch has {recipe.epoch_size} {unit}, less than the global batch of {size}{_from(state.step)} "
        f"({size // layout.batches_per_step} {unit} x {layout.world_size} ranks x {layout.accumulate} accumulated), so "
        "drop_last=True leaves nothing. Set drop_last=False, a smaller batch or a larger epoch_size."
    )


def _items_by_bucket(recipe: Recipe) -> Counter[str]:
    items: Counter[str] = Counter()
    for lane in sorted(recipe.lanes, key=lambda lane: lane.bucket):
        items[lane.bucket] += recipe.sources[lane.source].epoch_items(lane.items)
    return items


def _unit(recipe: Recipe) -> str:
    return "rows" if recipe.settings.pack is None else "packs"


def _from(step: int | None) -> str:
    return f" from step {step:,} on" if step else ""
