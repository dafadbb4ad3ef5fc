"""The promises of the order, for sizes per bucket, packs, weights for rows and skipped rows."""

import random
from collections import Counter
from dataclasses import replace
from fractions import Fraction
from itertools import combinations

import numpy as np
import pytest

from lightning_latents import BlockShuffle, Buckets, LatentsError
from lightning_latents.order.plans.checks import whole_epoch
from lightning_latents.order.plans.evaluation import EvaluationPlan
from lightning_latents.order.plans.training import plan_epoch
from lightning_latents.order.recipe import Layout
from lightning_latents.order.uneven.packing import pack_lane
from lightning_latents.order.uneven.shares import RowShares
from tests.order.simulate import batches_of, every_row, identities, recipe, rows_of, run, trained
from tests.order.uneven import (
    CAPACITY,
    CLUSTERS,
    layout_on,
    lengths_of,
    measured,
    packed,
    random_data,
    skipping,
    with_lanes,
    with_sources,
)


def log_normal(count):
    return np.random.default_rng(0).lognormal(6.2, 1, count).astype(np.int64).clip(1, 4096)


def all_packs(packing, key):
    return packing.contents(np.arange(packing.packs), np.full(packing.packs, key, np.uint64))


@pytest.mark.parametrize("seed", range(24))
def test_a_resume_on_any_cluster_gives_the_same_steps(seed):
    rng = random.Random(seed)
    data = random_data(rng)
    if rng.random() < 0.3:
        data = skipping(data, 5)
    drop_last = rng.random() < 0.5
    steps = run(data, layout_on(rng.choice(CLUSTERS), drop_last))
    cut = rng.randrange(len(steps))
    resumed = run(data, layout_on(rng.choice(CLUSTERS), drop_last), state=steps[cut].state)
    assert trained(resumed) == trained(steps[cut + 1 :])
    assert [step.state for step in resumed] == [step.state for step in steps[cut + 1 :]]


@pytest.mark.parametrize("seed", range(16))
def test_every_row_comes_its_number_of_times_in_training_and_once_in_evaluation(seed):
    rng = random.Random(seed)
    data = with_lanes(random_data(rng, weights=False), lambda lane: {"shares": None})
    repeats = rng.choice([1, 3])
    data = with_sources(data, [{"repeats": Fraction(repeats)}] * len(data.sources))
    layout = layout_on(rng.choice(CLUSTERS), drop_last=False)
    rows = rows_of(run(data, layout), epoch=1)
    assert identities(rows) == sorted(every_row(data) * repeats)
    assert len({row.seed for row in rows}) >= len(rows) // 2  # an index of each of two buckets may share a seed here

    plans = [EvaluationPlan(data, replace(layout, rank=rank), seed % 2 == 1) for rank in range(layout.world_size)]
    assert identities(row for plan in plans for rows, _ in batches_of(plan, data) for row in rows) == every_row(data)


