"""The rest of a training epoch, from a state, for one rank."""

import copy
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from fractions import Fraction
from functools import partial
from typing import NamedTuple

import numpy as np

from lightning_latents.arrays import Ints
from lightning_latents.lazy import cached_property
from lightning_latents.order.groups import groups
from lightning_latents.order.hashing import Stream, hash_arrays
from lightning_latents.order.plans.contents import Contents
from lightning_latents.order.plans.dealing import Dealer
from lightning_latents.order.plans.plan import Draws, Plan, as_seeds, divide_up, split_evenly
from lightning_latents.order.plans.stretch import Stretch
from lightning_latents.order.quotas import at_epoch, at_stage, first_state
from lightning_latents.order.recipe import Layout, Recipe
from lightning_latents.order.saving.state import State
from lightning_latents.order.steering.edits import with_weights
from lightning_latents.order.steering.history import after_cut, in_new_era
from lightning_latents.order.steering.stages import Turns


class _Course(NamedTuple):
    """The stretches up to an epoch's end."""

    stretches: list[Stretch]
    first_steps: Ints  # of each stretch, and at the end the number of steps
    end: State


class TrainingPlan(Plan):
    """One stretch after another: each lasts until a schedule or a skip changes the course, or the epoch ends.

    At position 16, a global batch of 4 on two ranks gives rank 0 positions 16 and 17, and rank 1 18 and 19.
    Batch 0 is the first batch after `state`, which must have been made or resumed for the layout.
    """

    def __init__(self, recipe: Recipe, state: State, layout: Layout) -> None:
        self.recipe = recipe
        self.state = state
        self.layout = layout
        self.shuffle = recipe.settings.shuffle

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TrainingPlan) and (other.state, other.layout) == (self.state, self.layout)

    def __len__(self) -> int:
        return self._length

    @property
    def steps(self) -> int:
        return int(self._course.first_steps[-1])

    @property
    def epoch_length(self) -> int:
        """The batches of the whole epoch, with those before `state`."""
        return self.state.epoch_steps * self.layout.accumulate + len(self)

    @property
    def repeated_rows(self) -> int:
        if not self.steps:
            return 0
        last = self._course.stretches[-1]
        sizes = last.short_parts()
        cells = self._batches(last, sizes) * self.layout.world_size // self.state.known_pace.per_step
        return int(np.maximum(cells - sizes, 0).sum())

    @property
    def dropped_rows(self) -> dict[str, int]:
        return Stretch(self._course.end).left_over()

    def steps_in(self, batches: int) -> int:
        """The whole steps among the first `batches` batches."""
        if not batches:
            return 0
        return self.steps if batches >= len(self) else batches // self.layout.accumulate

    def state_after(self, batches: int) -> State:
        """The state once the whole steps among the first `batches` batches are done."""
        steps = self.steps_in(batches)
        if not steps:
            return self.state
        stretches, first_steps, _ = self._course
        number = int(np.searchsorted(first_steps, steps)) - 1
        return stretches[number].after(steps - int(first_steps[number]))

    def leave(self, batches: int, epoch: int) -> State:
        """The start of another epoch, for a loop that goes there after so many batches."""
        is_whole = batches >= len(self)
        last = self._course.end if is_whole else self.state_after(batches)
        start = at_epoch(last, epoch)
        if epoch != last.epoch + 1:
            return in_new_era(start, last)
        return start if is_whole else after_cut(start, last.epoch_steps)

    def with_weights(self, weights: Mapping[int, Fraction], step: int | None, taken: int, done: int) -> "TrainingPlan":
        """Add a stage for the sources at these places, by default from the first step after `taken` batches on.

        The new plan begins after the whole steps among `done` batches. If nothing is new, this plan is returned.
        """
        state = self.state_after(done)
        next_step = self.next_step(taken)
        edited = with_weights(state, weights, next_step if step is None else step, next_step)
        return self if edited is state else TrainingPlan(self.recipe, edited, self.layout)

    def next_step(self, taken: int) -> int:
        """The first step of which no batch is among the first `taken`."""
        return (self.state.step or 0) + -(-taken // self.layout.accumulate)

    def batches_before(self, later: "TrainingPlan") -> int:
        """How many of its batches lie before the start of a later plan of the same epoch."""
        return (later.state.epoch_steps - self.state.epoch_steps) * self.layout.accumulate

    def following(self) -> "TrainingPlan":
        return TrainingPlan(self.recipe, self.leave(len(self), self.state.epoch + 1), self.layout)

    def for_rank(self, rank: int) -> "TrainingPlan":
        """The plan of another rank, without the cost of making it anew."""
        plan = copy.copy(self)
        plan.layout = replace(self.layout, rank=rank)
        return plan

    def factory(self) -> Callable[[Recipe], Plan]:
        return partial(TrainingPlan, state=self.state, layout=self.layout)

    def draw(self, batches: Ints) -> Draws:
        steps, micro = np.divmod(batches, self.layout.accumulate)
        return Draws.join([self._draw(stretch, own, micro[members]) for stretch, own, members in self._split(steps)])

    def draw_steps(self, steps: Ints) -> Draws:
        return Draws.join([self._draw_steps(stretch, own) for stretch, own, _ in self._split(steps)])

    def steps_of(self, batches: Ints) -> Ints:
        return batches // self.layout.accumulate

    def steps_with(self, lane: int, index: int, steps: int) -> list[int]:
        """Which of the first `steps` steps have a row, once for each time that it comes. No other row is planned."""
        starts = [own.count for own in self.state.lanes]
        stops = [own.count for own in self.state_after(steps * self.layout.accumulate).lanes]
        found = self._contents.items_with(lane, index, starts, stops)
        numbers = map(self._step_of, found.lanes.tolist(), found.items.tolist())
        return sorted(step for step in numbers if step is not None)

    def row_seeds(self, lanes: Ints, items: Ints, rows: Ints) -> Ints:
        turns = items // self._items_per_seed[lanes]
        return as_seeds(hash_arrays(Stream.ROW, self.recipe.settings.seed, self._source_keys[lanes], rows, turns))

    def substitute(self, lane: int, item: int, key: int) -> int:
        return self._contents.substitute(lane, item, key)

    @cached_property
    def _course(self) -> _Course:
        """Found only when it is needed, since a smooth schedule can give an epoch hundreds of stretches."""
        return _walk(self.state)

    @cached_property
    def _length(self) -> int:
        if not self.steps:
            return 0
        last = self._course.stretches[-1]
        last_step = self.steps - 1 - self._course.first_steps[-2]
        sizes = last.parts(np.array([last_step]), np.array([0])).sizes
        return (self.steps - 1) * self.layout.accumulate + int(self._batches(last, sizes)[0])

    @cached_property
    def _contents(self) -> Contents:
        return Contents(self.recipe, self.state)

    @cached_property
    def _source_keys(self) -> Ints:
        return np.array([lane.source for lane in self.state.lanes])

    @cached_property
    def _items_per_seed(self) -> Ints:
        """A row draws anew in each pass. With weights it may come twice in one, so there each item does."""
        return np.array([1 if lane.shares else lane.items for lane in self.recipe.lanes])

    def _step_of(self, lane: int, item: int) -> int | None:
        """It is None for an item that is passed over."""
        stretches, first_steps, _ = self._course
        number = bisect_right(stretches, item, key=lambda stretch: stretch.state.lanes[lane].count) - 1
        step = None if number < 0 else stretches[number].step_of(lane, item)
        if step is None:
            return None
        step += int(first_steps[number])
        return step if step < first_steps[number + 1] else None

    def _split(self, steps: Ints) -> Iterator[tuple[Stretch, Ints, Ints | slice]]:
        """For each stretch that has some of these rising steps: its own numbers for them, and their places."""
        stretches, first_steps, _ = self._course
        for number, members in groups(np.searchsorted(first_steps, steps, side="right") - 1):
            yield stretches[number], steps[members] - first_steps[number], members

    def _draw(self, stretch: Stretch, steps: Ints, micro: Ints) -> Draws:
        layout = self.layout
        if self.state.known_pace.per_step == 1:
            parts = stretch.parts(steps, np.zeros_like(steps))
            batches = self._batches(stretch, parts.sizes)
            cells = batches * layout.world_size
            cell = layout.rank * batches + micro
        else:
            # Batches that run at the same time get the same part where they can, so that no rank waits for another.
            turns = micro * layout.world_size + layout.rank
            counts = stretch.parts_in(steps)
            places = turns * counts // layout.batches_per_step
            parts = stretch.parts(steps, places)
            first_turns = divide_up(places * layout.batches_per_step, counts)
            cells = divide_up((places + 1) * layout.batches_per_step, counts) - first_turns
            cell = turns - first_turns

        owners, slots, valid, bounds = split_evenly(parts.sizes, cells, cell)
        if layout.world_size > 1:
            slots = Dealer(self.recipe, stretch, self._contents).positions(parts, cells, owners, slots)
        rows = self._contents.rows(*stretch.items(parts.buckets[owners], parts.firsts[owners] + slots))
        return Draws.of(rows, valid, bounds, hash_arrays(Stream.BATCH, stretch.key, parts.buckets, parts.firsts, cell))

    def _draw_steps(self, stretch: Stretch, steps: Ints) -> Draws:
        steps_of_parts, places, _, part_bounds = split_evenly(stretch.parts_in(steps), 1, 0)
        parts = stretch.parts(steps[steps_of_parts], places)
        owners, slots, valid, bounds = split_evenly(parts.sizes, 1, 0)
        rows = self._contents.rows(*stretch.items(parts.buckets[owners], parts.firsts[owners] + slots))
        return Draws.of(rows, valid, [bounds[part] for part in part_bounds], np.zeros(len(steps), np.uint64))

    def _batches(self, stretch: Stretch, sizes: Ints) -> Ints:
        """Batches per rank in steps of these sizes. Only an epoch's last step may have fewer than `accumulate`."""
        if self.recipe.settings.bucket_by is not None or self.layout.even_steps:
            return np.full_like(sizes, self.layout.accumulate)
        return divide_up(sizes * self.layout.accumulate, stretch.batch_size)


def _walk(state: State) -> _Course:
    turns = Turns(state)
    stretches: list[Stretch] = []
    first_steps = [0]
    while True:
        step = state.step or 0
        stretch = Stretch(at_stage(state))
        to_skip = min(state.known_pace.skip_steps.get(step, 0) - state.skipped, stretch.steps)
        if to_skip > 0:
            state = stretch.after_skipping(to_skip)
            stretch = Stretch(state)
        if not stretch.steps:
            return _Course(stretches, np.array(first_steps), state)

        turn = turns.after(step)
        steps = stretch.steps if turn is None else min(turn - step, stretch.steps)
        stretches.append(stretch)
        first_steps.append(first_steps[-1] + steps)
        state = stretch.after(steps)
        if steps == stretch.steps:
            return _Course(stretches, np.array(first_steps), state)


def plan_epoch(recipe: Recipe, layout: Layout, epoch: int, state: State | None = None) -> TrainingPlan:
    """Plan an epoch of the run that has reached `state`, or of a fresh run.

    For the state's own epoch that is the rest of it. Any other epoch is planned whole.
    """
    plan = TrainingPlan(recipe, state or first_state(recipe, layout), layout)
    if epoch == plan.state.epoch:
        return plan
    return TrainingPlan(recipe, plan.leave(0, epoch), layout)
