"""`lightning-latents fit` and its kin, and `LatentDataModule` in users' own CLIs."""

import os
import sys
from pathlib import Path

import pytest
import torch
import yaml
from lightning.pytorch.cli import LightningCLI

from lightning_latents import BlockShuffle, Choice, Field, Join, LatentDataModule, Pad, Source
from lightning_latents.cli import main
from tests.support.data import numbered
from tests.trainer.judge import Judge, fit

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

RUN = ["--model=tests.trainer.judge.Judge", "--trainer.accelerator=cpu", "--trainer.enable_progress_bar=false"]
EVERYTHING = """
data:
  train:
    - plain
    - path: [a.npy, b.npy]
      where: height >= 256
      subsample: 1e-2
      rows: ["007", "x"]
      join: [labels.csv, {path: more.csv, key: name, fields: [score]}]
      cache_limit: 2GB
      fields:
        text: {name: caption, dtype: float16, shape: [77, -1], pad: {length: 80, side: left}}
        latent: {options: [left, right], weights: [3, 1]}
        label: class
  val: {path: held, fields: [x]}
  batch_size: 4
  shuffle: {window_blocks: 2, stripes: 4}
  transform: tests.trainer.test_changes.jitter
  batch_transforms:
    - class_path: lightning_latents.transforms.Normalize
      init_args: {field: latent, mean: 0.5, std: 2}
"""
EXPECTED = Source(
    ["a.npy", "b.npy"],
    where="height >= 256",
    subsample=0.01,
    rows=["007", "x"],
    join=["labels.csv", Join("more.csv", key="name", fields=["score"])],
    cache_limit="2GB",
    fields={
        "text": Field("caption", dtype="float16", shape=(77, -1), pad=Pad(80, side="left")),
        "latent": Choice(["left", "right"], weights=[3, 1]),
        "label": "class",
    },
)


@pytest.fixture(autouse=True)
def as_a_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["lightning-latents"])
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(os, "environ", dict(os.environ))  # LightningCLI leaves its seed there


class Tagged(LatentDataModule):
    def __init__(self, tag: str = "", **kwargs):
        super().__init__(**kwargs)
        self.tag = tag


class Model(Judge):
    def __init__(self):
        super().__init__()


def printed_config(run, capsys, *arguments):
    with pytest.raises(SystemExit):
        run([*arguments, "--print_config"])
    return capsys.readouterr().out


def own_cli(data_class):
    return lambda arguments: LightningCLI(Model, data_class, args=arguments, run=False)


@pytest.mark.parametrize("data_class", [LatentDataModule, Tagged, None], ids=["ours", "subclass", "class path"])
def test_a_printed_config_gives_the_same_data_and_prints_the_same(capsys, data_class):
    given = yaml.safe_load(EVERYTHING)["data"]
    if data_class is None:
        given = {"class_path": "lightning_latents.LatentDataModule", "init_args": given}
    Path("given.yaml").write_text(yaml.safe_dump({"data": given}))
    Path("printed.yaml").write_text(printed := printed_config(own_cli(data_class), capsys, "--config=given.yaml"))
    assert printed_config(own_cli(data_class), capsys, "--config=printed.yaml") == printed
    for config in ("given.yaml", "printed.yaml"):
        data = own_cli(data_class)([f"--config={config}"]).datamodule
        given = data._splits.arguments()
        assert given["train"] == (Source("plain"), EXPECTED)
        assert given["val"] == (Source("held", fields=["x"]),)
        assert data._options.shuffle == BlockShuffle(window_blocks=2, stripes=4)
        assert data._options.transform.__name__ == "jitter"
        assert data._options.batch_transforms[0]({"latent": torch.ones(1)})["latent"] == 0.25


def test_our_commands_printed_config_round_trips(capsys):
    Path("given.yaml").write_text(EVERYTHING)
    Path("printed.yaml").write_text(printed := printed_config(main, capsys, "fit", "--config=given.yaml", *RUN))
    assert printed_config(main, capsys, "fit", "--config=printed.yaml") == printed
    assert yaml.safe_load(printed)["data"]["class_path"] == "lightning_latents.LatentDataModule"


@pytest.mark.parametrize("data_class", [None, f"{__name__}.Tagged"])
def test_fit_resumes_from_its_saved_config_with_other_flags(tmp_path, data_class):
    train = numbered(tmp_path / "train", 26)
    data = [f"--data={data_class}", "--data.tag=mine"] if data_class else []
    main(["fit", *RUN, *data, "--data.train", train, "--data.global_batch_size=6", "--trainer.max_steps=3"])
    (checkpoint,) = Path("lightning_logs/version_0/checkpoints").iterdir()
    again = ["--trainer.max_steps=8", "--trainer.accumulate_grad_batches=2", f"--ckpt_path={checkpoint}"]
    main(["fit", "--config=lightning_logs/version_0/config.yaml", *again])
    history = torch.load(next(Path("lightning_logs/version_1/checkpoints").iterdir()))["history"]
    assert [event[2] for event in history] == fit(LatentDataModule(train, batch_size=6)).steps


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("global_batch_size=4", "Give either batch_size"),
        ("val={path: b, subsample: -1}", "subsample must be"),
        ("train=[a, {path: b, weight: -1}]", "weight must be"),
        ("train=[{path: b, fields: {z: {dtype: float17}}}]", "float17"),
        ("train={path: b, join: [c, {path: []}]}", "list of files is empty"),
        ("train={path: b, fields: {z: {options: [a, b], weights: [1]}}}", "2 options but 1 weights"),
        ("train={path: b, fields: {z: {pad: {length: 0}}}}", "not 0"),
        ("shuffle={window_blocks: 0}", "window_blocks must be"),
        (
            "device_transforms=[{class_path: lightning_latents.transforms.DropCondition, "
            "init_args: {fields: y, p: 2}}]",
            "not 2",
        ),
    ],
)
def test_settings_that_cannot_work_give_one_line(capsys, setting, message):
    with pytest.raises(SystemExit, match="2"):
        main(["fit", *RUN, "--data.train=a", "--data.batch_size=2", f"--data.{setting}"])
    last = capsys.readouterr().err.splitlines()[-1]
    assert last.startswith("error: ")
    assert message in last


class Broken(Model):
    def __init__(self):
        raise ValueError("the model's own fault")


def test_other_errors_keep_their_traceback():
    with pytest.raises(ValueError, match="the model's own fault"):
        main(["fit", *RUN, f"--model={__name__}.Broken", "--data.train=a", "--data.batch_size=2"])


class Printing(Model):
    def validation_step(self, batch):
        print(self.trainer.state.fn.value, batch["id"].tolist())

    test_step = predict_step = validation_step


@pytest.mark.parametrize(("command", "split"), [("validate", "val"), ("test", "test"), ("predict", "predict")])
def test_the_other_commands_read_their_own_split(tmp_path, capsys, command, split):
    data = [f"--data.{split}={numbered(tmp_path / 'rows', 3)}", "--data.batch_size=2"]
    main([command, *RUN, f"--model={__name__}.Printing", *data])
    assert f"{command} [0, 1]\n{command} [2]\n" in capsys.readouterr().out
