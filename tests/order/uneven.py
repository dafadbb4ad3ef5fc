"""Random runs with sizes for buckets, packs, weights for rows, schedules and skips."""

import random
from dataclasses import replace
from fractions import Fraction

import numpy as np

from lightning_latents import BlockShuffle, Buckets, Schedule
from lightning_latents.order.hashing import below, hash_arrays
from lightning_latents.order.recipe import Layout
from lightning_latents.order.saving.records import SkippedRows
from lightning_latents.order.steering.weights import weight_schedule
from lightning_latents.order.uneven.packing import pack_lane
from lightning_latents.order.uneven.shares import RowShares
from tests.order.simulate import recipe

CAPACITY = 16


def lengths_of(lane):
    return below(hash_arrays(lane.rows, lane.source, np.arange(lane.rows)), CAPACITY + 1)


def with_lanes(data, change):
    return replace(data, lanes=tuple(replace(lane, **change(lane)) for lane in data.lanes))


def with_sources(data, changes):
    sources = [replace(source, **change) for source, change in zip(data.sources, changes, strict=True)]
    return replace(data, sources=tuple(sources))


def packed(data):
    shuffle = data.settings.shuffle
    data = with_lanes(data, lambda lane: {"packing": pack_lane(lengths_of(lane), CAPACITY, lane.shard_ends, shuffle)})
    return replace(data, settings=replace(data.settings, pack="tokens"))


def measured(data):
    return with_lanes(data, lambda lane: {"counts": lengths_of(lane), "work": lengths_of(lane)})


def with_row_weights(data):
    def shares(lane):
        sums = np.cumsum(lengths_of(lane) + 1)
        return {"shares": RowShares(sums, lane.rows, int(sums[-1]), lane.rows)}

    return with_lanes(data, shares)


def skipping(data, every):
    """Skip the rows whose index is a multiple of `every`."""
    data = with_lanes(data, lambda lane: {"skipped": np.arange(0, lane.rows, every)})
    return with_sources(data, [{"skipped": SkippedRows(f"every {every}", None)}] * len(data.sources))


def scheduled(data, weights):
    schedules = [weight_schedule(weight) for weight in weights]
    return with_sources(data, [{"weight": schedule.knots[0][1], "schedule": schedule} for schedule in schedules])


def random_data(rng: random.Random, *, weights=None):
    """Its sizes suit a global batch of 12 or more, on any of the `CLUSTERS`."""
    count = rng.randint(1, 3)
    has_buckets = rng.random() < 0.6
    sizes = [{name: rng.randint(40, 70) for name in "xy"} if has_buckets else rng.randint(60, 99) for _ in range(count)]
    blocks = BlockShuffle(rng.choice([None, 5]), window_blocks=2, stripes=rng.randint(1, 3))
    is_weighted = rng.random() < 0.5 if weights is None else weights
    data = recipe(
        *sizes,
        weights=[rng.choice([1, 2, 0.3]) for _ in sizes] if is_weighted else None,
        seed=rng.randrange(100),
        shuffle=rng.choice([True, True, False, blocks]),
    )
    if has_buckets:
        buckets = Buckets("latent", sizes=rng.choice([None, {"x": 7}]), budget=90, per_step=rng.choice([1, 2]))
        data = replace(data, buckets=buckets, costs={"x": 5, "y": 10})
    if not is_weighted and rng.random() < 0.3:
        data = with_sources(data, [{"repeats": rng.choice([Fraction(2), Fraction(3, 2)])} for _ in sizes])
    data = rng.choice([packed, with_row_weights, lambda same: same])(data)
    return measured(data) if rng.random() < 0.5 else data


def steered(rng: random.Random, data, first_step):
    """The data with stages and skips from `first_step` on, and the stages of its global batch size."""

    def steps():
        return sorted(rng.sample(range(first_step, first_step + 25), rng.randint(0, 3)))

    if data.sources[0].weight is not None:
        weights = []
        for number, source in enumerate(data.sources):
            start = float(source.weight)
            later = {step + 1: rng.choice([0.5, 4] + [0] * bool(number)) for step in steps()}
            values = {0: start, first_step: start} | later
            weights.append(rng.choice([values, Schedule(values), Schedule(values, between="cosine")]))
        data = scheduled(data, weights)
    data = replace(data, skip_steps={step: rng.choice([1, 3, 30]) for step in steps()})
    return data, ((0, 12), *((step, rng.choice([12, 18])) for step in steps() if step))


CLUSTERS = [(1, 2), (2, 1), (3, 2), (2, 3), (6, 1)]  # ranks and accumulation


def layout_on(cluster, drop_last, stages=((0, 12),)):
    world_size, accumulate = cluster
    return Layout(12 // world_size // accumulate, 0, world_size, accumulate, drop_last, False, stages, True)
