import json
import os
import sys
import warnings
from argparse import Namespace
from pathlib import Path

import pytest
import torch
import yaml
from lightning.pytorch.callbacks import GradientAccumulationScheduler

from lightning_latents import LatentDataModule, LatentDataset, LatentLoader
from lightning_latents.cli import main
from tests.support.data import numbered
from tests.support.ranks import run_ranks
from tests.trainer.judge import SaveAlways, fit

DATA = {"train": ["a", {"path": "b", "exclude": [0]}], "val_fraction": 0.1, "global_batch_size": 8, "seed": 5}

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def write_config(trainer=None, **changes):
    data = {"class_path": "lightning_latents.LatentDataModule", "init_args": DATA | {"epoch_size": None} | changes}
    trainer = trainer or {"devices": [0, 1], "accumulate_grad_batches": 2, "limit_train_batches": None}
    Path("config.yaml").write_text(yaml.safe_dump({"trainer": trainer, "data": data}))


@pytest.fixture
def run(tmp_path, monkeypatch):
    """The steps of three epochs of four steps, and the checkpoint after each."""
    monkeypatch.chdir(tmp_path)
    numbered(tmp_path / "a", 30), numbered(tmp_path / "b", 11, first=100)
    write_config(transform="a.module.that.is.never.imported")
    saver = SaveAlways(tmp_path, ["on_train_batch_end"])
    return fit(LatentDataModule(**DATA), saver, max_epochs=3).steps, saver.paths


@pytest.fixture
def trace(capsys):
    def traced(*arguments, status=0):
        capsys.readouterr()
        assert main(["trace", "config.yaml", *map(str, arguments)]) == status
        output = capsys.readouterr()
        return output.err if status else json.loads(output.out) if "--json" in arguments else output.out

    return traced


def ids_in(report):
    rows = (row for batch in report["batches"] for row in batch["rows"])
    return sorted(row["row"] + 100 * (row["source"] == "b") for row in rows)


@pytest.mark.parametrize("saved", [None, 0, 3, 5])
def test_any_step_before_or_after_a_checkpoint_has_the_rows_that_the_model_got(run, trace, saved):
    steps, paths = run
    checkpoint = [] if saved is None else [paths[saved]]
    assert [ids_in(trace(*checkpoint, "--step", step, "--json")) for step in range(12)] == steps


def test_it_prints_where_the_run_stands_and_the_next_batch(run, trace):
    lines = trace(run[1][5], "--rank", 1).splitlines()
    assert lines[:2] == [
        "Epoch 1: 16 of 36 rows done, at global step 6.",
        "On 2 rank(s) x 2 rows x 2 accumulated, batch 4 of 8 comes next.",
    ]
    assert lines[2].startswith("Source 'a': 27 rows, 1.4")
    assert lines[5] == "Epoch 1, batch 4, rank 1:" and len(lines) == 8 and lines[6].startswith("  row ")


def test_a_batch_is_that_of_the_loader_on_that_rank(run, trace, monkeypatch):
    report = trace(run[1][0], "--epoch", 2, "--batch", 3, "--world-size", 4, "--accumulate", 1, "--rank", 3, "--json")
    monkeypatch.setenv("RANK", "3"), monkeypatch.setenv("WORLD_SIZE", "4")
    loader = LatentDataModule(**DATA, metadata=True).train_dataloader()
    loader.set_epoch(2)
    batch = list(loader)[3]
    assert [[row[key] for row in report["batches"][0]["rows"]] for key in ("row", "seed")] == [
        batch["_row"].tolist(),
        batch["_seed"].tolist(),
    ]


def test_a_change_is_listed_and_bars_only_the_steps_to_come(run, trace):
    Path("config.yaml").rename("earlier.yaml")
    write_config(train=["a"])
    assert "Changed: source 'b' (9 rows) is gone.\nA resume would be refused" in trace(run[1][5])
    assert trace(run[1][5], "--step", 6, "--json")["batches"] == []
    assert "source 'b' had other files or filters" in trace(run[1][5], "--step", 5, status=2)
    assert ids_in(trace(run[1][5], "--step", 5, "--earlier-config", "earlier.yaml", "--json")) == run[0][5]
    write_config(train=["a"], on_data_change="continue")
    assert len(ids_in(trace(run[1][5], "--step", 6, "--json"))) == 8


