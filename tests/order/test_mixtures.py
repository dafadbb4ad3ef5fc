from collections import Counter
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightning_latents import LatentsError
from lightning_latents.order.cursor import Cursor
from lightning_latents.order.hashing import hash_arrays
from lightning_latents.order.plans.checks import whole_epoch
from lightning_latents.order.recipe import Layout
from lightning_latents.order.shuffles.interleave import Interleave, deal, scaled_divmod
from tests.order.simulate import every_row, identities, recipe, rows_of, run


@given(st.lists(st.integers(0, 30), min_size=1, max_size=9).filter(any), st.integers(0, 99))
def test_an_interleave_gives_each_part_in_order_and_counts_agree(lengths, key):
    merged = Interleave(np.array(lengths), [len(lengths)], hash_arrays(np.array([key])))
    positions = np.arange(sum(lengths))
    parts, places = merged.parts_at(np.zeros_like(positions), positions)
    assert merged.positions_of(parts, places).tolist() == positions.tolist()
    for part, length in enumerate(lengths):
        assert places[parts == part].tolist() == list(range(length))
    for position in range(len(positions) + 1):
        counts = merged.counts(np.array([position]))
        assert counts.tolist() == np.bincount(parts[:position], minlength=len(lengths)).tolist()
        assert np.abs(counts - np.array(lengths) * position / len(positions)).max() < 4


@given(st.integers(1, 2**50), st.integers(1, 2**50), st.data())
def test_products_beyond_int64_stay_exact(first, second, choose):
    divisor, factor = first + second, first
    values, offset = choose.draw(st.lists(st.integers(0, divisor), min_size=1)), choose.draw(st.integers(0, first))
    quotients, remainders = scaled_divmod(np.array(values), factor, offset, divisor)
    assert list(zip(quotients, remainders, strict=True)) == [divmod(v * factor + offset, divisor) for v in values]


def test_a_mixture_of_trillions_is_resumed_by_arithmetic():
    data = recipe(3 * 10**12, 10**12, shard_rows=10**12)
    cursor, layout = Cursor(data, "error"), Layout(256, 1000, 1024)
    cursor.set_epoch(10**4)
    plan = cursor.plan(layout)
    draws = plan.draw(np.array([len(plan) * 9 // 10]))
    assert np.bincount(draws.lanes).tolist() == [192, 64]
    assert plan.state_after(len(plan) // 2).position == len(plan) // 2 * 256 * 1024


def test_every_batch_holds_nearly_exact_shares():
    steps = run(recipe(50, 500, 5, weights=[0.6, 0.3, 0.1], epoch_size=400), Layout(20))
    for step in steps:
        counts = Counter(row.source for row in step.rows)
        assert max(abs(counts[name] - share) for name, share in zip("abc", (12, 6, 2), strict=True)) <= 1
    assert Counter(row.source for row in rows_of(steps)) == {"a": 480, "b": 240, "c": 80}


def test_a_tiny_weight_adds_up_over_epochs_and_zero_gives_nothing():
    rows = rows_of(run(recipe(9, 9, 9, weights=[0.99, 0.01, 0], epoch_size=10), Layout(10), epochs=50))
    assert Counter(row.source for row in rows) == {"a": 495, "b": 5}
    assert deal(10**30, [Fraction("0.1"), Fraction("0.9")]) == [10**29, 9 * 10**29]


def test_a_tiny_source_does_not_always_fall_in_the_dropped_tail():
    assert 20 < sum(row.source == "b" for row in rows_of(run(recipe(14, 1), Layout(8), epochs=80))) < 60


def test_every_rank_sees_every_source():
    steps = run(recipe(60, 60, 60, 60), Layout(1, 0, 4), epochs=1)
    for rank in range(4):
        assert min(Counter(step.by_rank[rank][0].source for step in steps)[name] for name in "abcd") >= 5


def test_neighbouring_seeds_share_no_epoch_and_a_rows_seed_changes_with_the_pass():
    runs = [run(recipe(40, seed=seed), Layout(1), epochs=3) for seed in range(3)]
    assert len({tuple(row.index for row in rows_of(steps, epoch)) for steps in runs for epoch in range(3)}) == 9
    assert len({row.seed for steps in runs for row in rows_of(steps)}) == 9 * 40


def test_without_shuffle_rows_come_as_stored():
    assert [row.index for row in rows_of(run(recipe(5, shuffle=False), Layout(1)))] == [0, 1, 2, 3, 4] * 2


TWENTY_SHAPES = {f"shape {number}": 5 if number == 0 else 4 for number in range(20)}


def test_81_rows_in_20_shapes_can_all_be_seen_with_one_shape_a_step():
    data = recipe(TWENTY_SHAPES)
    steps = run(data, Layout(4, 0, 4, drop_last=False), epochs=1)
    assert identities(rows_of(steps)) == every_row(data)
    assert [len({row.bucket for row in step.rows}) for step in steps] == [1] * 20
    with pytest.raises(LatentsError, match=r"20 of 20 buckets .* hide them for ever"):
        whole_epoch(data, Layout(16))


def test_drop_last_leaves_out_other_rows_of_a_bucket_in_each_epoch():
    data = recipe({"wide": 11, "tall": 6})
    assert whole_epoch(data, Layout(4)).dropped_rows == {"tall": 2, "wide": 3}
    assert set(identities(rows_of(run(data, Layout(4), epochs=10)))) == set(every_row(data))


def test_with_weights_a_bucket_below_the_global_batch_still_gets_its_share():
    rows = rows_of(run(recipe({"wide": 38, "tall": 2}, weights=[1]), Layout(8), epochs=20))
    assert Counter(row.bucket for row in rows) == {"wide": 760, "tall": 40}


def test_an_epoch_below_one_global_batch_is_refused():
    with pytest.raises(LatentsError, match=r"has 7 rows, less than the global batch of 8 \(2 rows x 2 ranks x 2"):
        whole_epoch(recipe(7), Layout(2, 0, 2, 2))
