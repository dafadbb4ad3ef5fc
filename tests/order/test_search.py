"""The order run backwards: the steps that have a row, and a run's epochs without a walk through each."""

import random
from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest

from lightning_latents import BlockShuffle
from lightning_latents.order.plans.checks import whole_epoch
from lightning_latents.order.plans.training import TrainingPlan
from lightning_latents.order.recipe import Layout
from lightning_latents.order.saving.resume import resume
from lightning_latents.order.saving.state import Cut, Era
from lightning_latents.order.shuffles.permutation import Permutations, permute
from lightning_latents.order.steering.replay import legs, replay
from tests.order.simulate import recipe
from tests.order.uneven import layout_on, random_data, scheduled, skipping, steered, with_lanes


def check_every_row(plan, steps, rng, rows=12):
    draws = plan.draw_steps(np.arange(steps))
    expected = defaultdict(list)
    for lane, index, step in zip(
        draws.lanes, draws.indices, np.repeat(range(steps), np.diff(draws.bounds)), strict=True
    ):
        expected[lane, index].append(step)
    for _ in range(rows):
        lane = rng.randrange(len(plan.recipe.lanes))
        index = rng.randrange(plan.recipe.lanes[lane].rows)
        assert plan.steps_with(lane, index, steps) == expected[lane, index]


@pytest.mark.parametrize("size", [1, 5, 256, 257, 1000, 2**16 + 1, 2**62])
def test_a_permutation_runs_backwards(size):
    indices = np.arange(max(size - 2000, 0), size)
    permutation = Permutations(np.array([size]), np.array([7], np.uint64))
    assert np.array_equal(permutation.backward(np.zeros_like(indices), permute(indices, size, 7)), indices)


@pytest.mark.parametrize("seed", range(40))
def test_a_row_is_found_in_just_the_steps_that_have_it(seed):
    rng = random.Random(seed)
    data, stages = steered(rng, random_data(rng), 1)
    if rng.random() < 0.5:
        data = skipping(data, rng.randint(2, 5))
    if len(data.lanes) > 1 and rng.random() < 0.2:
        gone = data.lanes[0]
        data = with_lanes(data, lambda lane: {"skipped": np.arange(lane.rows)} if lane is gone else {})
    layout = layout_on((1, 2), rng.random() < 0.5, stages)
    state = whole_epoch(data, layout).state_after(4)
    data = replace(data, settings=replace(data.settings, seed=rng.choice([data.settings.seed, 1234])))
    epochs = replay(Era(resume(state, data, layout, "continue").state), data, layout)
    for _ in range(2):
        plan, steps = next(epochs)
        if steps:
            check_every_row(plan, rng.choice([steps, rng.randint(1, steps)]), rng, rows=8)


@pytest.mark.parametrize("shuffle", [True, BlockShuffle(None, window_blocks=4, stripes=3), BlockShuffle(7, stripes=2)])
def test_a_row_is_found_among_many_blocks_and_passes(shuffle):
    plan = whole_epoch(recipe(3001, 700, weights=[1, 1], shuffle=shuffle, shard_rows=100), Layout(16))
    check_every_row(plan, plan.steps, random.Random(0))


def test_a_row_is_found_among_a_trillion_without_planning_them():
    plan = whole_epoch(recipe(10**12, shard_rows=10**10), Layout(1000))
    (step,) = plan.steps_with(0, 12_345, plan.steps)
    assert 12_345 in plan.draw_steps(np.array([step])).indices


def place_of(plan):
    return replace(plan.state, lanes=[replace(lane, passed_over=0) for lane in plan.state.lanes])


@pytest.mark.parametrize("seed", range(12))
def test_legs_have_the_epochs_that_a_walk_finds(seed):
    rng = random.Random(seed)
    data, stages = steered(rng, random_data(rng), rng.choice([1, 70]))
    layout = layout_on((1, 2), rng.random() < 0.5, stages)
    era = Era(whole_epoch(data, layout).state, rng.choice([(), (Cut(1, 3, 2),)]))
    limit = rng.choice([None, 7, 0.6])
    walk = replay(era, data, layout, limit)
    for leg in legs(era, data, layout, 150, limit):
        for number in range(leg.epochs):
            plan, steps = next(walk)
            assert place_of(leg.epoch(number).plan) == place_of(plan)
            assert leg.steps == min(steps, 150 - plan.state.step)
    assert leg.stop == 150


def test_a_billion_epochs_are_a_few_legs():
    data = scheduled(recipe(40, 40, weights=[1, 1]), [{0: 1, 10**9 + 5: 3}, 1])
    start = whole_epoch(data, Layout(8)).state
    found = list(legs(Era(start), data, Layout(8), 10**10))
    assert [leg.epochs for leg in found] == [1, 10**8 - 1, 1, 9 * 10**8 - 1]
    assert TrainingPlan(data, found[-1].state_after(found[-1].epochs), Layout(8)).state.step == 10**10