def test_a_step_is_not_guessed_where_global_step_counts_something_else(run, trace):
    checkpoint = torch.load(run[1][5])
    torch.save(checkpoint | {"global_step": 12}, "two_optimizers.ckpt")
    assert "--step cannot be placed" in trace("two_optimizers.ckpt", "--step", 14, status=2)


def test_a_step_of_another_size_is_shown_whole_unless_its_ranks_are_given(run, trace):
    steps, paths = run
    write_config(global_batch_size=4)
    report = trace(paths[5], "--step", 1, "--json")
    assert ids_in(report) == steps[1] and [batch["rank"] for batch in report["batches"]] == [None]
    assert "Give --world-size and --accumulate as they were" in trace(paths[5], "--step", 1, "--rank", 0, status=2)
    report = trace(paths[5], "--step", 1, "--world-size", 2, "--json")
    assert ids_in(report) == steps[1] and [len(batch["rows"]) for batch in report["batches"]] == [2] * 4


def test_a_scheduled_accumulation_is_known_for_the_checkpoints_epoch_alone(run, trace, tmp_path):
    options, saver = {"batch_size": 4, "global_batch_size": None}, SaveAlways(tmp_path, ["on_train_batch_end"])
    steps = fit(LatentDataModule(**DATA | options), GradientAccumulationScheduler({1: 3}), saver).steps
    write_config(**options)
    assert ids_in(trace(saver.paths[11], "--world-size", 1, "--step", 10, "--json")) == steps[10]
    assert "Give --accumulate for epoch 0" in trace(saver.paths[11], "--world-size", 1, "--epoch", 0, status=2)


def test_a_plain_loops_checkpoint_is_found_and_objects_need_permission(run, trace):
    state = torch.load(run[1][5])["lightning_latents"]["data"]
    torch.save({"parts": {"loader": state}, "arguments": Namespace()}, "plain.pt")
    assert "pass --allow-pickle" in trace("plain.pt", status=2)
    assert trace("plain.pt", "--allow-pickle").startswith("Epoch 1: 16 of 36 rows done.")
    assert ids_in(trace("plain.pt", "--allow-pickle", "--step", 1, "--json")) == run[0][1]


def test_bad_input_is_named(run, trace):
    torch.save({"weights": 1}, "foreign.ckpt")
    Path("cut.ckpt").write_bytes(Path(run[1][0]).read_bytes()[:900])
    assert "holds 0 states" in trace("foreign.ckpt", status=2)
    assert "is not a whole checkpoint" in trace("cut.ckpt", status=2)
    assert "Cannot read missing.ckpt" in trace("missing.ckpt", status=2)
    assert "has batches 0 to 7, not 8" in trace("--batch", 8, status=2)
    assert "before the start" in trace("--step", -1, status=2)
    assert "no rank 2 among 2" in trace("--rank", 2, status=2)
    write_config(train=None)
    assert "names no training data" in trace(status=2)


def save_as_deepspeed(checkpoint, path):
    """DeepSpeed's engine merges its caller's state into its own. Its `global_steps` is not the Trainer's count."""
    own = {"module": {"weight": torch.ones(2)}, "param_shapes": [{"weight": torch.Size([2])}], "global_steps": 99}
    client_state = {key: value for key, value in checkpoint.items() if key not in ("state_dict", "optimizer_states")}
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    torch.save(own | client_state, path)


@pytest.mark.parametrize("name", ["mp_rank_00_model_states.pt", "zero_pp_rank_0_mp_rank_00_model_states.pt"])
def test_the_state_is_found_in_deepspeeds_folder(run, trace, name):
    steps, paths = run
    save_as_deepspeed(torch.load(paths[5]), f"last.ckpt/checkpoint/{name}")
    for given in ("last.ckpt", "last.ckpt/checkpoint", f"last.ckpt/checkpoint/{name}"):
        assert ids_in(trace(given, "--step", 7, "--json")) == steps[7]


def test_a_folder_with_no_state_or_with_those_of_two_saves_is_refused(run, trace):
    assert "is no sharded checkpoint" in trace(".", status=2)
    save_as_deepspeed(torch.load(run[1][0]), "last.ckpt/checkpoint/mp_rank_00_model_states.pt")
    save_as_deepspeed(torch.load(run[1][5]), "last.ckpt/checkpoint/zero_pp_rank_0_mp_rank_00_model_states.pt")
    assert "several saves" in trace("last.ckpt", status=2)


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("made",)


