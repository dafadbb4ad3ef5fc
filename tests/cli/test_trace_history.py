"""`trace` on a run's last checkpoint, against what the run served before and after each of its edits."""

import json
import os
import random
from dataclasses import dataclass, field

import pytest
import torch

from lightning_latents import BlockShuffle, Buckets, LatentDataModule, Pack
from lightning_latents.cli import main
from tests.support.data import numbered
from tests.support.ranks import run_ranks
from tests.support.states import as_version_1
from tests.support.steering import (
    CLUSTERS,
    IDS_PER_SOURCE,
    KINDS,
    SPLITS,
    edited,
    loaders_of,
    random_config,
    source_of,
    write_config,
    write_sources,
)
from tests.trainer.judge import At, SaveAlways, fit

slow = pytest.mark.slow

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    return write_sources(tmp_path_factory.mktemp("steered"))


@pytest.fixture
def trace(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def traced(*arguments, statuses=(0,)):
        """The JSON, the text or the error."""
        capsys.readouterr()
        status = main(["trace", *map(str, arguments)])
        output = capsys.readouterr()
        assert status in statuses, output.err or output.out[-1000:]
        if status == 2:
            return output.err
        return json.loads(output.out) if "--json" in arguments else output.out

    return traced


@dataclass
class Run:
    """A loop that is resumed with one config after another, and logs each step's ids with their seeds."""

    steps: list = field(default_factory=list)
    batches: dict = field(default_factory=dict)  # the ids of the latest config's, by step and rank
    configs: list = field(default_factory=list)
    state: dict | None = None

    def go_on(self, config, cluster, count, weights=None):
        first = len(self.steps)
        self.steps += [[] for _ in range(count)]
        self.batches = {}
        for rank, loader in enumerate(loaders_of(config, cluster)):
            if self.state:
                loader.load_state_dict(self.state)
            if weights:
                loader.set_weights(weights)
            self._log(loader, rank, first + count)
        self.state = loader.state_dict()
        self.configs.append(write_config(f"config{len(self.configs)}.yaml", config, cluster))
        torch.save(self.state, "last.pt")
        return self

    def _log(self, loader, rank, stop):
        while loader.step < stop:
            step = int(loader.step)
            for batch in loader:
                valid = batch["_valid"]
                self.steps[step] += zip(batch["id"][valid].tolist(), batch["_seed"][valid].tolist(), strict=True)
                self.batches.setdefault((step, rank), []).append(batch["id"].tolist())
                step = int(loader.step)
                if step == stop:
                    break

    @property
    def logged(self):
        return dict(enumerate(map(sorted, self.steps)))

    @property
    def last(self):
        return self.configs[-1], "last.pt"

    @property
    def all_steps(self):
        return "--step", 0, "--count", len(self.steps)

    @property
    def earlier_configs(self):
        return [f"--earlier-config={path}" for path in self.configs[:-1]]


def id_of(row):
    return "abc".index(row["source"]) * IDS_PER_SOURCE + row["row"]


def steps_in(report):
    steps = {}
    for batch in report["batches"]:
        steps.setdefault(batch["step"], []).extend((id_of(row), row["seed"]) for row in batch["rows"] if row["valid"])
    return {step: sorted(rows) for step, rows in steps.items()}


def with_source(config, place, **changes):
    train = list(config["train"])
    train[place] = train[place] | changes
    return config | {"train": train}


def with_skipped_rows(rng, config):
    return with_source(config, rng.randrange(len(config["train"])), skip_rows=rng.sample(range(60), rng.randint(1, 9)))


def with_other_data(rng, config, paths):
    """One of the edits that need `on_data_change`."""
    train = config["train"]
    is_weighted = train[0]["weight"] is not None
    edits = [
        config | {"seed": config["seed"] + 1},
        config | {"shuffle": rng.choice([False, True, BlockShuffle(7, window_blocks=2, stripes=2)])},
        config | {"epoch_size": rng.choice([48, 100])},
        config | {"skip_steps": {1: 2}},
        config | {"train": train[:1], "bucket_by": None},
        with_source(config, 0, **{"weight": 5} if is_weighted else {"repeats": 1.5}),
    ]
    if paths[2] not in [source["path"] for source in train]:
        edits += [config | {"train": [{"path": paths[2], "weight": 2 if is_weighted else None}, *train]}] * 2
    if config.get("split_by") or "val_fraction" not in config:
        edits += [with_source(config, 0, where=f"id % 9 != {rng.randrange(9)}"), with_source(config, -1, exclude=[4])]
    if config.get("pack"):
        edits += [config | {"pack": rng.choice([None, Pack("tokens", 10)])}]
    else:
        edits += [with_source(config, 0, row_weight="side")]
        edits += [config | {"bucket_by": rng.choice([None, "side", Buckets("side", sizes={2: 18})])}]
    return rng.choice(edits) | {"on_data_change": rng.choice(["continue", "continue", "restart"])}


def seeds(quick, in_all):
    return [*range(quick), *(pytest.param(seed, marks=slow) for seed in range(quick, in_all))]


def check_a_row(rng, trace, run, *flags):
    row, _ = rng.choice(rng.choice(run.steps))
    report = trace(*run.last, "--row", row % IDS_PER_SOURCE, "--source", source_of(row), "--json", *flags)
    assert [entry["step"] for entry in report["steps"]] == [
        step for step, rows in enumerate(run.steps) if row in dict(rows)
    ]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", seeds(1, 12))
def test_the_last_checkpoint_and_config_give_every_step_of_a_steered_run(paths, trace, kind, seed):
    rng = random.Random(f"steered {kind} {seed}")
    config = random_config(rng, paths, kind) | rng.choice(SPLITS)
    run = Run().go_on(config, rng.choice(CLUSTERS), rng.randint(1, 14))
    config = edited(rng, config, len(run.steps))
    run.go_on(config, rng.choice(CLUSTERS), rng.randint(1, 14))
    assert Run(configs=[*run.configs]).go_on(config, (1, 1), len(run.steps)).logged == run.logged

    for _ in range(2):
        config = with_skipped_rows(rng, config) if rng.random() < 0.6 else config
        config |= {"drop_last": rng.random() < 0.5}
        has_weights = config["train"][0]["weight"] is not None
        weights = {"a": rng.choice([0.2, 3])} if has_weights and rng.random() < 0.6 else None
        cluster = rng.choice(CLUSTERS)
        run.go_on(config, cluster, rng.randint(1, 14), weights)

    report = trace(*run.last, *run.all_steps, "--world-size", cluster[0], "--json")
    assert steps_in(report) == run.logged
    batches = {}
    for batch in report["batches"]:
        batches.setdefault((batch["step"], batch["rank"]), []).append(list(map(id_of, batch["rows"])))
    assert {key: batches[key] for key in run.batches} == run.batches
    check_a_row(rng, trace, run)

    to_come = trace(*run.last, "--step", len(run.steps), "--count", 15, "--json")
    assert steps_in(report) | steps_in(to_come) == run.go_on(config, (1, 1), 15).logged


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", seeds(1, 16))
def test_every_step_is_found_across_changes_of_the_data_and_none_is_guessed(paths, trace, kind, seed):
    rng = random.Random(f"changed {kind} {seed}")
    config = edited(rng, random_config(rng, paths, kind) | rng.choice(SPLITS), first_step=1, span=30)
    config = with_source(config, 1, weight=config["train"][1]["weight"] and 1)  # it may be all that is left
    run = Run().go_on(config, rng.choice(CLUSTERS), rng.randint(1, 14))
    for _ in range(3):
        config = with_other_data(rng, config, paths)
        config = with_skipped_rows(rng, config) if rng.random() < 0.3 else config
        run.go_on(config, rng.choice(CLUSTERS), rng.randint(1, 14))

    assert steps_in(trace(*run.last, *run.all_steps, *run.earlier_configs, "--json")) == run.logged
    check_a_row(rng, trace, run, *run.earlier_configs)

    report = trace(*run.last, *run.all_steps, "--json", statuses=(0, 1))
    unknown = {step for gap in report["unknown"] for step in range(gap["first_step"], gap["last_step"] + 1)}
    assert steps_in(report) == {step: rows for step, rows in run.logged.items() if step not in unknown}


def plain(paths, **settings):
    train = [{"path": path, "weight": 1} for path in paths[:2]]
    return {"train": train, "global_batch_size": 12, "metadata": True} | settings


@pytest.mark.parametrize(
    "edit",
    [
        lambda config: config | {"seed": 9, "shuffle": False, "epoch_size": 60},
        lambda config: config | {"train": config["train"][:1]},
        lambda config: with_source(config, 0, where="id > 20", weight=4),
        lambda config: config | {"bucket_by": "side"},
        lambda config: config | {"pack": Pack("tokens", 9)},
    ],
    ids=["order", "dropped", "filter", "buckets", "packs"],
)
def test_the_steps_of_unfiltered_sources_need_no_earlier_config(paths, trace, edit):
    config = plain(paths, on_data_change="continue")
    run = Run().go_on(config, (1, 1), 15).go_on(edit(config), (1, 1), 3)
    assert steps_in(trace(*run.last, *run.all_steps, "--json")) == run.logged


@pytest.mark.parametrize(
    "settings",
    [{"val_fraction": 0.2, "split_by": "id"}, {"bucket_by": "side"}, {"pack": Pack("tokens", 9)}, {"shuffle": "block"}],
    ids=str,
)
def test_a_sources_first_filter_needs_no_earlier_config(paths, trace, settings):
    config = plain(paths, on_data_change="continue", **settings)
    run = Run().go_on(config, (1, 1), 8).go_on(with_source(config, 0, where="id > 9", exclude=[30]), (1, 1), 3)
    assert steps_in(trace(*run.last, *run.all_steps, "--json")) == run.logged


def test_steps_that_need_an_earlier_config_are_named_and_the_others_are_shown(paths, trace):
    config = plain(paths, on_data_change="continue")
    run = Run().go_on(with_source(config, 0, where="id > 20"), (1, 1), 4).go_on(config, (1, 1), 2)
    reason = "Steps 0 to 3 cannot be traced: source 'a' had other files or filters (45 rows)."
    text = trace(*run.last, *run.all_steps, statuses=[1])
    assert reason in text and "--earlier-config" in text
    assert [line for line in text.splitlines() if "rank 0:" in line] == [
        "Epoch 0, step 4, batch 4, rank 0:",
        "Epoch 0, step 5, batch 5, rank 0:",
    ]
    assert reason in trace(*run.last, "--row", 30, "--source", "a", statuses=[1])

    row = next(row for row, _ in run.steps[2] if source_of(row) == "b") - IDS_PER_SOURCE
    lines = trace(*run.last, "--row", row, "--source", 1).splitlines()
    assert lines[-2] == f"Row {row} is in 1 of steps 0 to 5:"
    assert lines[-1].startswith(f"  step 2, epoch 0: row {row} of 'b' in ")


def test_more_skipped_rows_than_a_state_lists_need_their_config(trace, tmp_path):
    config = {"train": [{"path": numbered(tmp_path / "a", 1500)}], "global_batch_size": 12, "metadata": True}
    run = Run().go_on(with_source(config, 0, skip_rows=list(range(1025))), (1, 1), 3).go_on(config, (1, 1), 1)
    assert "too many for a checkpoint to list" in trace(*run.last, "--step", 2, statuses=[2])
    assert steps_in(trace(*run.last, *run.all_steps, *run.earlier_configs, "--json")) == run.logged


def test_no_rows_are_printed_for_the_steps_before_a_state_of_version_1(paths, trace):
    config = plain(paths)
    run = Run().go_on(config, (1, 1), 5)
    run.state = as_version_1(run.state)
    torch.save(run.state, "last.pt")
    assert "version 1" in trace(*run.last, "--step", 2, statuses=[2])
    assert "version 1" in trace(*run.last, "--batch", 2, statuses=[2])

    run.go_on(config | {"skip_steps": {6: 2}}, (1, 1), 4)
    report = trace(*run.last, *run.all_steps, "--json", statuses=[1])
    assert steps_in(report) == {step: run.logged[step] for step in range(5, 9)}
    (gap,) = report["unknown"]
    assert (gap["first_step"], gap["last_step"]) == (0, 4)
    assert "version 1" in gap["reason"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("last.pt --count 2", "--count counts steps from --step on"),
        ("last.pt --step 0 --count 0", "--count must be"),
        ("last.pt --step 1 --epoch 0", "takes no --epoch"),
        (f"last.pt --step {2**62}", "No run gets to step"),
        ("last.pt --source a", "--source names the source of --row"),
        ("last.pt --row 1 --rank 0", "--row takes no"),
        ("last.pt --row -1", "from 0 on, not -1"),
        ("last.pt --row 99999", "no row 99,999"),
        ("last.pt --row 99999 --source a", "no row 99,999. Source 'a' has"),
        ("last.pt --row 1 --source aa", "no source 'aa'"),
        ("last.pt --earlier-config missing.yaml", "Cannot read missing.yaml"),
        ("--row 1", "searches the steps before a checkpoint"),
    ],
)
def test_flags_that_cannot_hold_are_refused(paths, trace, flags, message):
    run = Run().go_on(plain(paths), (1, 1), 2)
    assert message in trace(run.configs[0], *flags.split(), statuses=[2])


