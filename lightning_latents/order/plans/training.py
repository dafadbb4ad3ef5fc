"""The rest of a training epoch, from a state, for one rank."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from lightning_latents.arrays import Ints
from lightning_latents.config import BlockShuffle
from lightning_latents.errors import LatentsError
from lightning_latents.order.groups import groups
from lightning_latents.order.hashing import Stream, below, hash_arrays, hash_int
from lightning_latents.order.plans.plan import Draws, Plan, as_seeds, divide_up, split_evenly
from lightning_latents.order.quotas import at_epoch, first_state, lanes_by_bucket
from lightning_latents.order.recipe import Layout, Recipe
from lightning_latents.order.saving.state import State
from lightning_latents.order.shuffles.interleave import Interleave
from lightning_latents.order.shuffles.lane import LaneOrder

_MOST_SORTED = 2**18


class TrainingPlan(Plan):
    """Steps are interleaved among buckets, and a bucket's positions among its sources.

    At position 16, a global batch of 4 on two ranks gives rank 0 positions 16 and 17, and rank 1 18 and 19.
    Batch 0 is the first batch after `state`.
    """

    def __init__(self, recipe: Recipe, state: State, layout: Layout) -> None:
        self.recipe = recipe
        self.state = state
        self.layout = layout
        self.shuffle = recipe.settings.shuffle
        self._lanes = [LaneOrder(*pair, recipe.settings) for pair in zip(recipe.lanes, state.lanes, strict=True)]
        self._starts = np.array([lane.start for lane in state.lanes])
        self._rows = np.array([lane.rows for lane in state.lanes])
        self._key = hash_int(recipe.settings.seed, state.epoch)

        buckets = lanes_by_bucket(state)
        self._bucket_names = list(buckets)
        self._members = [np.array(numbers) for numbers in buckets.values()]
        self._mixtures = [
            Interleave([state.lanes[number].quota for number in numbers], hash_int(Stream.SOURCES, self._key, bucket))
            for bucket, numbers in enumerate(buckets.values())
        ]
        self._quotas = np.array([mixture.length for mixture in self._mixtures])
        served = np.array([lane.count for lane in state.lanes]) - self._starts
        done = np.array([served[members].sum() for members in self._members])

        # Without buckets, steps are counted from wherever the state stands, which lets the global batch size change.
        size = layout.global_batch_size
        self._has_buckets = recipe.settings.bucket_by is not None
        self._origins = np.zeros_like(done) if self._has_buckets else done
        self._first_step = int(divide_up(done - self._origins, size).sum())
        steps, self._tails = np.divmod(self._quotas - self._origins, size)
        if not layout.drop_last:
            steps += self._tails > 0
        self._schedule = Interleave(steps.tolist(), hash_int(Stream.BUCKETS, self._key))
        self.steps = self._schedule.length - self._first_step
        self._length = self.steps * layout.accumulate
        if self._tails[0] and not layout.drop_last:
            last_step_batches = int(self._batches(self._tails)[0])
            self._length -= layout.accumulate - last_step_batches

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TrainingPlan) and (other.state, other.layout) == (self.state, self.layout)

    def __len__(self) -> int:
        return self._length

    @property
    def repeated_rows(self) -> int:
        tails = self._tails[self._tails > 0]
        missing = self._batches(tails) * self.layout.world_size - tails
        return 0 if self.layout.drop_last else int(missing[missing > 0].sum())

    @property
    def dropped_rows(self) -> dict[str, int]:
        tails = zip(self._bucket_names, self._tails.tolist(), strict=True)
        return {name: rows for name, rows in tails if rows and self.layout.drop_last}

    def steps_in(self, batches: int) -> int:
        """The whole steps among the first `batches` batches."""
        return self.steps if batches >= len(self) else batches // self.layout.accumulate

    def state_after(self, batches: int) -> State:
        """The state once the whole steps among the first `batches` batches are done."""
        steps = self.steps_in(batches)
        lanes = list(self.state.lanes)
        for bucket, bucket_steps in enumerate(self._schedule.counts(self._first_step + steps)):
            mixture = self._mixtures[bucket]
            done = min(int(self._origins[bucket]) + bucket_steps * self.layout.global_batch_size, mixture.length)
            for number, count in zip(self._members[bucket], mixture.counts(done), strict=True):
                lanes[number] = replace(lanes[number], count=lanes[number].start + count)
        advance = sum(new.count - old.count for new, old in zip(lanes, self.state.lanes, strict=True))
        position = self.state.position + advance
        return replace(self.state, lanes=tuple(lanes), position=position, step=self.state.step_after(steps))

    def following(self) -> "TrainingPlan":
        state = replace(self.state, step=self.state.step_after(self.steps))
        return plan_epoch(self.recipe, self.layout, state.epoch + 1, state)

    def factory(self) -> Callable[[Recipe], Plan]:
        return partial(TrainingPlan, state=self.state, layout=self.layout)

    def draw(self, batches: Ints) -> Draws:
        layout = self.layout
        steps, micro = np.divmod(batches, layout.accumulate)
        buckets, turns = self._schedule.parts_at(self._first_step + steps)
        firsts = self._origins[buckets] + turns * layout.global_batch_size
        sizes = np.minimum(self._quotas[buckets] - firsts, layout.global_batch_size)
        step_batches = self._batches(sizes)
        cell = layout.rank * step_batches + micro
        batch, slots, valid, bounds = split_evenly(sizes, step_batches * layout.world_size, cell)

        if layout.world_size > 1:
            slots = self._deal_slots(batch, slots, buckets, firsts, sizes)
        lanes, items = self._locate(buckets[batch], firsts[batch] + slots)
        indices = np.empty_like(items)
        for number, members in groups(lanes):
            indices[members] = self._lanes[number].indices(items[members])
        return Draws(lanes, items, indices, valid, bounds, hash_arrays(Stream.BATCH, self._key, buckets, firsts, cell))

    def row_seeds(self, lanes: Ints, items: Ints, rows: Ints) -> Ints:
        keys, counts = np.array([(lane.source, lane.rows) for lane in self.state.lanes]).T
        return as_seeds(hash_arrays(Stream.ROW, self.recipe.settings.seed, keys[lanes], rows, items // counts[lanes]))

    def substitute(self, lane: int, item: int, key: int) -> int:
        return self._lanes[lane].substitute(item, key)

    def _batches(self, sizes: Ints) -> Ints:
        """Batches per rank in steps of these sizes. Only an epoch's last step may have fewer than `accumulate`."""
        if self._has_buckets or self.layout.even_steps:
            return np.full_like(sizes, self.layout.accumulate)
        return divide_up(sizes, self.layout.batch_size * self.layout.world_size)

    def _locate(self, buckets: Ints, positions: Ints) -> tuple[Ints, Ints]:
        """The lane and the item at each of these positions of these buckets."""
        lanes = np.empty_like(positions)
        places = np.empty_like(positions)
        for bucket, members in groups(buckets):
            parts, places[members] = self._mixtures[bucket].parts_at(positions[members])
            lanes[members] = self._members[bucket][parts]
        return lanes, self._starts[lanes] + places

    def _deal_slots(self, batch: Ints, slots: Ints, buckets: Ints, firsts: Ints, sizes: Ints) -> Ints:
        """Decide which of a step's positions this rank's slots stand for."""
        rotations = np.zeros_like(sizes)
        if len(self.recipe.sources) > 1:
            # Sources recur at fixed intervals, so without this a rank might never see one of them.
            rotations = below(hash_arrays(Stream.ROTATION, self._key, buckets, firsts), sizes)
        shuffle = self.shuffle
        if not isinstance(shuffle, BlockShuffle) or shuffle.stripes == 1:
            return (slots + rotations[batch]) % sizes[batch]

        # Sort each step's rows by stripe, so that neighbouring ranks, which share a node, need the same blocks.
        dealt = np.empty_like(slots)
        is_open = np.ones(len(sizes), bool)
        if len(self.recipe.sources) == 1:
            lanes, items = self._locate(buckets, firsts)
            places = items % self._rows[lanes]
            is_open = places + sizes > self._rows[lanes]  # a step that runs into the next pass
            dealt = _by_stripe(batch, slots, places, sizes, shuffle.stripes)
        # This plans whole global batches, so it takes a few at a time.
        pending = np.flatnonzero(is_open)
        at_once = max(_MOST_SORTED // self.layout.global_batch_size, 1)
        for start in range(0, len(pending), at_once):
            part = pending[start : start + at_once]
            runs, all_slots, _, bounds = split_evenly(sizes[part], 1, 0)
            owner = part[runs]
            all_slots = (all_slots + rotations[owner]) % sizes[owner]
            lanes, items = self._locate(buckets[owner], firsts[owner] + all_slots)
            stripes = items % self._rows[lanes] % shuffle.stripes
            order = np.argsort(runs * shuffle.stripes + stripes, kind="stable")
            own = np.flatnonzero(np.isin(batch, part))
            step_starts = np.array(bounds)[np.searchsorted(part, batch[own])]
            dealt[own] = all_slots[order[step_starts + slots[own]]]
        return dealt


def _by_stripe(batch: Ints, slots: Ints, places: Ints, sizes: Ints, stripes: int) -> Ints:
    """The same sort by arithmetic, for steps whose rows are consecutive places of one pass, from `places` on."""
    turns, extra = np.divmod(sizes[batch], stripes)
    first = places[batch] % stripes

    def rows_before(stripe: Ints) -> Ints:
        """Each stripe has `turns` rows. The `extra` stripes from `first` on, wrapping round, have one more."""
        wrapped = np.maximum(first + extra - stripes, 0)
        count: Ints = stripe * turns + np.clip(stripe - first, 0, extra) + np.minimum(stripe, wrapped)
        return count

    stripe = np.zeros_like(slots)
    for bit in reversed(range(stripes.bit_length())):
        further = np.minimum(stripe + (1 << bit), stripes)
        stripe = np.where(rows_before(further) <= slots, further, stripe)
    dealt: Ints = (stripe - first) % stripes + (slots - rows_before(stripe)) * stripes
    return dealt


def plan_epoch(recipe: Recipe, layout: Layout, epoch: int, state: State | None = None) -> TrainingPlan:
    """Plan an epoch of the run that has reached `state`, or of a fresh run.

    For the state's own epoch that is the rest of it. Any other epoch is planned whole.
    """
    state = state or first_state(recipe, layout)
    return TrainingPlan(recipe, at_epoch(state, epoch, recipe, layout), layout)


def largest_global_batch(recipe: Recipe) -> int:
    """The largest that `whole_epoch` admits with `drop_last`."""
    if recipe.settings.bucket_by is not None and recipe.is_single_pass:
        return min(_rows_by_bucket(recipe).values())
    return recipe.epoch_size


def _rows_by_bucket(recipe: Recipe) -> Counter[str]:
    rows: Counter[str] = Counter()
    for lane in sorted(recipe.lanes, key=lambda lane: lane.bucket):
        rows[lane.bucket] += lane.rows
    return rows


def whole_epoch(recipe: Recipe, layout: Layout) -> TrainingPlan:
    """The first epoch of a fresh run. Every whole epoch has its length. Refuses settings that would hide rows."""
    plan = plan_epoch(recipe, layout, 0)
    size = layout.global_batch_size
    if layout.drop_last and recipe.settings.bucket_by is not None and recipe.is_single_pass:
        rows = _rows_by_bucket(recipe)
        hidden = [f"{name} ({count} rows)" for name, count in rows.items() if count < size]
        if hidden:
            raise LatentsError(
                f"{len(hidden)} of {len(rows)} buckets of {recipe.settings.bucket_by!r} are below the global batch "
                f"of {size} rows, so drop_last=True would hide them for ever: {', '.join(hidden[:8])}. "
                "Set drop_last=False, use a smaller batch, or leave those rows out with where=."
            )
    if not len(plan):
        raise LatentsError(
            f"An epoch has {recipe.epoch_size} rows, less than the global batch of {size} ({layout.batch_size} rows x "
            f"{layout.world_size} ranks x {layout.accumulate} accumulated), so drop_last=True leaves nothing. "
            "Set drop_last=False, a smaller batch or a larger epoch_size."
        )
    return plan
