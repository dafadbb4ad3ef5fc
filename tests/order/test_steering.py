"""Schedules, skips and edits: each moves only what it names, and the history finds every step again."""

import json
import math
import random
from collections import Counter
from dataclasses import replace
from fractions import Fraction

import numpy as np
import pytest

from lightning_latents import LatentsError, Schedule
from lightning_latents.order.cursor import Cursor
from lightning_latents.order.plans.checks import whole_epoch
from lightning_latents.order.recipe import Layout
from lightning_latents.order.saving.stored import dump_state, load_state
from lightning_latents.order.steering.history import eras
from lightning_latents.order.steering.replay import replay
from lightning_latents.order.steering.weights import weight_schedule
from tests.order.simulate import recipe, rows_of, run, trained
from tests.order.uneven import CLUSTERS, layout_on, random_data, scheduled, skipping, steered

MIXTURE = recipe(40, 40, weights=[1, 1])


def rows_by_step(plan, steps):
    if not steps:
        return []
    draws = plan.draw_steps(np.arange(steps))
    rows = list(zip(draws.lanes.tolist(), draws.indices.tolist(), strict=True))
    return [sorted(rows[start:stop]) for start, stop in zip(draws.bounds, draws.bounds[1:], strict=False)]


@pytest.mark.parametrize("seed", range(30))
def test_a_run_that_is_edited_at_a_resume_equals_one_that_had_the_edit_from_the_start(seed):
    rng = random.Random(seed)
    data = random_data(rng)
    drop_last = rng.random() < 0.5
    before = run(data, layout_on(rng.choice(CLUSTERS), drop_last), epochs=2)
    cut = rng.randrange(1, len(before))
    final, stages = steered(rng, data, cut)

    whole = run(final, layout_on(rng.choice(CLUSTERS), drop_last, stages), epochs=5)
    assert trained(whole[:cut]) == trained(before[:cut])
    resumed = run(final, layout_on(rng.choice(CLUSTERS), drop_last, stages), 5, before[cut - 1].state)
    assert trained(resumed) == trained(whole[cut:])
    assert [step.state for step in resumed] == [step.state for step in whole[cut:]]

    again = rng.randrange(len(whole))
    resumed = run(final, layout_on(rng.choice(CLUSTERS), drop_last, stages), 5, whole[again].state)
    assert trained(resumed) == trained(whole[again + 1 :])


@pytest.mark.parametrize("seed", range(30))
def test_the_history_gives_every_step_again(seed):
    rng = random.Random(seed)
    data, stages = steered(rng, random_data(rng), 1)
    layout = layout_on((1, 2), rng.random() < 0.5, stages)
    saved = None
    seen = []
    recipes = {}  # by the step at which they came into use
    for _ in range(4):
        cursor = Cursor(data, "continue")
        cursor.load(saved, layout)
        recipes[len(seen)] = data
        for _ in range(rng.randint(1, 3)):
            if data.sources[0].weight is not None and rng.random() < 0.4:
                cursor.set_weights({0: Fraction(rng.randint(1, 9))}, len(seen) + rng.randint(0, 3), layout)
            plan = cursor.plan(layout)
            steps = min(rng.choice([3, 3, 99]), plan.steps)
            seen += rows_by_step(plan, steps)
            for _ in range(min(2 * steps, len(plan))):
                cursor.take()
            if rng.random() < 0.7 or not plan.steps:
                cursor.set_epoch(max(plan.state.epoch + rng.choice([1, 1, 1, 3, -1]), 0))
            cursor.load(cursor.state(layout), layout)
        saved = load_state(json.loads(json.dumps(dump_state(cursor.state(layout)))))
        match rng.randrange(4):
            case 0:
                data = skipping(data, rng.randint(2, 5))
            case 1:
                data = replace(data, settings=replace(data.settings, seed=rng.randrange(100)))
            case 2:
                layout = layout_on((1, 2), rng.random() < 0.5, ((0, rng.choice([12, 18])),))

    found = []
    history = eras(saved)
    for era, stop in zip(history, [*(era.start.step for era in history[1:]), saved.step], strict=True):
        assert era.start.step == len(found)
        epochs = replay(era, recipes[max(step for step in recipes if step <= len(found))], layout)
        while len(found) < stop:
            plan, steps = next(epochs)
            found += rows_by_step(plan, min(steps, stop - len(found)))
    assert found == seen


def test_a_run_that_nobody_touches_stores_no_history_and_equal_cuts_are_stored_once():
    assert "history" not in run(MIXTURE, Layout(8), epochs=3)[-1].state
    cursor = Cursor(MIXTURE, "error")
    for epoch in range(50):
        cursor.set_epoch(epoch)
        cursor.plan(Layout(8))
        cursor.take()
    assert [era["cuts"] for era in dump_state(cursor.state(Layout(8)))["history"]] == [[[0, 48, 1]]]


