"""Resuming on other data or settings."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightning_latents import BlockShuffle, LatentsError
from lightning_latents.order.recipe import Layout
from lightning_latents.order.saving.stored import load_state
from tests.order.simulate import every_row, identities, recipe, rows_of, run, shuffles, trained

ALL_ROWS = Layout(3, drop_last=False)


@given(st.permutations(range(3)), st.integers(0, 20), st.booleans())
def test_listing_the_sources_in_another_order_is_no_change(order, cut, weighted):
    def listed(order):
        weights = [(1, 2, 5)[place] for place in order] if weighted else None
        return recipe(*((11, 7, 20)[place] for place in order), weights=weights, names=["abc"[n] for n in order])

    unstopped = run(listed(range(3)), ALL_ROWS)
    assert trained(run(listed(order), ALL_ROWS, state=unstopped[cut].state)) == trained(unstopped[cut + 1 :])


@given(st.integers(0, 11), st.sampled_from(["a", "ac", "abc", "cb", "c"]))
def test_after_sources_come_and_go_every_epoch_still_sees_each_row_once(cut, names):
    sizes = {"a": 11, "b": 7, "c": 9}
    first, data = run(recipe(11, 7), ALL_ROWS), recipe(*map(sizes.get, names), names=names)
    steps = first[: cut + 1] + run(data, ALL_ROWS, 4, first[cut].state, "continue")
    for epoch in range(first[cut].state["epoch"], 4):
        assert identities(row for row in rows_of(steps, epoch) if row.source in names) == every_row(data)


@given(st.integers(0, 11), shuffles, shuffles, st.integers(0, 3))
def test_another_seed_or_shuffle_lets_the_open_pass_end_without_a_repeat(cut, before, after, second_cut):
    first, data = run(recipe(11, 7, shuffle=before), ALL_ROWS), recipe(11, 7, seed=1, shuffle=after)
    rest = run(data, ALL_ROWS, 3, first[cut].state, "continue")
    for epoch in range(3):
        assert identities(rows_of(first[: cut + 1] + rest, epoch)) == every_row(data)
    assert trained(run(data, ALL_ROWS, 3, rest[second_cut].state)) == trained(rest[second_cut + 1 :])
    assert trained(rest[-6:]) == trained(run(data, ALL_ROWS, 3)[-6:])


def test_new_weights_hold_from_the_checkpoint_on_and_no_source_starts_again():
    first = run(recipe(300, 300, weights=[1, 1], epoch_size=120), Layout(12))[:4]
    rest = run(recipe(300, 300, weights=[3, 1], epoch_size=120), Layout(12), 2, first[-1].state, "continue")
    assert [Counter(row.source for row in step.rows) for step in rest] == [{"a": 9, "b": 3}] * 16
    assert len(set(identities(rows_of(first + rest)))) == 240


@given(st.lists(st.integers(1, 12), min_size=1, max_size=3), st.integers(0, 5), st.booleans())
def test_weights_in_the_same_proportions_are_no_change_and_move_no_row(weights, cut, buckets):
    sources = [{"x": 9, "y": 4} if buckets else 13] * len(weights)
    unstopped = run(recipe(*sources, weights=weights), ALL_ROWS, 3)
    for total in (sum(weights), 7, 0.01):
        scaled = recipe(*sources, weights=[weight / total for weight in weights])
        rest = run(scaled, ALL_ROWS, 3, unstopped[cut].state)
        assert trained(rest) == trained(unstopped[cut + 1 :])
        assert trained(run(scaled, ALL_ROWS, 3, rest[0].state)) == trained(rest[1:])


def test_a_source_that_was_dropped_and_comes_back_is_new():
    state = run(recipe(6, 6), ALL_ROWS)[0].state
    state = run(recipe(6), ALL_ROWS, 2, state, "continue")[0].state
    state = run(recipe(6, 6), ALL_ROWS, 2, state, "continue")[0].state
    assert [source["key"] for source in state["sources"]] == [0, 2]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (recipe(12), "'a' had 11 rows and now has 12"),
        (recipe(11, epoch_size=5), "epoch_size was None and is now 5"),
        (recipe(11, shuffle=BlockShuffle()), "shuffle was True and is now BlockShuffle"),
        (recipe({"x": 11}), "bucket_by was None and is now 'latent'"),
    ],
)
def test_a_change_is_refused_with_both_values_and_either_way_out_works(data, message):
    state = run(recipe(11), ALL_ROWS)[1].state
    with pytest.raises(LatentsError, match=message):
        run(data, ALL_ROWS, state=state)
    restarted = run(data, ALL_ROWS, 2, state, "restart")
    assert len(set(identities(rows_of(restarted, 0)))) == data.epoch_size
    assert run(data, ALL_ROWS, 2, state, "continue")[-1].state["epoch"] == 2


def damaged(state):
    """The state with each of its values missing, and of the wrong kind."""
    for holder in (state, state["sources"][0], state["lanes"][0]):
        for name, value in list(holder.items()):
            del holder[name]
            if name not in ("step", "epoch_steps", "pace"):  # a state from version 1 has none
                yield name
            if isinstance(value, int):
                holder[name] = "seven"
                yield name
            holder[name] = value


def test_a_damaged_foreign_or_newer_state_is_an_error():
    state = run(recipe(11), ALL_ROWS)[1].state
    for _ in damaged(state):
        with pytest.raises(LatentsError):
            load_state(state)
    with pytest.raises(LatentsError, match=r"version 3, .* Upgrade"):
        load_state(state | {"version": 3})
    with pytest.raises(LatentsError, match="not the state of a LatentLoader"):
        load_state({"num_samples_yielded": 3})
