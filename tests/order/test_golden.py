"""Checkpoints stand for an order, so these results may never change. A new format version gets a file of its own."""

import json
import random
from pathlib import Path

import numpy as np
import pytest

from lightning_latents import BlockShuffle
from lightning_latents.order.hashing import digest, hash_int, hash_text
from lightning_latents.order.plans.evaluation import EvaluationPlan
from lightning_latents.order.recipe import Layout
from lightning_latents.order.selection import AllRows, Share
from lightning_latents.order.shuffles.permutation import permute
from tests.order.simulate import batches_of, recipe, run
from tests.order.uneven import CLUSTERS, layout_on, random_data, skipping, steered

LAYOUT = Layout(2, 0, 2, drop_last=False)
RECIPES = {
    "small": recipe(13),
    "feistel": recipe(1000, seed=-3, epoch_size=12),
    "mixture": recipe(9, 4, 2, seed=1),
    "weighted": recipe(300, 3, weights=[0.7, 0.3], epoch_size=14, seed=2),
    "buckets": recipe({"x": 6, "y": 3}, {"y": 5}, seed=3),
    "weighted buckets": recipe({"x": 6, "y": 3}, {"y": 5}, weights=[1, 2], seed=4),
    "shards": recipe(19, shard_rows=3, shuffle=BlockShuffle(window_blocks=2, stripes=2)),
    "blocks": recipe(11, 7, shuffle=BlockShuffle(4, window_blocks=2)),
}
CHANGED = recipe(4, 9, 5, names="bad", seed=8)


def written(steps):
    """A line for each step: its epoch, each rank's rows, and a digest of their seeds."""
    return [
        f"{step.epoch}: "
        + " | ".join(" ".join(f"{row.source}{row.bucket}{row.index}" for row in rows) for rows in step.by_rank)
        + f" #{sum(row.seed for row in step.rows) % 10**6}"
        for step in steps
    ]


def arithmetic():
    evaluation = EvaluationPlan(RECIPES["mixture"], LAYOUT)
    return {
        "hashes": [hash_int(0), hash_int(1, -2, 2**63), hash_text("4x32x32 é")],
        "permutations": [permute(np.arange(5), size, 11).tolist() for size in (5, 256, 257, 10**9, 2**62)],
        "held out": Share(AllRows(100), 0.07, 5).rows(np.arange(7)).tolist(),
        "evaluation seeds": [row.seed for row in batches_of(evaluation, RECIPES["mixture"])[0][0]],
    }


@pytest.fixture(scope="module")
def golden():
    return json.loads(Path(__file__).with_name("golden_v1.json").read_text())


def test_the_arithmetic_is_pinned(golden):
    assert arithmetic() == golden["arithmetic"]


@pytest.mark.parametrize("name", RECIPES)
def test_the_order_is_pinned_and_a_stored_state_resumes_in_it(golden, name):
    pinned, steps = golden["runs"][name], run(RECIPES[name], LAYOUT)
    assert written(steps) == pinned["steps"]
    added = {"version": 2, "step": 2, "epoch_steps": 2, "pace": {"batch_sizes": [[0, 4]], "drop_last": False}}
    assert steps[1].state == pinned["state"] | added
    assert written(run(RECIPES[name], LAYOUT, state=pinned["state"])) == pinned["steps"][2:]


def test_the_order_after_a_change_is_pinned(golden):
    steps = run(CHANGED, LAYOUT, 2, golden["runs"]["mixture"]["state"], "continue")
    assert written(steps) == golden["changed"]["steps"]
    assert written(run(CHANGED, LAYOUT, state=golden["changed"]["state"])) == golden["changed"]["steps"][1:]


def run_of_version_2(seed):
    """A digest of every rank's rows and seeds in a random run with the features of version 2, and a state of it."""
    rng = random.Random(seed)
    data = random_data(rng)
    data, stages = steered(rng, skipping(data, 7) if seed % 3 == 0 else data, 1)
    layout = layout_on(rng.choice(CLUSTERS), rng.random() < 0.5, stages)
    return data, layout, run(data, layout, epochs=4)


def digest_of(steps):
    return digest([line.encode() for line in written(steps)])


@pytest.mark.parametrize("seed", range(12))
def test_uneven_and_steered_orders_are_pinned_and_a_stored_state_resumes_in_them(seed):
    pinned = json.loads(Path(__file__).with_name("golden_v2.json").read_text())[seed]
    data, layout, steps = run_of_version_2(seed)
    assert digest_of(steps) == pinned["steps"]
    assert digest_of(run(data, layout, 4, pinned["state"])) == pinned["steps after the state"]
