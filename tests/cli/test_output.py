"""What the tools print is plain text, whatever the names in the data."""

import json
import warnings
from pathlib import Path

import numpy as np
import pytest

from lightning_latents.cli import main
from tests.dataset.helpers import stacked, written
from tests.dataset.training import data_module

ODD = "a\nb\x1b[2J[red]"
ESCAPED = r"a\nb\x1b[2J[red]"


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    "command",
    [
        ["inspect", ODD],
        ["inspect", f"{ODD}/nowhere"],
        ["verify", ODD],
        ["stats", ODD],
        ["stats", ODD, "--rows", "first.txt"],
        ["pack", ODD, f"{ODD}2", "--allow-nonfinite"],
        ["trace", "config.yaml"],
    ],
    ids=lambda command: command[0],
)
def test_control_characters_are_escaped_and_markup_stays_text(capsys, command):
    stacked(Path(ODD), **{ODD: [[1.0], [np.nan]], "y": [1, 2]})
    written(Path("first.txt"), "_row\n0\n")
    written(Path("config.yaml"), json.dumps({"train": ODD, "batch_size": 1}))
    main(command)
    text = "".join(capsys.readouterr())
    assert ESCAPED in text
    assert "a\nb" not in text
    assert text.replace("\n", "").isprintable()


def test_an_unknown_argument_is_escaped(capsys):
    with pytest.raises(SystemExit):
        main(["inspect", "data", ODD])
    assert ESCAPED in capsys.readouterr().err


@pytest.mark.parametrize("command", [["inspect"], ["verify"], ["stats"], ["pack", "packed"]], ids=lambda c: c[0])
def test_a_warning_is_one_plain_line(capsys, command):
    Path("data").mkdir()
    for number in range(8):  # these may be eight rows, or eight batches
        np.save(f"data/emb_{number}.npy", np.zeros((32, 77, 64), "f2"))
    with warnings.catch_warnings():
        warnings.simplefilter("always")
        assert main([command[0], "data", *command[1:]]) == 0
    (line,) = [line for line in capsys.readouterr().err.splitlines() if not line.endswith(" rows")]
    assert line.startswith("warning: ")
    assert "layout=" in line


def test_the_config_of_stats_keeps_a_name_that_looks_like_a_number(capsys):
    stacked(Path("data"), **{"1e3": [[1.0], [3.0]], "y": [1, 2]})
    assert main(["stats", "data"]) == 0
    transforms = capsys.readouterr().out.partition("under data:\n")[2].splitlines()
    lines = ["data:", "train: data", "batch_size: 2", *transforms]
    data = data_module(written(Path("config.yaml"), "\n  ".join(lines)))
    assert sorted(next(iter(data.train_dataloader()))["1e3"].flatten().tolist()) == [-1, 1]


def test_pack_advises_its_own_flags(capsys):
    stacked(Path("data"), x=[[1.0], [np.nan]], y=[1, 2])
    assert main(["pack", "data", "packed"]) == 2
    assert "set --allow-nonfinite" in capsys.readouterr().err
    assert main(["pack", "data", "packed", "--allow-nonfinite"]) == 0
    assert main(["pack", "data", "packed", "--allow-nonfinite"]) == 2
    assert "set --overwrite" in capsys.readouterr().err
    assert main(["pack", "data", "packed", "--allow-nonfinite", "--overwrite"]) == 0
