from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightning_latents import BlockShuffle
from lightning_latents.order.cursor import Cursor
from lightning_latents.order.hashing import hash_arrays
from lightning_latents.order.plans import dealing
from lightning_latents.order.recipe import Layout
from lightning_latents.order.shuffles.blocks import BlockPasses, EvenLines, GivenLines
from tests.order.simulate import recipe, rows_of, run


def one_pass(shuffle, shard_rows, key):
    keys = np.array([key], np.uint64)
    if shuffle.block_rows is None:
        return BlockPasses(shuffle, GivenLines(np.array(shard_rows), np.array([len(shard_rows)]), keys), keys + 1)
    return BlockPasses(shuffle, EvenLines(np.array([sum(shard_rows)]), shuffle.block_rows, keys), keys + 1)


@given(
    st.lists(st.integers(0, 40), min_size=1, max_size=12).filter(any),
    st.builds(
        BlockShuffle,
        block_rows=st.none() | st.integers(1, 50),
        window_blocks=st.integers(1, 5),
        stripes=st.integers(1, 6),
    ),
    st.integers(0, 99),
)
def test_a_pass_is_a_seekable_bijection_whatever_the_shards(shard_rows, shuffle, key):
    passes, places = one_pass(shuffle, shard_rows, key), np.arange(sum(shard_rows))
    which = np.zeros_like(places)
    indices = passes.indices(which, places)
    assert sorted(indices.tolist()) == places.tolist()
    assert passes.indices(which[::-3], places[::-3]).tolist() == indices[::-3].tolist()


@pytest.mark.parametrize("block_rows", [None, 10])
def test_a_window_holds_whole_blocks_shuffled_together_and_so_do_substitutes(block_rows):
    passes = one_pass(BlockShuffle(block_rows=block_rows, window_blocks=4), [10] * 24, 1)
    places = np.arange(240)
    which = np.zeros_like(places)
    windows = (passes.indices(which, places) // 10).reshape(6, 40).tolist()
    substitutes = (passes.neighbours(which, places, hash_arrays(places)) // 10).reshape(6, 40).tolist()
    for blocks, others in zip(windows, substitutes, strict=True):
        assert len(set(blocks)) == 4 and len(set(blocks[:10])) > 1
        assert set(others) == set(blocks)
    assert [min(blocks) for blocks in windows] != sorted(min(blocks) for blocks in windows)


@pytest.mark.parametrize(("nodes", "per_node"), [(2, 2), (4, 1), (4, 2), (1, 3)])
def test_with_stripes_each_node_needs_only_its_own_shards(nodes, per_node):
    data = recipe(480, shard_rows=10, shuffle=BlockShuffle(window_blocks=2, stripes=4))
    steps = run(data, Layout(24 // (nodes * per_node), 0, nodes * per_node))
    for epoch in range(2):
        for node in range(nodes):
            ranks = slice(node * per_node, (node + 1) * per_node)
            own = [row for step in steps if step.epoch == epoch for rows in step.by_rank[ranks] for row in rows]
            assert len({row.index // 10 for row in own}) == 48 // nodes


@given(st.integers(1, 60), st.integers(2, 9), st.integers(1, 4), st.integers(2, 5), st.booleans())
def test_the_ranks_take_a_steps_rows_in_the_order_of_their_stripes(rows, stripes, batch_size, world_size, few_at_once):
    data = recipe(rows, shuffle=BlockShuffle(3, stripes=stripes), epoch_size=90)
    size, items = batch_size * world_size, []
    with mock.patch.object(dealing, "MOST_PLANNED", 2 * size if few_at_once else 2**18):
        for rank in range(world_size):
            plan = Cursor(data, "error").plan(Layout(batch_size, rank, world_size))
            items.append(plan.draw(np.arange(len(plan))).items.reshape(-1, batch_size))
    for step, taken in enumerate(np.hstack(items).tolist()):
        assert taken == sorted(range(step * size, (step + 1) * size), key=lambda item: item % rows % stripes)


def test_each_epoch_takes_the_blocks_in_another_order():
    steps = run(recipe(200, shard_rows=10, shuffle=BlockShuffle(window_blocks=1)), Layout(10))
    assert [row.index // 10 for row in rows_of(steps, 0)] != [row.index // 10 for row in rows_of(steps, 1)]


def test_a_trillion_rows_in_small_blocks_need_no_table():
    data = recipe(10**12, shard_rows=10**12, shuffle=BlockShuffle(block_rows=1000, window_blocks=8))
    plan = Cursor(data, "error").plan(Layout(512))
    assert len(set((plan.draw(np.array([len(plan) - 1])).indices // 1000).tolist())) == 8
