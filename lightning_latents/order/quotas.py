"""How many items each lane gets in an epoch, and moving a state from epoch to epoch."""

from collections import defaultdict
from dataclasses import replace
from fractions import Fraction

from lightning_latents.order.recipe import Layout, Recipe
from lightning_latents.order.saving.state import LaneState, State
from lightning_latents.order.shuffles.interleave import deal


def lanes_by_bucket(state: State) -> dict[str, list[int]]:
    """Lane numbers, by bucket and then by source key: an order that ignores how the sources were listed."""
    buckets = defaultdict(list)
    for number, lane in sorted(enumerate(state.lanes), key=lambda item: (item[1].bucket, item[1].source)):
        buckets[lane.bucket].append(number)
    return dict(buckets)


def grouping(recipe: Recipe, layout: Layout) -> tuple[int, bool]:
    """The part of the layout that the order depends on. See `State.grouping`."""
    if recipe.settings.bucket_by is None:
        return 0, False
    return layout.global_batch_size, layout.drop_last


def first_state(recipe: Recipe, layout: Layout, keys: tuple[int, ...] | None = None) -> State:
    """The start of a run. By default each source's key is its place in the list."""
    keys = keys or tuple(range(len(recipe.sources)))
    lanes = [LaneState(keys[lane.source], lane.bucket, lane.rows, start=0, quota=0, count=0) for lane in recipe.lanes]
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
        grouping=grouping(recipe, layout),
    )
    return new_stretch(state, recipe, layout)


def new_stretch(state: State, recipe: Recipe, layout: Layout) -> State:
    """Share out what remains of the epoch afresh, from each lane's count."""
    state = replace(state, grouping=grouping(recipe, layout))
    if recipe.is_single_pass:
        clock = 0
        quotas = [_rest_of_pass(lane, state.position) for lane in state.lanes]
    else:
        clock = _ticks(state, max(recipe.epoch_size - state.position, 0))
        quotas = _items_until(state, clock)
    lanes = [replace(lane, start=lane.count, quota=quota) for lane, quota in zip(state.lanes, quotas, strict=True)]
    return replace(state, lanes=tuple(lanes), clock=clock)


def at_epoch(state: State, epoch: int, recipe: Recipe, layout: Layout) -> State:
    """The start of another epoch. Whatever was left of the epochs in between is passed over, and counts no step."""
    if epoch < state.epoch:
        state = replace(first_state(recipe, layout, state.keys), next_key=state.next_key, step=state.step)
    if epoch == state.epoch:
        return state
    skipped_epochs = epoch - state.epoch - 1
    if recipe.is_single_pass:
        clock = 0
        skipped_items = [skipped_epochs * lane.rows for lane in state.lanes]
        quotas = [lane.rows for lane in state.lanes]
    else:
        ticks = _ticks(state, recipe.epoch_size)
        opening = state.clock + skipped_epochs * ticks
        clock = opening + ticks
        skipped_items = _items_between(state, state.clock, opening)
        quotas = _items_between(state, opening, clock)
    lanes = map(_next_stretch, state.lanes, skipped_items, quotas)
    return replace(state, lanes=tuple(lanes), epoch=epoch, position=0, clock=clock)


def _next_stretch(lane: LaneState, skipped_items: int, quota: int) -> LaneState:
    start = lane.start + lane.quota + skipped_items
    is_pass_open = lane.open_pass is not None and start < lane.open_pass.end
    return replace(lane, start=start, quota=quota, count=start, open_pass=lane.open_pass if is_pass_open else None)


def _rest_of_pass(lane: LaneState, position: int) -> int:
    """What a lane has left of an epoch that is one pass."""
    left = -lane.count % lane.rows
    if left:
        return left
    # The lane stands between two passes: either its pass of this epoch has ended, or it has not begun.
    has_had_its_turn = lane.count > lane.start or lane.quota == 0
    has_ended = position > 0 and lane.count > 0 and has_had_its_turn
    return 0 if has_ended else lane.rows


def _ticks(state: State, rows: int) -> int:
    """How far so many rows move the clock. With buckets it counts steps, which keeps every epoch the same length."""
    global_batch_size, drop_last = state.grouping
    if not global_batch_size:
        return rows
    return rows // global_batch_size if drop_last else -(-rows // global_batch_size)


def _items_between(state: State, earlier: int, later: int) -> list[int]:
    """Each lane's items between two times of the clock. As differences of totals, they let a tiny weight add up."""
    pairs = zip(_items_until(state, earlier), _items_until(state, later), strict=True)
    return [after - before for before, after in pairs]


def _items_until(state: State, clock: int) -> list[int]:
    """Each lane's items since the clock started: the ticks are shared among the buckets, then within each."""
    weights = _lane_weights(state)
    buckets = list(lanes_by_bucket(state).values())
    bucket_weights = [sum((weights[number] for number in numbers), Fraction()) for numbers in buckets]
    rows_per_tick = state.grouping[0] or 1
    items = [0] * len(state.lanes)
    for numbers, ticks in zip(buckets, deal(clock, bucket_weights), strict=True):
        shares = deal(ticks * rows_per_tick, [weights[number] for number in numbers])
        for number, share in zip(numbers, shares, strict=True):
            items[number] = share
    return items


def _lane_weights(state: State) -> list[Fraction]:
    """A source's weight is split among its lanes by their rows. Without weights, every row counts the same."""
    sources = dict(zip(state.keys, state.sources, strict=True))
    weights = []
    for lane in state.lanes:
        source = sources[lane.source]
        per_row = Fraction(1) if source.weight is None else source.weight / source.rows
        weights.append(per_row * lane.rows)
    return weights