def train(config, folder, ckpt, flags, reweigh=None):
    """Fit on the ranks that were launched, and save after every step. `reweigh` is a call of a hook, and weights."""
    hooks = ["on_train_batch_end"]
    callbacks = [SaveAlways(folder, hooks)]
    if reweigh:
        callbacks.append(At(reweigh[0], lambda trainer: trainer.datamodule.set_weights(reweigh[1]), hooks))
    data = LatentDataModule(**config, eval_batch_size=4)
    model = fit(data, *callbacks, ckpt=ckpt, devices=int(os.environ.get("WORLD_SIZE", 1)), **flags)
    return model.history, callbacks[0].paths


def on_ranks(ranks, *arguments):
    first, *others = run_ranks(train, ranks, *arguments) if ranks > 1 else [train(*arguments)]
    assert others == [first] * (ranks - 1)
    return first


def logged_ids(history):
    return dict(enumerate(event[2] for event in history if event[0] == "step"))


def traced_ids(trace, config, checkpoint, history, *flags):
    report = trace(config, checkpoint, "--step", 0, "--count", len(logged_ids(history)), "--json", *flags)
    return {step: [row for row, _ in rows] for step, rows in steps_in(report).items()}


@slow
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", range(2))
def test_a_fit_on_real_ranks_is_edited_resumed_on_others_and_traced(paths, trace, tmp_path, kind, seed):
    rng = random.Random(f"ranks {kind} {seed}")
    config = random_config(rng, paths, kind, epoch_size=52) | rng.choice(SPLITS[1:])
    # Both layouts accumulate alike, since validation counts batches.
    accumulate = rng.choice([1, 2]) if seed else 1
    first_ranks, later_ranks = rng.sample([2, 3] if accumulate == 1 else [1, 3], 2)
    flags = {"accumulate_grad_batches": accumulate, "max_epochs": 5}
    flags |= rng.choice([{}, {"val_check_interval": 4, "check_val_every_n_epoch": None}])

    _, saved = on_ranks(first_ranks, config, tmp_path / "first", None, flags | {"max_epochs": 2})
    cut = rng.choice(saved[1:])
    final = edited(rng, config, torch.load(cut)["global_step"], span=8)
    whole, _ = on_ranks(1, final, tmp_path / "whole", None, flags)
    resumed, saved = on_ranks(later_ranks, final, tmp_path / "resumed", cut, flags)
    assert resumed == whole
    assert "validation" in {event[0] for event in whole}

    # What follows has no config from the start to compare with.
    changed = with_skipped_rows(rng, with_other_data(rng, final, paths))
    reweigh = (2, {"a": 7})
    cut = rng.choice([cut, *saved[:-1]])
    history, saved = on_ranks(first_ranks, changed, tmp_path / "changed", cut, flags | {"max_epochs": 12}, reweigh)
    earlier = write_config("earlier.yaml", final)
    today = write_config("today.yaml", changed, (first_ranks, accumulate))
    assert traced_ids(trace, today, saved[-1], history, "--earlier-config", earlier) == logged_ids(history)


