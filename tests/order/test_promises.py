"""One order, exact resume, lockstep and no double counting, over random data and clusters."""

from collections import Counter
from dataclasses import replace

from hypothesis import assume, given, settings
from hypothesis import strategies as st

from lightning_latents.order.plans.evaluation import EvaluationPlan
from lightning_latents.order.recipe import Layout
from tests.order.simulate import (
    batches_of,
    every_row,
    global_batch_sizes,
    identities,
    layouts,
    recipes,
    rows_of,
    run,
    trained,
)


@given(recipes(), global_batch_sizes, st.booleans(), st.data())
def test_each_step_has_the_same_rows_and_seeds_on_any_layout(data, size, drop_last, choose):
    alone = run(data, Layout(size, drop_last=drop_last))
    spread = run(data, choose.draw(layouts(size, drop_last)))
    assert [(step.rows, step.state) for step in spread] == [(step.rows, step.state) for step in alone]
    assert all(len({row.bucket for row in step.rows}) == 1 for step in alone)
    assert 2 * sum(step.epoch == 0 for step in alone) == len(alone)


@given(recipes(), global_batch_sizes, st.booleans(), st.data())
def test_a_run_resumed_again_and_again_on_any_layout_trains_the_rows_of_an_unstopped_one(data, size, drop_last, choose):
    rest = unstopped = run(data, Layout(size, drop_last=drop_last), epochs=3)
    assume(unstopped)
    for _ in range(2):
        if rest:
            cut = choose.draw(st.integers(0, len(rest) - 1))
            resumed = run(data, choose.draw(layouts(size, drop_last)), epochs=3, state=rest[cut].state)
            assert trained(resumed) == trained(rest[cut + 1 :])
            rest = resumed


@given(recipes(single_pass=True), global_batch_sizes, global_batch_sizes, st.booleans(), st.data())
def test_another_global_batch_size_repeats_nothing_and_changes_only_the_tail(data, size, new_size, drop_last, choose):
    first = run(data, Layout(size, drop_last=drop_last))
    assume(first)
    cut = choose.draw(st.integers(0, len(first) - 1))
    steps = first[: cut + 1] + run(data, choose.draw(layouts(new_size, drop_last)), epochs=3, state=first[cut].state)
    for epoch in range(3):
        seen = identities(rows_of(steps, epoch))
        assert len(seen) == len(set(seen))
        missing = Counter(bucket for _, bucket, _ in set(every_row(data)) - set(seen))
        assert max(missing.values(), default=0) < (max(size, new_size) if drop_last else 1)


@given(recipes(buckets=False), global_batch_sizes, global_batch_sizes, st.data())
def test_another_global_batch_size_keeps_the_rows_of_weighted_and_sized_epochs(data, size, new_size, choose):
    first = run(data, Layout(size, drop_last=False))
    cut = choose.draw(st.integers(0, len(first) - 1))
    steps = first[: cut + 1] + run(data, choose.draw(layouts(new_size, False)), state=first[cut].state)
    for epoch in range(2):
        assert sorted(rows_of(steps, epoch)) == sorted(rows_of(first, epoch))


@given(recipes(single_pass=True), global_batch_sizes, st.data())
def test_training_without_drop_last_sees_each_row_once(data, size, choose):
    steps = run(data, choose.draw(layouts(size, drop_last=False)))
    assert identities(rows_of(steps, 0)) == identities(rows_of(steps, 1)) == every_row(data)


@settings(max_examples=150)
@given(recipes(single_pass=True), st.integers(1, 6), st.integers(1, 7))
def test_evaluation_sees_each_row_once_and_repeats_one_only_where_no_split_exists(data, batch_size, world_size):
    layout = Layout(batch_size, 0, world_size)
    plans = [EvaluationPlan(data, replace(layout, rank=rank)) for rank in range(world_size)]
    ranks = [batches_of(plan, data) for plan in plans]
    batches = [batch for batches in ranks for batch in batches]
    assert len({len(batches) for batches in ranks}) == 1
    assert identities(row for rows, _ in batches for row in rows) == every_row(data)
    assert all(0 < len(rows) + repeats <= batch_size for rows, repeats in batches)
    assert all(len({row.bucket for rows, _ in together for row in rows}) == 1 for together in zip(*ranks, strict=True))

    by_bucket = Counter(bucket for _, bucket, _ in every_row(data))
    needed = sum(max(-(-rows // (batch_size * world_size)) * world_size - rows, 0) for rows in by_bucket.values())
    assert sum(repeats for _, repeats in batches) == plans[0].repeated_rows == needed


@given(recipes(buckets=False))
def test_each_source_is_seen_whole_before_any_of_its_rows_comes_again(data):
    rows = rows_of(run(data, Layout(1, drop_last=False), epochs=3))
    for source in data.sources:
        indices = [row.index for row in rows if row.source == source.name]
        for start in range(0, len(indices), source.rows):
            one_pass = indices[start : start + source.rows]
            assert len(set(one_pass)) == len(one_pass)
