"""How many items each lane gets in a stretch, and moving a state from stage to stage and from epoch to epoch."""

import math
from collections import Counter, defaultdict
from dataclasses import replace
from fractions import Fraction

from lightning_latents.order.hashing import Stream, hash_int
from lightning_latents.order.recipe import Layout, Recipe, SourceFacts
from lightning_latents.order.saving.state import LaneState, State
from lightning_latents.order.shuffles.interleave import deal
from lightning_latents.order.steering.pace import pace_of
from lightning_latents.order.steering.stages import shares, weights_at

_CLOCK_OFFSETS = 2**40


def lanes_by_bucket(state: State) -> dict[str, list[int]]:
    """Lane numbers, by bucket and then by source key: an order that ignores how the sources were listed."""
    buckets = defaultdict(list)
    sources = [lane.source for lane in state.lanes]
    names = [lane.bucket for lane in state.lanes]
    for number in sorted(range(len(sources)), key=sources.__getitem__):
        buckets[names[number]].append(number)
    return dict(sorted(buckets.items()))


def grouping_at(state: State, step: int | None) -> tuple[int, bool]:
    """What `State.grouping` must be for this step."""
    if state.settings.bucket_by is None:
        return 0, False
    pace = state.known_pace
    return pace.batch_size_at(step or 0), pace.drop_last


def first_state(recipe: Recipe, layout: Layout, keys: tuple[int, ...] | None = None) -> State:
    """The start of a run. By default each source's key is its place in the list."""
    keys = keys or tuple(range(len(recipe.sources)))
    lanes = [LaneState(keys[lane.source], lane.bucket, lane.items, start=0, quota=0, count=0) for lane in recipe.lanes]
    state = State(
        settings=recipe.settings,
        sources=recipe.sources,
        keys=keys,
        next_key=max(keys) + 1,
        lanes=tuple(lanes),
        epoch=0,
        position=0,
        step=0,
        clock=0,
        grouping=(0, False),
        pace=pace_of(recipe, layout),
    )
    return new_stretch(state)


def restarted(state: State) -> State:
    """The start of the data, at the state's step."""
    lanes = [LaneState(lane.source, lane.bucket, lane.rows, start=0, quota=0, count=0) for lane in state.lanes]
    state = replace(state, lanes=tuple(lanes), epoch=0, position=0, epoch_steps=0)
    return new_stretch(state)


def new_stretch(state: State) -> State:
    """Share out what remains of the epoch afresh, from each lane's count, by the weights and sizes of its step."""
    step = state.step or 0
    is_past_first_stage = state.stage > 0 or weights_at(state, step) != weights_at(state, 0)
    return _shared_out(replace(state, stage=step if is_past_first_stage else 0))


def at_stage(state: State) -> State:
    """The same place, with the weights and the batch size that the schedules give its step."""
    step = state.step or 0
    is_reweighted = shares(weights_at(state, step)) != shares(weights_at(state, state.stage))
    if is_reweighted or state.grouping != grouping_at(state, step):
        return _shared_out(replace(state, stage=step))
    return state


def at_epoch(state: State, epoch: int) -> State:
    """The start of another epoch. Whatever was left of the epochs in between is passed over, and counts no step."""
    if epoch < state.epoch:
        state = restarted(state)
    if epoch == state.epoch:
        return state
    skipped_epochs = epoch - state.epoch - 1
    if _is_single_pass(state):
        clock = 0
        quotas = _epoch_items(state)
        skipped_items = [skipped_epochs * items for items in quotas]
    else:
        mixture = _Mixture(state)
        ticks = mixture.ticks(_epoch_size(state))
        opening = state.clock + skipped_epochs * ticks
        clock = opening + ticks
        skipped_items = mixture.items_between(state.clock, opening)
        quotas = mixture.items_between(opening, clock)
    lanes = map(_next_stretch, state.lanes, skipped_items, quotas)
    return replace(state, lanes=tuple(lanes), epoch=epoch, position=0, clock=clock, epoch_steps=0)


