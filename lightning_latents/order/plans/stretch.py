"""The steps of one stretch: which items each has, and where the lanes stand after it."""

from dataclasses import dataclass, replace
from itertools import chain

import numpy as np

from lightning_latents.arrays import Ints
from lightning_latents.order.hashing import Stream, hash_arrays, hash_int
from lightning_latents.order.plans.plan import divide_up
from lightning_latents.order.quotas import lanes_by_bucket
from lightning_latents.order.saving.state import MovedLanes, State
from lightning_latents.order.shuffles.interleave import Interleave


@dataclass(frozen=True)
class Parts:
    """Parts of steps. Each is `sizes` consecutive positions of one bucket, from `firsts` on."""

    buckets: Ints
    firsts: Ints
    sizes: Ints

    def __getitem__(self, which: Ints | slice) -> "Parts":
        return Parts(self.buckets[which], self.firsts[which], self.sizes[which])


class Stretch:
    """Parts are interleaved among buckets, and a bucket's positions among its sources. It knows nothing of ranks.

    A step is `per_step` parts, so by default one. Step 0 is the first step after `state`.
    """

    def __init__(self, state: State) -> None:
        self.state = state
        settings = state.settings
        pace = state.known_pace
        # Each stair of a schedule gets other phases, or short stairs would never reach a source with a small weight.
        self.key = hash_int(settings.seed, state.epoch, *([state.stage] if state.stage else []))
        self.batch_size = pace.batch_size_at(state.step or 0)
        self._per_step = pace.per_step
        self.starts = np.array([lane.start for lane in state.lanes])
        self.pass_items = np.array([lane.rows for lane in state.lanes])

        buckets = lanes_by_bucket(state)
        self._bucket_names = list(buckets)
        # The parts of the mixtures are the lanes in this order, bucket by bucket.
        self._members = np.fromiter(chain.from_iterable(buckets.values()), np.int64)
        lane_counts = [len(numbers) for numbers in buckets.values()]
        self._bounds = np.cumsum([0, *lane_counts])
        self._lane_quotas = np.array([lane.quota for lane in state.lanes])
        self._keys = hash_arrays(Stream.SOURCES, self.key, np.arange(len(buckets)))
        self._mixtures = Interleave(self._lane_quotas[self._members], lane_counts, self._keys)
        self._quotas = self._mixtures.lengths
        self._served = np.array([lane.count for lane in state.lanes]) - self.starts
        done = np.add.reduceat(self._served[self._members], self._bounds[:-1])

        # Without buckets, steps are counted from wherever the state stands, which lets the global batch size change.
        self._origins = done if settings.bucket_by is None else np.zeros_like(done)
        self._part_rows = np.array([pace.part_rows(name, self.batch_size) for name in buckets])
        self._first_part = int(divide_up(done - self._origins, self._part_rows).sum())
        parts, tails = np.divmod(self._quotas - self._origins, self._part_rows)
        if not pace.drop_last:
            parts += tails > 0
        self._part_counts = parts
        schedule_keys = np.array([hash_int(Stream.BUCKETS, self.key)], np.uint64)
        self._schedule = Interleave(parts, [len(parts)], schedule_keys)
        self._parts = int(parts.sum()) - self._first_part
        self.steps = self._parts // self._per_step if pace.drop_last else -(-self._parts // self._per_step)

    def parts_in(self, steps: Ints) -> Ints:
        """How many parts each of these steps has. Only the last may have fewer than `per_step`."""
        return np.minimum(self._parts - steps * self._per_step, self._per_step)

    def parts(self, steps: Ints, places: Ints) -> Parts:
        """The parts at these places within these steps."""
        numbers = self._first_part + steps * self._per_step + places
        buckets, turns = self._schedule.parts_at(np.zeros_like(numbers), numbers)
        firsts = self._origins[buckets] + turns * self._part_rows[buckets]
        return Parts(buckets, firsts, np.minimum(self._quotas[buckets] - firsts, self._part_rows[buckets]))

    def items(self, buckets: Ints, positions: Ints) -> tuple[Ints, Ints]:
        """The lane and the item at each of these positions of these buckets."""
        parts, places = self._mixtures.parts_at(buckets, positions)
        lanes = self._members[parts]
        return lanes, self.starts[lanes] + places

    def lanes_of(self, bucket: int) -> Ints:
        return self._members[self._bounds[bucket] : self._bounds[bucket + 1]]

    def mixture_of(self, bucket: int) -> Interleave:
        """One bucket's mixture alone. Its parts are `lanes_of` the bucket."""
        lanes = self.lanes_of(bucket)
        return Interleave(self._lane_quotas[lanes], [len(lanes)], self._keys[bucket : bucket + 1])

    def step_of(self, lane: int, item: int) -> int | None:
        """The step that has an item of a lane, if one does. The item must not lie before the lane's count."""
        own = self.state.lanes[lane]
        if item >= own.start + own.quota:
            return None
        bucket = self._bucket_names.index(own.bucket)
        position = self._mixtures.positions_of(np.flatnonzero(self._members == lane), np.array([item - own.start]))
        turn = (position - self._origins[bucket]) // self._part_rows[bucket]
        if turn[0] >= self._part_counts[bucket]:
            return None
        (part,) = self._schedule.positions_of(np.array([bucket]), turn).tolist()
        return int(part - self._first_part) // self._per_step

    def short_parts(self) -> Ints:
        """The sizes of the parts that a bucket's last rows make, if they are served."""
        tails = (self._quotas - self._origins) % self._part_rows
        served: Ints = tails[:0] if self.state.known_pace.drop_last else tails[tails > 0]
        return served

    def left_over(self) -> dict[str, int]:
        """The items that no step has, by bucket."""
        left = self._quotas - self._positions_after(self.steps)
        return {name: items for name, items in zip(self._bucket_names, left.tolist(), strict=True) if items}

    def after(self, steps: int) -> State:
        """The state once so many steps are done."""
        if not steps:
            return self.state
        state = self._moved(steps)
        return replace(state, step=state.step_after(steps), epoch_steps=state.epoch_steps + steps, skipped=0)

    def after_skipping(self, steps: int) -> State:
        """The state once the rows of so many steps are passed over."""
        state = self._moved(steps)
        lanes = [
            replace(new, passed_over=new.passed_over + new.count - old.count)
            for new, old in zip(state.lanes, self.state.lanes, strict=True)
        ]
        return replace(state, lanes=tuple(lanes), skipped=state.skipped + steps)

    def _moved(self, steps: int) -> State:
        served = np.empty_like(self._served)
        served[self._members] = self._mixtures.counts(self._positions_after(steps))
        lanes = MovedLanes(self.state.lanes, (self.starts + served).tolist())
        advance = int((served - self._served).sum())
        return replace(self.state, lanes=lanes, position=self.state.position + advance)

    def _positions_after(self, steps: int) -> Ints:
        """How far each bucket has come."""
        done = self._first_part + min(steps * self._per_step, self._parts)
        positions: Ints = self._origins + self._schedule.counts(np.array([done])) * self._part_rows
        return positions.clip(max=self._quotas)
