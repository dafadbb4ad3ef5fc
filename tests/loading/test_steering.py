"""Schedules, skips and `set_weights` in a loop of your own."""

import json
import random
from collections import Counter
from itertools import islice

import numpy as np
import pytest
import torch
import torch.distributed as dist

from lightning_latents import Buckets, LatentDataset, LatentLoader, LatentsError, Schedule, Source
from tests.support.data import flat, ids, numbered
from tests.support.ranks import launch
from tests.support.states import as_version_1, saved
from tests.support.steering import CLUSTERS, KINDS, edited, mixture, random_config, source_of, write_sources


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    return write_sources(tmp_path_factory.mktemp("steered"))


def run(config, cluster, epochs, state=None):
    """Each step's rows over all ranks, with their seeds, and the state after it."""
    world_size, accumulate = cluster
    arguments = dict(config, world_size=world_size, accumulate=accumulate)
    dataset = LatentDataset(arguments.pop("train"))
    rows, states = {}, {}
    for rank in range(world_size):
        loader = LatentLoader(dataset, rank=rank, **arguments)
        if state:
            loader.load_state_dict(state)
        while loader.epoch < epochs:
            length = len(loader)
            is_whole = not saved(loader)["epoch_steps"]
            step = int(loader.step)
            count = 0
            for batch in loader:
                count += 1
                valid = batch["_valid"]
                pairs = zip(batch["id"][valid].tolist(), batch["_seed"][valid].tolist(), strict=True)
                rows.setdefault(step, []).extend(pairs)
                if loader.step > step:
                    states[step] = states.get(step) or saved(loader)
                    step = int(loader.step)
            assert count == length or not is_whole
    return [sorted(own) for own in rows.values()], list(states.values())


def endless(loader):
    while True:
        yield from loader


def loader_of(paths, *weights, **arguments):
    return LatentLoader(LatentDataset(mixture(paths, *weights)), **{"batch_size": 6} | arguments)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 12))])
def test_a_run_that_is_edited_at_a_resume_equals_one_that_had_the_edit_from_the_start(paths, kind, seed):
    rng = random.Random(f"{kind} {seed}")
    config = random_config(rng, paths, kind)
    before, states = run(config, rng.choice(CLUSTERS), epochs=1)
    cut = rng.randint(1, len(before))
    final = edited(rng, config, cut)

    whole, final_states = run(final, rng.choice(CLUSTERS), epochs=5)
    assert whole[:cut] == before[:cut]
    assert run(final, rng.choice(CLUSTERS), 5, states[cut - 1])[0] == whole[cut:]
    again = rng.randrange(len(whole))
    assert run(final, rng.choice(CLUSTERS), 5, final_states[again])[0] == whole[again + 1 :]


def test_a_skip_can_leave_epochs_empty(dataset):
    plain = ids(islice(endless(LatentLoader(dataset, batch_size=4)), 25))
    loader = LatentLoader(dataset, batch_size=4, skip_steps={0: 6, 4: 10})
    lengths, batches = [], []
    for _ in range(5):
        lengths.append(len(loader))
        batches += ids(loader)
    assert lengths == [0, 4, 0, 0, 5]
    assert batches == plain[6:10] + plain[20:]


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("bucket_by", [None, Buckets("side", sizes={1: 4})])
def test_set_weights_gives_the_run_that_had_the_stages_from_the_start(paths, workers, bucket_by):
    settings = {"accumulate": 2, "bucket_by": bucket_by}
    expected = ids(islice(endless(loader_of(paths, {0: 1, 2: 0, 9: 5}, {0: 1, 14: 0.1}, **settings)), 50))

    reading = {"num_workers": workers, "persistent_workers": True, "multiprocessing_context": "fork"}
    loader = loader_of(paths, 1, 1, prefetch_factor=8, **settings, **reading)
    batches = endless(loader)
    found = ids(islice(batches, 3))
    loader.set_weights({"a": 0})  # within step 1
    loader.set_weights({"b": 0.1}, step=14)
    found += ids(islice(batches, 15))
    loader.set_weights({"a": 5})
    state = saved(loader)
    found += ids(islice(batches, 32))
    loader.close()
    assert found == expected
    assert {source_of(row) for row in flat(found[4:18])} == {"b"}

    resumed = loader_of(paths, 1, 1, **settings)
    resumed.load_state_dict(state)
    resumed.set_weights({"a": 0}, step=2)  # to say the same again is no edit
    assert ids(islice(endless(resumed), 32)) == expected[18:]


@pytest.mark.parametrize(
    ("weights", "step", "message"),
    [
        ({"a": 2}, 2, "cannot change step 2, which has passed. The next is 3"),
        ({"a": 0, "b": 0}, 7, "Every source has weight 0 at step 7"),
        ({"aa": 2}, None, "names 'aa', which is no source"),
        ({"a": -1}, None, "The weight of 'a'"),
        ({"a": float("nan")}, None, "The weight of 'a'"),
        ([1, 2], None, "a mapping from names of sources to weights"),
    ],
)
def test_weights_that_cannot_hold_are_refused_and_change_nothing(paths, weights, step, message):
    loader = loader_of(paths, 1, 1)
    found = ids(islice(loader, 3))
    with pytest.raises(LatentsError, match=message):
        loader.set_weights(weights, step=step)
    assert found + ids(loader) == ids(loader_of(paths, 1, 1))


