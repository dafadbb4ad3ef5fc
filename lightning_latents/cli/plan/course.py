"""Count what a run will serve, from the sizes of its epochs and stages. No row is planned."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from lightning_latents.order.plans.training import TrainingPlan
from lightning_latents.order.recipe import Recipe
from lightning_latents.order.saving.state import State
from lightning_latents.order.steering.replay import Leg
from lightning_latents.order.steering.stages import Turns

Floats = NDArray[np.float64]

# In a run with more epochs, one stands for several equal ones.
_MOST_COUNTED_EPOCHS = 512


class Course:
    """The items that each source has served by each step, and those that no step gets."""

    def __init__(self, recipe: Recipe, legs: Sequence[Leg]) -> None:
        self._lane_sources = [lane.source for lane in recipe.lanes]
        self._lane_buckets = np.unique([lane.bucket for lane in recipe.lanes], return_inverse=True)[1]
        self._turns = Turns(legs[0].plan.state).steps
        self.steps = legs[-1].stop
        self.epochs = sum(leg.epochs for leg in legs)
        self.is_exact = True  # or else the sources' parts of what equal epochs leave out are estimated
        self.dropped: Counter[str] = Counter()  # by `drop_last`, for each bucket
        self.skipped = 0  # by `skip_steps`
        self.marks = [0]  # the steps at which the items were counted
        self._served = [np.zeros(len(recipe.sources))]

        group_size = -(-self.epochs // _MOST_COUNTED_EPOCHS)
        for leg in legs:
            for group in _in_groups(leg, group_size):
                self._add(group)

    def served_by(self, steps: Sequence[int]) -> Floats:
        """A line for each step, with each source's items before it. It is interpolated between stages and epochs."""
        return np.stack([np.interp(steps, self.marks, column) for column in np.transpose(self._served)], axis=1)

    def _add(self, leg: Leg) -> None:
        plan = leg.plan
        self._count_left_out(leg)
        before = self._served[-1]
        if leg.epochs > 1:
            self.is_exact = False
            self._mark(leg.stop, before, self._estimate(leg))
        elif leg.steps:
            for step in [*(turn for turn in self._turns if leg.first_step < turn < leg.stop), leg.stop]:
                self._mark(step, before, _served_in(plan, step - leg.first_step))

    def _count_left_out(self, leg: Leg) -> None:
        plan = leg.plan
        if leg.steps < plan.steps:  # the loop never gets to the tail
            self.skipped += _passed_over(plan.state_after(leg.steps * plan.layout.accumulate), plan.state)
            return
        dropped = plan.dropped_rows
        self.dropped.update({bucket: items * leg.epochs for bucket, items in dropped.items()})
        self.skipped += _passed_over(plan.leave(len(plan), plan.state.epoch + 1), plan.state) - sum(dropped.values())

    def _estimate(self, leg: Leg) -> Floats:
        """Each lane's quotas are exact. Its bucket is taken to serve the same part of them as in the first epoch."""
        first_served = _served_in(leg.plan, leg.steps)
        lanes = leg.plan.state.lanes
        later = leg.state_after(leg.epochs).lanes
        quotas = np.array([new.count - old.count for new, old in zip(later, lanes, strict=True)], float)
        buckets = self._lane_buckets
        parts = np.bincount(buckets, first_served) / np.bincount(buckets, [lane.quota for lane in lanes]).clip(1)
        # A bucket that the first epoch does not reach loses as much as the others.
        overall = first_served.sum() / sum(lane.quota for lane in lanes)
        return np.asarray(quotas * np.where(parts > 0, parts, overall)[buckets])

    def _mark(self, step: int, before: Floats, by_lane: Floats) -> None:
        self.marks.append(step)
        self._served.append(before + np.bincount(self._lane_sources, by_lane, len(before)))


def _in_groups(leg: Leg, size: int) -> Iterator[Leg]:
    """A leg, cut into some of at most so many epochs."""
    for first, stop in pairwise([*range(0, leg.epochs, size), leg.epochs]):
        yield replace(leg.epoch(first), epochs=stop - first)


def _served_in(plan: TrainingPlan, steps: int) -> Floats:
    """Each lane's items in a plan's first steps."""
    pairs = zip(plan.state.lanes, plan.state_after(steps * plan.layout.accumulate).lanes, strict=True)
    return np.array([new.count - new.passed_over - old.count + old.passed_over for old, new in pairs], float)


def _passed_over(later: State, earlier: State) -> int:
    return sum(lane.passed_over for lane in later.lanes) - sum(lane.passed_over for lane in earlier.lanes)
