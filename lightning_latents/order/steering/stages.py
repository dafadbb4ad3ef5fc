"""The steps at which a run changes course, and the weights that hold at a step."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import replace
from fractions import Fraction
from itertools import chain

from lightning_latents.errors import LatentsError
from lightning_latents.order.recipe import SourceFacts
from lightning_latents.order.saving.state import AddedWeight, State


def weight_at(source: SourceFacts, added: Sequence[AddedWeight], step: int) -> Fraction | None:
    """`added` are the source's own, in the order of their steps. Each holds until the next, or the next knot."""
    schedule = source.schedule
    since = 0 if schedule is None else schedule.knots[schedule.knot_before(step)][0]
    begun = bisect_right(added, step, key=lambda stage: stage.step)
    if begun and added[begun - 1].step >= since:
        return added[begun - 1].weight
    return source.weight if schedule is None else schedule.at(step)


def weights_at(state: State, step: int) -> list[Fraction | None]:
    """The weight of each of the state's sources."""
    pairs = zip(state.keys, state.sources, strict=True)
    return [weight_at(source, state.added_to(key), step) for key, source in pairs]


def shares(weights: Sequence[Fraction | None]) -> list[Fraction] | None:
    """Each weight as a share of their sum, or None for sources without weights."""
    given = [weight for weight in weights if weight is not None]
    if not given:
        return None
    total = sum(given) or 1
    return [weight / total for weight in given]


def weight_changes(sources: Iterable[SourceFacts], added: Iterable[AddedWeight]) -> list[int]:
    """The steps at which a weight may change, from 0 on."""
    steps = {0, *(stage.step for stage in added)}
    for source in sources:
        if source.schedule:
            steps.update(source.schedule.changes)
    return sorted(steps)


class Turns:
    """The steps before which something happens: a weight or the batch size changes, or rows are passed over."""

    def __init__(self, state: State) -> None:
        pace = state.known_pace
        steps = {*weight_changes(state.sources, state.added), *pace.skip_steps, *dict(pace.batch_sizes)}
        self.steps = sorted(steps)

    def after(self, step: int) -> int | None:
        place = bisect_right(self.steps, step)
        return self.steps[place] if place < len(self.steps) else None


def may_have_turned(state: State) -> bool:
    """Whether the stage or the skip of its step may have acted already, by ending the epoch before."""
    step = state.step or 0
    return state.epoch > 0 and not state.epoch_steps and step in Turns(state).steps


def is_steered(state: State) -> bool:
    """Whether the run's course depends on its step, so that its epochs may differ in length."""
    return len(Turns(state).steps) > 1 or bool(state.known_pace.skip_steps)


def with_steady_weights(state: State) -> State:
    """The same place in a run whose weights stay those of step 0."""
    sources = tuple(replace(source, schedule=None) for source in state.sources)
    return replace(state, sources=sources, added=())


def unsteered(start: State) -> State:
    """The start of a run that keeps its first weights and batch size, and skips nothing."""
    pace = replace(start.known_pace, batch_sizes=start.known_pace.batch_sizes[:1], skip_steps={})
    return replace(with_steady_weights(start), pace=pace)


def refuse_zero_weights(sources: Sequence[SourceFacts], added: Sequence[Sequence[AddedWeight]]) -> None:
    """Raise if there is a step at which no source could give a row. `added` has each source's own."""
    if sources[0].weight is None:
        return
    for step in weight_changes(sources, chain.from_iterable(added)):
        if not any(weight_at(source, own, step) for source, own in zip(sources, added, strict=True)):
            raise LatentsError(f"Every source has weight 0 at step {step:,}. Give at least one a weight above 0 there.")