def test_code_in_a_folders_checkpoint_runs_only_with_permission(run, trace):
    checkpoint = torch.load(run[1][5]) | {"ds_config": MakesAFolder()}
    save_as_deepspeed(checkpoint, "last.ckpt/checkpoint/mp_rank_00_model_states.pt")
    assert "pass --allow-pickle" in trace("last.ckpt", status=2)
    assert not Path("made").exists()
    assert trace("last.ckpt", "--allow-pickle").startswith("Epoch 1: 16 of 36 rows done")
    assert Path("made").exists()


class Hyperparameters:
    pass


def test_a_missing_class_is_not_called_damage(run, trace, monkeypatch):
    torch.save(torch.load(run[1][5]) | {"hyper_parameters": Hyperparameters()}, "last.ckpt")
    monkeypatch.delattr(sys.modules[__name__], "Hyperparameters")
    assert "class cannot be imported" in trace("last.ckpt", "--allow-pickle", status=2)


def save_with_fabric(train, path):
    """Saves after three batches, and returns the fourth."""
    from lightning.fabric import Fabric
    from lightning.fabric.strategies import ModelParallelStrategy
    from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

    def parallelize(model, mesh):
        return parallelize_module(model, mesh["tensor_parallel"], ColwiseParallel())

    strategy = ModelParallelStrategy(parallelize, data_parallel_size=1, tensor_parallel_size=2)
    fabric = Fabric(accelerator="cpu", devices=2, strategy=strategy)
    fabric.launch()
    model = fabric.setup(torch.nn.Linear(2, 2))
    loader = LatentLoader(LatentDataset(train), batch_size=4, rank=0, world_size=1)
    batches = iter(loader)
    for _ in range(3):
        next(batches)
    fabric.save(path, {"model": model, "loader": loader.state_dict()})
    return next(batches)["id"].tolist()


def test_the_state_is_found_in_fabrics_sharded_folder(tmp_path, monkeypatch, trace):
    monkeypatch.chdir(tmp_path)
    train = numbered(tmp_path / "a", 30)
    following, _ = run_ranks(save_with_fabric, 2, train, tmp_path / "sharded")
    assert len(list(Path("sharded").glob("*.distcp"))) == 2
    Path("config.yaml").write_text("{train: a, batch_size: 4}")
    report = trace("sharded", "--json")
    assert report["position"] == 12
    assert ids_in(report) == sorted(following)


MESH = "lightning.pytorch.strategies.ModelParallelStrategy"


@pytest.mark.parametrize(
    ("trainer", "ranks"),
    [
        ({"devices": 2, "num_nodes": 2}, 4),
        ({"devices": "3,"}, 1),
        ({"devices": "4"}, 4),
        ({"devices": "auto", "accelerator": "cpu", "num_nodes": 2}, 2),
        ({"devices": 8, "num_nodes": 2, "strategy": MESH}, 2),
        ({"devices": "auto", "strategy": {"class_path": MESH, "init_args": {"data_parallel_size": 4}}}, 4),
    ],
)
def test_the_ranks_are_counted_where_the_config_settles_them(tmp_path, monkeypatch, trace, trainer, ranks):
    monkeypatch.chdir(tmp_path)
    write_config(trainer, train=numbered(tmp_path / "a", 30))
    assert trace("--json")["layout"]["world_size"] == ranks
    assert trace("--world-size", 8, "--json")["layout"]["world_size"] == 8


@pytest.mark.parametrize(
    ("trainer", "ranks", "cause"),
    [
        ({"max_epochs": 1}, 1, "The config has no trainer.devices"),
        ({"devices": "auto"}, 1, "trainer.devices is 'auto'"),
        ({"devices": -1, "accelerator": "gpu", "num_nodes": 2}, 2, "trainer.devices is -1"),
    ],
)
def test_one_device_a_node_is_assumed_with_a_warning(tmp_path, monkeypatch, capsys, trainer, ranks, cause):
    monkeypatch.chdir(tmp_path)
    write_config(trainer, train=numbered(tmp_path / "a", 30))
    with warnings.catch_warnings():
        warnings.simplefilter("always")
        assert main(["trace", "config.yaml", "--world-size", "1"]) == 0
        assert not capsys.readouterr().err
        assert main(["trace", "config.yaml", "--json"]) == 0
    output = capsys.readouterr()
    assert json.loads(output.out)["layout"]["world_size"] == ranks
    assert "--world-size" in output.err
    assert f"warning: {cause}" in output.err
