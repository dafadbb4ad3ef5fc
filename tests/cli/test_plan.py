"""`plan`, against what loaders serve."""

import json
import random
from collections import Counter
from pathlib import Path

import pytest

from lightning_latents import LatentDataModule, Schedule
from lightning_latents.cli import main
from tests.support.steering import (
    KINDS,
    SPLITS,
    edited,
    loaders_of,
    random_config,
    source_of,
    write_config,
    write_sources,
)
from tests.trainer.judge import fit

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    return write_sources(tmp_path_factory.mktemp("planned"))


@pytest.fixture
def plan(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def planned(config, *arguments, status=0, cluster=(1, 1), **trainer):
        capsys.readouterr()
        assert main(["plan", write_config("config.yaml", config, cluster, **trainer), *map(str, arguments)]) == status
        output = capsys.readouterr()
        return output.err if status else json.loads(output.out) if "--json" in arguments else output.out

    return planned


def sources_in(batch):
    """That of each row, or of each pack."""
    ids = batch["id"][batch["segment_ids"][:, 0] - 1] if "segment_ids" in batch else batch["id"]
    return [source_of(row) for row in ids.tolist()]


def served_by(config, epochs):
    """Each epoch's steps, as the sources of their rows or packs, and the loader after them."""
    (loader,) = loaders_of(config, (1, 1))
    return [[sources_in(batch) for batch in loader] for _ in range(epochs)], loader


def count(steps):
    counts = Counter(name for step in steps for name in step)
    return [counts["a"], counts["b"]]


def column(report, key):
    return [source[key] for source in report["sources"]]


def two_sources(paths, first, second, **settings):
    train = [{"path": paths[0], "weight": first}, {"path": paths[1], "weight": second}]
    return {"train": train, "global_batch_size": 12} | settings


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 16))])
def test_the_plan_is_what_a_loader_serves(paths, plan, kind, seed):
    rng = random.Random(f"plan {kind} {seed}")
    config = edited(rng, random_config(rng, paths, kind) | rng.choice(SPLITS), first_step=2)
    epochs, loader = served_by(config, 9)
    steps = [step for epoch in epochs for step in epoch]

    report = plan(config, "--json", cluster=(3, 2), max_epochs=9)
    assert (report["steps"], report["epochs"], report["is_exact"]) == (len(steps), 9, True)
    assert report["epoch_steps"] == {"fewest": min(map(len, epochs)), "most": max(map(len, epochs))}
    assert column(report, "served") == count(steps)
    if kind != "packs":  # there `progress` counts rows
        assert column(report, "passes") == pytest.approx([each["passes"] for each in loader.progress().values()])
    for period in report["periods"]:
        counts = count(steps[period["first_step"] : period["last_step"] + 1])
        assert period["shares"] == pytest.approx([each / sum(counts) for each in counts], abs=2 / sum(counts))

    stop = rng.randint(1, len(steps))
    assert column(plan(config, "--json", "--steps", stop, max_epochs=1), "served") == count(steps[:stop])


@pytest.mark.parametrize("bucket_by", [None, "side"])
@pytest.mark.parametrize("skip_steps", [None, {3: 2, 20: 15}])
def test_each_row_is_served_dropped_or_skipped(paths, plan, bucket_by, skip_steps):
    config = {"train": paths[:2], "global_batch_size": 10, "bucket_by": bucket_by, "skip_steps": skip_steps}
    report = plan(config, "--json", "--epochs", 4)
    epochs, _ = served_by(config, 4)
    assert column(report, "served") == count(step for epoch in epochs for step in epoch)
    assert sorted(report["dropped"].values()) == ([8, 8] if bucket_by else [16])
    assert report["skipped"] == (170 if skip_steps else 0)
    assert sum(column(report, "served")) + 16 + report["skipped"] == 4 * 144


@pytest.mark.parametrize(
    "flags",
    [
        {"max_epochs": 4, "limit_train_batches": 5},
        {"max_epochs": 4, "limit_train_batches": 0.5},
        {"max_epochs": 9, "max_steps": 17},
        {"max_epochs": 2, "max_steps": -1},
    ],
    ids=str,
)
def test_the_steps_are_the_trainers(paths, plan, flags):
    config = two_sources(paths, {0: 1, 5: 3}, 1, global_batch_size={0: 12, 7: 24}, skip_steps={2: 3})
    model = fit(LatentDataModule(**config), accumulate_grad_batches=2, **flags)
    assert plan(config, "--json", cluster=(1, 2), **flags)["steps"] == len(model.steps)


def test_a_run_of_very_many_epochs_is_estimated_closely(paths, plan):
    config = two_sources(paths, Schedule({0: 3, 10**6: 1}), Schedule({0: 1, 10**6: 3}), global_batch_size=10)
    report = plan(config, "--json", max_steps=2 * 10**6)
    assert (report["steps"], report["epochs"], report["is_exact"]) == (2 * 10**6, -(-2 * 10**6 // 14), False)
    assert column(report, "served") == pytest.approx([7.5e6, 12.5e6], rel=0.01)


def test_a_run_with_no_end_is_shown_up_to_its_last_stage(paths, plan):
    lines = plan(two_sources(paths, {0: 1, 30: 0}, 1)).splitlines()
    assert lines[0] == "36 steps in 3 epoch(s) of 12 steps."
    assert "The config sets no end" in lines[1]
    assert [line.split() for line in lines[8:11]] == [
        ["share", "from", "step", "0", "30"],
        ["a", "50.0%", "0.0%"],
        ["b", "50.0%", "100.0%"],
    ]


@pytest.mark.parametrize("steps", [1, 50])
def test_it_plots(paths, plan, steps):
    plan(two_sources(paths, Schedule({0: 1, 30: 0}), 1), "--steps", steps, "--plot", "plan.svg")
    assert "share (%)" in Path("plan.svg").read_text()


def test_a_run_that_cannot_work_is_refused(paths, plan):
    config = two_sources(paths, 1, 1)
    assert "Every source has weight 0 at step 90" in plan(two_sources(paths, {0: 1, 90: 0}, 0), status=2)
    ramp = config | {"global_batch_size": {0: 12, 900: 16}}
    assert "from step 900 on, does not divide among 3 ranks" in plan(ramp, "--world-size", 3, status=2)
    assert "The run has no step" in plan(config | {"skip_steps": {0: 99}}, "--epochs", 2, status=2)
    assert "--steps must be" in plan(config, "--steps", 0, status=2)
    assert "--plot takes a" in plan(config, "--plot", "plan.txt", status=2)