@pytest.mark.parametrize("limit", [4, 3, 0.5])
def test_epochs_that_the_trainer_cuts_short_are_traced(paths, trace, tmp_path, limit):
    config = plain(paths, skip_steps={3: 2}, global_batch_size={0: 12, 5: 24})
    flags = {"accumulate_grad_batches": 2, "max_epochs": 4, "limit_train_batches": limit}
    history, saved = train(config, tmp_path, None, flags, (3, {"a": 0}))
    today = write_config("config.yaml", config, (1, 2), limit_train_batches=limit)
    assert traced_ids(trace, today, saved[-1], history, "--world-size", 1) == logged_ids(history)
    assert traced_ids(trace, today, saved[3], history, "--world-size", 1) == logged_ids(history)


@pytest.mark.parametrize(
    ("before", "edit", "weights"),
    [
        ({"skip_steps": {3: 7}}, lambda config: config, {"a": 9}),
        ({"skip_steps": {3: 7}}, lambda config: with_source(config, 0, weight={0: 1, 3: 9}), None),
        ({"skip_steps": {3: 7}}, lambda config: config | {"global_batch_size": {0: 12, 3: 6}}, None),
        ({"global_batch_size": {0: 12, 3: 48}}, lambda config: config | {"global_batch_size": {0: 12, 9: 48}}, None),
    ],
    ids=["set_weights", "weight", "batch size", "stage moved"],
)
def test_an_edit_to_a_step_that_has_ended_an_epoch_is_traced(paths, trace, before, edit, weights):
    config = plain(paths, epoch_size=72, **before)
    run = Run().go_on(config, (1, 1), 3).go_on(edit(config), (1, 1), 6, weights)
    assert steps_in(trace(*run.last, *run.all_steps, "--json")) == run.logged