@pytest.mark.parametrize("data", [recipe(40), MIXTURE, recipe({"x": 20, "y": 28})])
def test_a_skip_takes_out_just_the_steps_that_it_names(data):
    plain = [step.rows for step in run(data, Layout(4), epochs=6)]
    skipped = [step.rows for step in run(replace(data, skip_steps={0: 1, 3: 2, 7: 25}), Layout(4), epochs=6)]
    assert skipped == plain[1:4] + plain[6:10] + plain[35:]


def test_a_ramp_keeps_the_sequence_of_rows():
    data = recipe(90)
    singles = [step.rows[0] for step in run(data, Layout(1), epochs=1)]
    steps = run(data, Layout(2, stages=((0, 2), (5, 8))), epochs=1)
    assert [len(step.rows) for step in steps] == [2] * 5 + [8] * 10
    assert [step.rows for step in steps[4:6]] == [sorted(singles[8:10]), sorted(singles[10:18])]


def test_a_weight_of_0_pauses_a_source_which_then_goes_on_in_its_sequence():
    steps = run(scheduled(MIXTURE, [1, {0: 1, 3: 0, 6: 1}]), Layout(4), epochs=1)
    counts = [sum(row.source == "b" for row in step.rows) for step in steps]
    assert counts[:9] == [2, 2, 2, 0, 0, 0, 2, 2, 2]
    indices = [row.index for row in rows_of(steps) if row.source == "b"]
    assert len(set(indices)) == len(indices)


@pytest.mark.parametrize("between", ["linear", "cosine"])
def test_a_smooth_schedule_follows_its_curve(between):
    schedule = weight_schedule(Schedule({0: 9, 1_000_000: 1}, between=between))
    assert 64 <= len(schedule.changes) <= 129
    for step in range(0, 1_100_000, 9_973):
        way = min(step / 1_000_000, 1)
        way = way if between == "linear" else (1 - math.cos(math.pi * way)) / 2
        assert float(schedule.at(step)) == pytest.approx(9 - 8 * way, abs=0.06)


def test_short_stairs_do_not_starve_a_small_weight():
    weights = [Schedule({step: 1 + step // 50 % 2 for step in range(0, 1001, 50)}), 0.015]
    data = scheduled(recipe(50, 50, weights=[1, 1], epoch_size=20), weights)
    assert 10 <= Counter(row.source for row in rows_of(run(data, Layout(2), epochs=100)))["b"] <= 32


def test_a_long_schedule_of_many_sources_keeps_the_state_small():
    data = recipe(*[10**6] * 30, weights=[1] * 30, names=[f"source {n}" for n in range(30)], shard_rows=10**6)
    data = scheduled(data, [Schedule({0: n + 1, 10**6: 30 - n}, between="cosine") for n in range(30)])
    plan = whole_epoch(data, Layout(32))
    assert plan.steps > 900_000
    assert len(json.dumps(dump_state(plan.state_after(900_000)))) < 20_000


@pytest.mark.parametrize(
    ("change", "stages", "message"),
    [
        (lambda data: scheduled(data, [{0: 1, 2: 5, 9: 3}, 1]), None, "weight 2 at step 2, which has passed, and now"),
        (lambda data: scheduled(data, [Schedule({0: 1, 2: 2, 9: 3}), 1]), None, "at step 1, which has passed"),
        (lambda data: replace(data, skip_steps={3: 1}), None, "skip_steps had 0 at step 3, which has passed"),
        (lambda data: data, ((0, 4), (4, 8)), r"was \{0: 4, 3: 8\} and is now \{0: 4, 4: 8\}"),
        (lambda data: data, ((0, 2), (3, 8)), "Only stages from step 5 on can change"),
    ],
)
def test_an_edit_to_a_stage_that_has_passed_is_refused(change, stages, message):
    data = scheduled(MIXTURE, [{0: 1, 2: 2, 9: 3}, 1])
    layout = Layout(4, stages=((0, 4), (3, 8)))
    saved = run(data, layout)[4].state
    edited = replace(layout, stages=stages or layout.stages)
    with pytest.raises(LatentsError, match=message):
        run(change(data), edited, state=saved)
    assert run(change(data), edited, state=saved, on_data_change="continue")[0].state["step"] == 6


def test_a_ramp_of_batch_sizes_per_rank_resumes_on_more_ranks():
    saved = run(MIXTURE, Layout(4, stages=((0, 4), (3, 8))))[4].state
    assert len(run(MIXTURE, Layout(4, 0, 2, stages=((0, 8), (3, 16))), state=saved)[0].rows) == 16


def test_a_stage_that_cannot_work_is_refused_at_the_start():
    with pytest.raises(LatentsError, match="Every source has weight 0 at step 7"):
        whole_epoch(scheduled(MIXTURE, [{0: 1, 5: 0}, {0: 1, 7: 0, 9: 1}]), Layout(4))
    with pytest.raises(LatentsError, match="global batch of 100 from step 5 on"):
        whole_epoch(MIXTURE, Layout(4, stages=((0, 4), (5, 100))))