class _Mixture:
    """Shares the ticks of the clock among the buckets, and each bucket's rows among its lanes, by weight."""

    def __init__(self, state: State) -> None:
        self._lanes = tuple(state.lanes)
        self._item_weights = _item_weights(state)
        self._buckets = lanes_by_bucket(state)
        pace = state.known_pace
        batch_size, self._rounds_down = state.grouping
        # With buckets a tick is a step, which keeps every epoch the same length. Without them it is a row.
        self._parts_per_tick = pace.per_step
        self._part_rows = [pace.part_rows(bucket, batch_size) if batch_size else 1 for bucket in self._buckets]
        # Weights count rows, so a bucket with larger parts gets fewer of them.
        self._bucket_weights = [sum(self._weights(numbers)) for numbers in self._buckets.values()]
        self._part_weights = list(map(Fraction, self._bucket_weights, self._part_rows))

    def ticks(self, rows: int) -> int:
        """How far so many rows move the clock."""
        parts = rows * sum(self._part_weights, Fraction()) / sum(self._bucket_weights)
        ticks = parts / self._parts_per_tick
        return math.floor(ticks) if self._rounds_down else math.ceil(ticks)

    def items_between(self, earlier: int, later: int) -> list[int]:
        """Each lane's items between two times of the clock. As differences of totals, they let a tiny weight add up."""
        pairs = zip(self._items_until(earlier), self._items_until(later), strict=True)
        return [after - before for before, after in pairs]

    def _items_until(self, clock: int) -> list[int]:
        items = [0] * len(self._lanes)
        if not clock:
            return items
        parts = deal(clock * self._parts_per_tick, self._part_weights)
        for numbers, count, rows in zip(self._buckets.values(), parts, self._part_rows, strict=True):
            dealt = deal(count * rows, self._weights(numbers))
            for number, share in zip(numbers, dealt, strict=True):
                items[number] = share
        return items

    def _weights(self, numbers: list[int]) -> list[int]:
        """A source's weight is split among its lanes by their items."""
        lanes = map(self._lanes.__getitem__, numbers)
        return [self._item_weights[lane.source] * lane.rows for lane in lanes]


def _shared_out(state: State) -> State:
    state = replace(state, grouping=grouping_at(state, state.step))
    if _is_single_pass(state):
        clock = 0
        pairs = zip(state.lanes, _sources_of_lanes(state), strict=True)
        quotas = [_rest_of_epoch(lane, source, state.position) for lane, source in pairs]
    else:
        # If every stair of a schedule began at time 0, a small weight would always be rounded down.
        opening = hash_int(Stream.STAGE, state.settings.seed, state.stage) % _CLOCK_OFFSETS if state.stage else 0
        mixture = _Mixture(state)
        clock = opening + mixture.ticks(max(_epoch_size(state) - state.position, 0))
        quotas = mixture.items_between(opening, clock)
    return replace(state, lanes=tuple(map(_with_quota, state.lanes, quotas)), clock=clock)


def _with_quota(lane: LaneState, quota: int) -> LaneState:
    return LaneState(
        lane.source, lane.bucket, lane.rows, lane.count, quota, lane.count, lane.open_pass, lane.passed_over
    )


def _next_stretch(lane: LaneState, skipped_items: int, quota: int) -> LaneState:
    start = lane.start + lane.quota + skipped_items
    is_pass_open = lane.open_pass is not None and start < lane.open_pass.end
    return LaneState(
        lane.source,
        lane.bucket,
        lane.rows,
        start=start,
        quota=quota,
        count=start,
        open_pass=lane.open_pass if is_pass_open else None,
        passed_over=lane.passed_over + start - lane.count,
    )


def _rest_of_epoch(lane: LaneState, source: SourceFacts, position: int) -> int:
    """What a lane has left of an epoch without weights."""
    if source.repeats != 1:  # its epochs need not end where its passes do
        return lane.start + lane.quota - lane.count if position else source.epoch_items(lane.rows)
    left = -lane.count % lane.rows
    if left:
        return left
    # The lane stands between two passes: either its pass of this epoch has ended, or it has not begun.
    has_had_its_turn = lane.count > lane.start or lane.quota == 0
    has_ended = position > 0 and lane.count > 0 and has_had_its_turn
    return 0 if has_ended else lane.rows


def _is_single_pass(state: State) -> bool:
    return state.settings.epoch_size is None and state.sources[0].weight is None


def _epoch_size(state: State) -> int:
    return state.settings.epoch_size or sum(_epoch_items(state))


def _epoch_items(state: State) -> list[int]:
    return [source.epoch_items(lane.rows) for lane, source in zip(state.lanes, _sources_of_lanes(state), strict=True)]


def _sources_of_lanes(state: State) -> list[SourceFacts]:
    sources = dict(zip(state.keys, state.sources, strict=True))
    return [sources[lane.source] for lane in state.lanes]


def _item_weights(state: State) -> dict[int, int]:
    """The weight of one item by its source's key, scaled to whole numbers. Without weights, it is `repeats`."""
    totals: Counter[int] = Counter()
    for lane in state.lanes:
        totals[lane.source] += lane.rows
    per_item = {}
    for key, source, weight in zip(state.keys, state.sources, weights_at(state, state.stage), strict=True):
        per_item[key] = source.repeats if weight is None else weight / (totals[key] or 1)
    scale = math.lcm(*(weight.denominator for weight in per_item.values()))
    return {key: int(weight * scale) for key, weight in per_item.items()}
