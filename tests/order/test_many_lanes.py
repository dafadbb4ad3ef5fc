"""Many lanes are planned together, and get the rows that each would get alone."""

import cProfile
import pstats
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_latents.config import BlockShuffle
from lightning_latents.order.plans import dealing
from lightning_latents.order.plans.training import plan_epoch
from lightning_latents.order.quotas import first_state
from lightning_latents.order.recipe import CompactEnds, Layout
from lightning_latents.order.shuffles import lane
from tests.order.simulate import recipe

SHUFFLES = [True, BlockShuffle(window_blocks=2), BlockShuffle(100, window_blocks=3, stripes=4)]


def mixture(sizes, **options):
    weights = [1 + number % 7 for number in range(len(sizes))]
    return recipe(*sizes, weights=weights, names=list(map(str, range(len(sizes)))), **options)


def calls_to_draw(data, layout):
    plan = plan_epoch(data, layout, 0)
    plan.draw(np.arange(1))
    with cProfile.Profile() as profile:
        plan.draw(np.arange(64))
    return pstats.Stats(profile).total_calls


@pytest.mark.parametrize("shuffle", SHUFFLES)
@pytest.mark.parametrize("ranks", [1, 4096])
def test_planning_takes_no_python_for_each_source(shuffle, ranks):
    def calls(sources):
        data = mixture(range(30_000, 30_000 + sources), shard_rows=5000, shuffle=shuffle, epoch_size=10**8)
        return calls_to_draw(data, Layout(64, ranks // 2, ranks))

    assert calls(1000) < calls(10) + 8 * 990


@pytest.mark.parametrize("shuffle", SHUFFLES)
def test_lanes_that_are_planned_together_get_what_each_gets_alone(shuffle, monkeypatch):
    monkeypatch.setattr(lane, "_BLOCKS_AT_ONCE", 50)
    data = mixture([1, 5, 256, 257, 1000, 4097], shard_rows=60, shuffle=shuffle)
    orders = lane.LaneOrders(data, first_state(data, Layout(8)))
    lanes, items = np.random.default_rng(0).integers(0, [6, 9000], (3000, 2)).T
    together = orders.indices(lanes, items)
    for place in range(0, 3000, 30):
        assert orders.indices(lanes[place : place + 1], items[place : place + 1]) == together[place]


@settings(max_examples=60)
@given(
    st.lists(st.integers(1, 3000), min_size=2, max_size=6),
    st.integers(2, 40),
    st.builds(Layout, st.integers(1, 20), world_size=st.integers(2, 70), accumulate=st.integers(1, 2)),
    st.booleans(),
    st.integers(0, 99),
)
def test_the_search_by_stripe_finds_what_sorting_the_step_does(sizes, stripes, layout, has_buckets, seed):
    sources = [{"a": size, "b": 7} for size in sizes] if has_buckets else sizes
    data = mixture(sources, shard_rows=500, shuffle=BlockShuffle(stripes=stripes), epoch_size=7001, seed=seed)
    plan = plan_epoch(data, replace(layout, rank=seed % layout.world_size, drop_last=False), 1)
    found = []
    for searches in (True, False):
        with mock.patch.object(dealing, "search_pays", return_value=searches):
            draws = plan.draw(np.arange(len(plan)))
        found.append((draws.lanes.tolist(), draws.items.tolist()))
    assert found[0] == found[1]


@pytest.mark.parametrize(("ends", "item_bytes"), [([0, 255, 300], 1), ([256, 256, 70_000], 4), ([1, 2**40], 8)])
def test_compact_ends_take_the_fewest_bytes_that_hold_them(ends, item_bytes):
    compact = CompactEnds(np.array(ends))
    assert np.asarray(compact).tolist() == ends
    assert compact.sizes.itemsize == item_bytes
