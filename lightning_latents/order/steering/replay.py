"""Find a run's earlier steps again, from the history in its state, or its later ones."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from lightning_latents.order.plans.training import TrainingPlan
from lightning_latents.order.quotas import at_epoch
from lightning_latents.order.recipe import Layout, Recipe
from lightning_latents.order.saving.state import Era, State
from lightning_latents.order.steering.stages import Turns

Limit = int | float | None  # of an epoch's batches: their number or their share, as in `limit_train_batches`


@dataclass(frozen=True)
class Leg:
    """Consecutive epochs of which the loop took equally many steps. If there are several, no weight changes in them."""

    plan: TrainingPlan  # of the first, which may be only the rest of an epoch
    steps: int  # of each
    epochs: int = 1

    @property
    def first_step(self) -> int:
        return self.plan.state.step or 0

    @property
    def stop(self) -> int:
        """The step after its last."""
        return self.first_step + self.steps * self.epochs

    def epoch(self, number: int) -> "Leg":
        """One of its epochs, counted from 0."""
        plan = self.plan
        return Leg(TrainingPlan(plan.recipe, self.state_after(number), plan.layout) if number else plan, self.steps)

    def state_after(self, epochs: int) -> State:
        """The start of the epoch that follows so many whole ones. Its lanes' `passed_over` says nothing."""
        first = self.plan.state
        return replace(at_epoch(first, first.epoch + epochs), step=first.step_after(epochs * self.steps))


def replay(era: Era, recipe: Recipe, layout: Layout, limit: Limit = None) -> Iterator[tuple[TrainingPlan, int]]:
    """An era's epochs without end: the plan of each, and how many of its steps the loop took.

    `recipe` has the sources and the lanes of `era.start`, in their order. The era ends where the next one starts.
    """
    state = era.start
    while True:
        plan = TrainingPlan(recipe, state, layout)
        allowed = -(-batches_within(plan, limit) // layout.accumulate)
        steps = max(allowed - state.epoch_steps, 0)
        for cut in era.cuts:
            if cut.first_epoch <= state.epoch <= cut.last_epoch:
                steps = cut.steps - state.epoch_steps
        yield plan, steps
        state = replace(plan.leave(steps * layout.accumulate, state.epoch + 1), history=())


def legs(era: Era, recipe: Recipe, layout: Layout, stop: int, limit: Limit = None) -> Iterator[Leg]:
    """What `replay` gives before the step `stop`, at a cost that grows with the turns and not with the epochs."""
    epochs = replay(era, recipe, layout, limit)
    is_first = True  # an era may begin within an epoch, or within its lanes' passes
    step = era.start.step or 0
    while step < stop:
        plan, steps = next(epochs)
        leg = Leg(plan, min(steps, stop - step))
        if steps and not is_first:
            leg = replace(leg, epochs=_equal_epochs(leg, era, stop, limit))
        yield leg
        if leg.epochs > 1:
            epochs = replay(Era(leg.state_after(leg.epochs), era.cuts), recipe, layout, limit)
        is_first = False
        step = leg.stop


def batches_within(plan: TrainingPlan, limit: Limit) -> int:
    """The batches that a limit leaves of a plan's whole epoch."""
    if limit is None:
        return plan.epoch_length
    return min(limit if isinstance(limit, int) else int(plan.epoch_length * limit), plan.epoch_length)


def _equal_epochs(first: Leg, era: Era, stop: int, limit: Limit) -> int:
    """How many epochs are like this one, with itself: those before the next turn, or the start or end of a cut."""
    state = first.plan.state
    bounds = [(stop - first.first_step) // first.steps]
    turn = Turns(state).after(first.first_step - 1)
    if turn is not None:
        # A share of an epoch depends on all of it, even on the steps that are not taken.
        reach = first.plan.steps if isinstance(limit, float) else first.steps
        bounds.append((turn - first.first_step - reach) // first.steps + 1)
    for cut in era.cuts:
        bounds += [edge - state.epoch for edge in (cut.first_epoch, cut.last_epoch + 1) if edge > state.epoch]
    return max(min(bounds), 1)
