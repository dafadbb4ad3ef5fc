"""Find a run's earlier steps again, from the history in its state."""

from collections.abc import Iterator
from dataclasses import replace

from lightning_latents.order.plans.training import TrainingPlan
from lightning_latents.order.recipe import Layout, Recipe
from lightning_latents.order.saving.state import Era


def replay(era: Era, recipe: Recipe, layout: Layout) -> Iterator[tuple[TrainingPlan, int]]:
    """An era's epochs without end: the plan of each, and how many of its steps the loop took.

    `recipe` has the sources and the lanes of `era.start`, in their order. The era ends where the next one starts.
    """
    state = era.start
    while True:
        plan = TrainingPlan(recipe, state, layout)
        steps = plan.steps
        for cut in era.cuts:
            if cut.first_epoch <= state.epoch <= cut.last_epoch:
                steps = cut.steps - state.epoch_steps
        yield plan, steps
        state = replace(plan.leave(steps * layout.accumulate, state.epoch + 1), history=())