@pytest.mark.parametrize("seed", range(12))
def test_a_steps_count_is_that_of_all_its_batches(seed):
    rng = random.Random(seed)
    data = skipping(measured(random_data(rng)), 4)
    layout = layout_on(rng.choice(CLUSTERS), drop_last=False)
    plans = [plan_epoch(data, replace(layout, rank=rank), 0) for rank in range(layout.world_size)]
    batches = np.arange(len(plans[0]))
    totals = np.zeros(plans[0].steps, int)
    for plan in plans:
        for batch, (rows, _) in enumerate(batches_of(plan, data)):
            lanes = {(data.sources[lane.source].name, lane.bucket): lane for lane in data.lanes}
            totals[batch // layout.accumulate] += sum(lanes[row.source, row.bucket].counts[row.index] for row in rows)
    assert plans[-1].step_counts(batches).tolist() == totals[batches // layout.accumulate].tolist()


def test_each_bucket_gets_its_size_and_weights_still_count_rows():
    data = recipe({"image": 500}, {"clip": 300, "long": 100}, weights=[1, 1], epoch_size=24_000)
    buckets = Buckets("latent", sizes={"long": 5}, budget=100, multiple=4)
    data = replace(data, buckets=buckets, costs={"image": 1, "clip": 7, "long": 50})
    steps = run(data, Layout(16, 0, 3, stages=((0, 47),), sizes_are_global=True), epochs=1)
    assert {(step.rows[0].bucket, len(step.rows)) for step in steps} == {("image", 47), ("clip", 12), ("long", 5)}
    rows = Counter(row.bucket for row in rows_of(steps))
    assert rows == pytest.approx({"image": 12_000, "clip": 9_000, "long": 3_000}, abs=60)


def test_several_parts_in_a_step_serve_a_bucket_that_is_smaller_than_the_step():
    data = recipe({"common": 8 * 63, "rare": 8})
    with pytest.raises(LatentsError, match=r"rare \(8 rows\).*per_step"):
        whole_epoch(data, Layout(1, 0, 64))
    data = replace(data, buckets=Buckets("latent", per_step=8))
    steps = run(data, Layout(1, 0, 64), epochs=1)
    assert identities(rows_of(steps)) == every_row(data)


@pytest.mark.parametrize(
    ("buckets", "message"),
    [
        (Buckets("latent", budget=29), "bucket 'y' 2 row.*at least 3.*Raise the budget to 30"),
        (Buckets("latent", budget=30, multiple=2), "Raise the budget to 40"),
        (Buckets("latent", sizes={"x": 2}), "Raise its size to 3"),
        (Buckets("latent", sizes={"xx": 4}), "'xx', but no training row"),
        (Buckets("latent", per_step=2), "multiple of 2 batches in a step, but there are 3"),
    ],
)
def test_sizes_that_cannot_work_are_refused_with_the_number_to_change(buckets, message):
    data = replace(recipe({"x": 50, "y": 50}), buckets=buckets, costs={"x": 5, "y": 10})
    with pytest.raises(LatentsError, match=message):
        whole_epoch(data, Layout(4, 0, 3, sizes_are_global=True))


def test_ranks_get_nearly_equal_work():
    lengths = log_normal(8192)
    plain = recipe(len(lengths))

    def slowest_over_mean(data):
        steps = run(data, Layout(16, 0, 8), epochs=1)
        loads = np.array([[sum(lengths[row.index] for row in rows) for rows in step.by_rank] for step in steps])
        return (loads.max(axis=1) / loads.mean(axis=1)).mean()

    assert slowest_over_mean(plain) > 1.25
    assert slowest_over_mean(with_lanes(plain, lambda lane: {"work": lengths})) < 1.02


def test_packs_are_full_and_have_new_companions_in_each_pass():
    lengths = log_normal(20_000)
    packing = pack_lane(lengths, 4096, np.array([len(lengths)]), True)
    assert lengths.sum() / (packing.packs * 4096) > 0.99

    def companions(key):
        owners, indices = all_packs(packing, key)
        assert sorted(indices) == list(range(len(lengths)))
        assert np.bincount(owners, lengths[indices]).max() <= 4096
        packs = np.split(indices, np.flatnonzero(np.diff(owners)) + 1)
        return {pair for pack in packs for pair in combinations(sorted(pack.tolist()), 2)}

    first = companions(1)
    assert len(first & companions(2)) < 0.1 * len(first)


@pytest.mark.parametrize("rows", [1, 2, 3, 7, 8, 9, 33, 500])
def test_no_pack_is_empty_or_too_long(rows):
    data = packed(recipe(rows))
    lane = data.lanes[0]
    for key in range(5):
        owners, indices = all_packs(lane.packing, key)
        assert sorted(indices) == list(range(rows))
        assert set(owners) == set(range(lane.items))
        assert np.bincount(owners, lengths_of(lane)[indices]).max() <= CAPACITY


def test_under_the_block_shuffle_a_window_of_packs_stays_in_its_shards():
    data = packed(recipe(4000, shard_rows=500, shuffle=BlockShuffle(window_blocks=1)))
    shards = [row.index // 500 for step in run(data, Layout(1), epochs=1) for row in step.rows]
    assert np.count_nonzero(np.diff(shards)) == 7


@pytest.mark.parametrize("shuffle", [True, BlockShuffle(window_blocks=2)])
def test_each_row_comes_its_share_of_times_to_within_one_and_each_copy_draws_anew(shuffle):
    weights = np.random.default_rng(0).integers(0, 6, 200) << 40
    shares = RowShares(np.cumsum(weights), 200, int(weights.sum()), 200)
    steps = run(with_lanes(recipe(200, shuffle=shuffle), lambda lane: {"shares": shares}), Layout(50), epochs=20)
    expected = weights / weights.mean()
    counts = [np.bincount([row.index for row in rows_of(steps, epoch)], minlength=200) for epoch in range(20)]
    assert (abs(counts - expected) < 1).all()
    assert abs(np.mean(counts, axis=0) - expected).max() < 0.15
    assert len({row.seed for row in rows_of(steps)}) == 4000


@pytest.mark.parametrize("seed", range(12))
def test_skipped_rows_never_come_and_move_no_other_row(seed):
    rng = random.Random(seed)
    data = random_data(rng)
    layout = layout_on((1, 2), drop_last=False)
    for plain, edited in zip(run(data, layout, 1), run(skipping(data, 3), layout, 1), strict=True):
        assert all(row.index % 3 for row in edited.rows)
        assert not Counter(row for row in plain.rows if row.index % 3) - Counter(edited.rows)
        assert data.settings.pack or len(edited.rows) == len(plain.rows)


def test_a_bucket_whose_rows_are_all_skipped_is_served_from_another():
    data = recipe({"x": 9, "y": 2})
    data = with_lanes(data, lambda lane: {"skipped": np.arange(2 if lane.bucket == "y" else 0)})
    rows = rows_of(run(data, Layout(3, drop_last=False), epochs=1))
    assert [row.bucket for row in rows] == ["x"] * 11