@pytest.mark.parametrize(
    ("weights", "arguments", "message"),
    [
        ([{0: 1, 2: 3}, 1], {}, "had weight 1 at step 2, which has passed, and now has weight 3"),
        ([1, 1], {"skip_steps": {1: 1}}, "skip_steps had 0 at step 1, which has passed"),
        ([1, 1], {"batch_size": {0: 6, 2: 8}}, "Only stages from step 3 on can change"),
    ],
)
def test_an_edit_to_a_step_that_has_passed_is_refused(paths, weights, arguments, message):
    first = loader_of(paths, 1, 1)
    list(islice(first, 3))
    with pytest.raises(LatentsError, match=message):
        loader_of(paths, *weights, **arguments).load_state_dict(saved(first))


def test_a_later_stage_that_cannot_work_is_refused_before_the_first_batch(paths):
    with pytest.raises(LatentsError, match="Every source has weight 0 at step 5,000"):
        next(iter(loader_of(paths, {0: 1, 5000: 0}, {0: 1, 100: 0})))
    sizes = {"batch_size": None, "global_batch_size": {0: 6, 5000: 8}}
    with pytest.raises(LatentsError, match="global_batch_size=8, from step 5,000 on, does not divide among 3 ranks"):
        next(iter(loader_of(paths, 1, 1, rank=0, world_size=3, **sizes)))


def test_the_batch_size_is_that_of_the_next_step(dataset):
    loader = LatentLoader(dataset, batch_size={0: 2, 3: 5})
    sizes = [loader.batch_size]
    for batch in loader:
        assert len(batch["id"]) == sizes[-1]
        sizes.append(loader.batch_size)
    assert sizes == [2, 2, 2, 5, 5, 5, 5]


def test_a_state_of_version_1_can_be_steered(paths):
    first = loader_of(paths, 1, 1)
    list(islice(endless(first), 30))
    expected = ids(islice(endless(loader_of(paths, {0: 1, 33: 0, 40: 3}, 1, skip_steps={30: 2})), 30, 60))
    resumed = loader_of(paths, {0: 1, 33: 0}, 1, skip_steps={30: 2})
    resumed.load_state_dict(as_version_1(saved(first)))
    resumed.set_weights({"a": 3}, step=40)
    assert ids(islice(endless(resumed), 30)) == expected


@pytest.mark.slow
def test_a_million_smooth_steps_of_thirty_sources_keep_the_state_small(tmp_path):
    sources = [
        Source(numbered(tmp_path / f"source {n}", 50, 100 * n), weight=Schedule({0: n + 1, 10**6: 30 - n}))
        for n in range(30)
    ]
    settings = {"batch_size": 465, "epoch_size": 465 * 10**6, "skip_steps": {1: 3}}
    loader = LatentLoader(LatentDataset(sources), **settings)
    counts = Counter(row // 100 for row in flat(ids(islice(loader, 2))))
    assert all(abs(counts[n] - 2 * (n + 1)) <= 3 for n in range(30))
    state = saved(loader)
    assert len(json.dumps(state)) < 100_000
    resumed = LatentLoader(LatentDataset(sources), **settings)
    resumed.load_state_dict(state)
    assert ids(islice(resumed, 2)) == ids(islice(loader, 2))


def disagree(paths):
    rank = dist.get_rank()
    mistakes = [
        lambda: loader_of(paths, 1, 1).set_weights({"a": 2 + rank}),
        lambda: loader_of(paths, 1, 1).set_weights({"a": 2}, step=5 + rank),
        lambda: loader_of(paths, 1, 1).set_weights({"a": 2, "b": -rank}),
        lambda: loader_of(paths, 1, {0: 1, 50: 2 + rank}).check_ranks(),
        lambda: loader_of(paths, 1, 1, skip_steps={50: 1 + rank}).check_ranks(),
        lambda: loader_of(paths, 1, 1, batch_size={0: 6, 50 + rank: 8}).check_ranks(),
    ]
    messages = []
    for mistake in mistakes:
        with pytest.raises(LatentsError) as caught:
            mistake()
        messages.append(str(caught.value))
    return messages


@pytest.mark.slow
def test_ranks_whose_edits_differ_all_stop(paths):
    expected = [
        "the weight of source 0: 2.0 on rank 0; 3.0 on rank 1",
        "the step of set_weights: 5 on rank 0; 6 on rank 1",
        "The weight of 'b'",
        "source 1 weight schedule",
        "skip_steps: {50: 1} on rank 0; {50: 2} on rank 1",
        "stages: ((0, 12), (50, 16)) on rank 0",
    ]
    for outcome in launch(disagree, 2, paths, group=True):
        assert outcome.error is None
        assert [part for part, message in zip(expected, outcome.value, strict=True) if part not in message] == []


def test_set_weights_takes_a_scalar_tensor(paths):
    sources = [Source(path, name=str(place), weight=1) for place, path in enumerate(paths[:2])]
    loader = LatentLoader(LatentDataset(sources), batch_size=8, metadata=True)
    loader.set_weights({"0": torch.tensor(3.0)})
    assert next(iter(loader))["_source"].sum() == 2


def test_a_step_or_an_epoch_that_is_no_whole_number_is_refused(tmp_path):
    np.save(tmp_path / "id.npy", np.arange(8))
    loader = LatentLoader(LatentDataset(Source(tmp_path / "id.npy", name="a", weight=1)), batch_size=2)
    loader.set_epoch(torch.tensor(1))
    for call in (lambda: loader.set_epoch(1.0), lambda: loader.set_weights({"a": 2}, step=1e4)):
        with pytest.raises(LatentsError, match="must be a whole number"):
            call()
