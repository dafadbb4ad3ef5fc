"""Edits to a run's course: which of them would change the past, and weights that are set while it runs."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Any, cast

from lightning_latents.config.values import number
from lightning_latents.errors import LatentsError, suggest
from lightning_latents.order.quotas import new_stretch
from lightning_latents.order.recipe import Recipe, Stages
from lightning_latents.order.saving.state import AddedWeight, State
from lightning_latents.order.steering.history import in_new_era
from lightning_latents.order.steering.pace import Pace
from lightning_latents.order.steering.stages import (
    may_have_turned,
    refuse_zero_weights,
    shares,
    weight_at,
    weight_changes,
)
from lightning_latents.order.steering.weights import exact

# Weights that were divided by their sum, as floats, are still in the same proportions.
_WEIGHT_TOLERANCE = Fraction(1, 10**6)


def weights_by_place(recipe: Recipe, weights: Mapping[str, float]) -> dict[int, Fraction]:
    """The argument of `set_weights`, checked, with each source's place for its name."""
    if not isinstance(weights, Mapping):
        raise LatentsError(f"set_weights needs a mapping from names of sources to weights, not {weights!r}.")
    if recipe.sources[0].weight is None:
        raise LatentsError("set_weights changes a mixture's weights, but the sources have none. Give each a weight.")
    names = [source.name for source in recipe.sources]
    by_place = {}
    for name, weight in weights.items():
        if name not in names:
            raise LatentsError(f"set_weights names {name!r}, which is no source. {suggest(str(name), names)}")
        if names.count(name) > 1:
            raise LatentsError(f"set_weights names {name!r}, as several sources are called. Give each a name=.")
        is_scalar_array = getattr(weight, "shape", None) == ()  # as a metric that was reduced over the ranks is
        value = cast(Any, weight).item() if is_scalar_array else weight
        by_place[names.index(name)] = exact(number(f"The weight of {name!r}", value, zero=True))
    return by_place


def with_weights(state: State, weights: Mapping[int, Fraction], step: int, next_step: int) -> State:
    """Add a stage for the sources at these places. `next_step` is the first step of which no batch has been taken."""
    stages = {AddedWeight(step, state.keys[place], weight) for place, weight in weights.items()}
    stages -= set(state.added)  # a callback may say the same again after a resume
    if not stages:
        return state
    if step < next_step:
        raise LatentsError(f"set_weights cannot change step {step:,}, which has passed. The next is {next_step:,}.")
    replaced = {(stage.step, stage.source) for stage in stages}
    kept = [stage for stage in state.added if (stage.step, stage.source) not in replaced]
    edited = replace(state, added=tuple(sorted([*kept, *stages])))
    if not all(weights.values()):
        refuse_zero_weights(edited.sources, [edited.added_to(key) for key in edited.keys])
    if step > state.stage:
        return in_new_era(edited, state) if step == state.step and may_have_turned(state) else edited
    # The stretch was shared out by the weights of this very step.
    return in_new_era(new_stretch(edited), state)


def reweighted_sources(saved: State, recipe: Recipe, matches: Mapping[int, int]) -> Iterator[tuple[int, str]]:
    """The places of today's sources whose weight differs at a step that has passed, each with how it does."""
    olds = [saved.sources[then] for then in matches.values()]
    news = [recipe.sources[now] for now in matches]
    if [(old.weight, old.schedule) for old in olds] == [(new.weight, new.schedule) for new in news]:
        return
    added = [saved.added_to(saved.keys[then]) for then in matches.values()]
    first_to_come = max(saved.step or 0, saved.stage + 1)
    for step in weight_changes([*olds, *news], saved.added):
        if step >= first_to_come:
            return
        before = [weight_at(old, own, step) for old, own in zip(olds, added, strict=True)]
        after = [weight_at(new, own, step) for new, own in zip(news, added, strict=True)]
        if _have_same_proportions(before, after):
            continue
        has_schedule = any(source.schedule for source in [*olds, *news])
        when = f" at step {step:,}, which has passed," if has_schedule else ""
        for now, old_weight, new_weight in zip(matches, before, after, strict=True):
            if old_weight != new_weight:
                yield now, f"had {_weight(old_weight)}{when} and now has {_weight(new_weight)}"
        return


def pace_edits(saved: State, pace: Pace, sizes_are_global: bool) -> Iterator[str]:
    """Each edit to a skip or a batch size whose step has passed, as a part of a sentence."""
    now = saved.step or 0
    old = saved.pace
    old_skips = {} if old is None else old.skip_steps
    for step in sorted({*old_skips, *pace.skip_steps}):
        before = old_skips.get(step, 0)
        after = pace.skip_steps.get(step, 0)
        is_too_late = before != after if step < now else step == now and after < saved.skipped
        if is_too_late:
            yield (
                f"skip_steps had {before} at step {step:,}, which has passed, and now has {after}. To change it, "
                "resume from a checkpoint before that step"
            )

    # A plain size says nothing about the past, so it may change at any resume.
    if old is None or len(pace.batch_sizes) == 1 or not now:
        return
    passed = old.batch_sizes_before(now)
    is_on_other_cluster = not sizes_are_global and _is_scaled(old.batch_sizes, pace.batch_sizes, now)
    if passed != pace.batch_sizes_before(now) and not is_on_other_cluster:
        yield (
            f"the global batch size of the steps that have passed was {dict(passed)} and is now "
            f"{dict(pace.batch_sizes_before(now))}. Only stages from step {now:,} on can change"
        )


def _is_scaled(old: Stages, new: Stages, now: int) -> bool:
    """Whether all the old stages are there with one factor, as on other ranks, and no further one has passed."""
    sizes = dict(new)
    factors = {Fraction(sizes.pop(step, 0), rows) for step, rows in old}
    return len(factors) == 1 and all(step >= now for step in sizes)


def _have_same_proportions(before: Sequence[Fraction | None], after: Sequence[Fraction | None]) -> bool:
    old_shares = shares(before)
    new_shares = shares(after)
    if old_shares is None or new_shares is None:
        return old_shares == new_shares
    return all(abs(old - new) <= _WEIGHT_TOLERANCE * old for old, new in zip(old_shares, new_shares, strict=True))


def _weight(weight: Fraction | None) -> str:
    return "no weight" if weight is None else f"weight {float(weight):.9g}"
