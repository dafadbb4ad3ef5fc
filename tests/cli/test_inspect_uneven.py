"""What `inspect` says of uneven rows is what the loader then does."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from PIL import Image

from lightning_latents import LatentWriter
from lightning_latents.cli import main
from tests.dataset.helpers import stacked, written
from tests.dataset.training import data_module

LENGTHS = np.random.default_rng(0).lognormal(3.5, 0.9, 1500).astype(int).clip(1, 256)


@pytest.fixture
def inspect(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        assert main(["inspect", *arguments]) == 0
        printed = capsys.readouterr().out
        return json.loads(printed) if "--json" in arguments else printed

    return run


def write(path, **fields):
    with LatentWriter(path) as writer:
        writer.write(fields)


def write_chat(path="chat", lengths=LENGTHS):
    tokens = [torch.ones(length, dtype=torch.int64) for length in lengths]
    write(path, input_ids=tokens, labels=tokens, title=[torch.ones(1 + row % 2) for row in range(len(lengths))])


def module_of(config):
    return data_module(written(Path("pasted.yaml"), yaml.dump(config)))


def padding(loader):
    batches = list(loader)
    assert all(torch.equal(batch["labels"] == -100, batch["input_ids"] == 0) for batch in batches)
    return float(torch.cat([batch["input_ids"].flatten() == 0 for batch in batches]).float().mean())


def test_each_config_leaves_the_padding_that_is_printed(inspect):
    write_chat()
    report = inspect("chat", "--json")
    spread = report["spread"]["input_ids"]
    assert (spread["rows"], spread["shortest"], spread["longest"]) == (1500, LENGTHS.min(), 256)
    assert spread["counts"]["up to 32"] == (LENGTHS <= 32).sum()
    assert padding(module_of(report["config"]).train_dataloader()) == pytest.approx(spread["padding"], abs=0.03)

    assert [other["kind"] for other in report["alternatives"]] == ["buckets", "pack"]
    for other in report["alternatives"]:
        assert padding(module_of(other["config"]).train_dataloader()) == pytest.approx(other["padding"], abs=0.004)
        assert other["padding"] < 0.1


def test_the_text_has_bars_and_configs_to_paste_for_both_splits(inspect):
    write_chat("chat/train", LENGTHS[:200])
    write_chat("chat/val", LENGTHS[:20])
    text = inspect("chat")
    assert "'title' along axis 0, in 200 rows: shortest 1, median 1, mean 1.5, longest 2\n1   50.0%  ####" in text
    sections = [part for part in text.split("\n\n") if part.startswith("# With")]
    assert len(sections) == 2
    for section in sections:
        data = data_module(written(Path("pasted.yaml"), section))
        assert sum(int(batch["input_ids"].sum()) for batch in data.val_dataloader()) == LENGTHS[:20].sum()


def test_a_declared_field_is_measured_along_its_own_axis(inspect):
    write("audio", z=[torch.ones(2, length) for length in LENGTHS[:100]])
    report = inspect("audio", "--json", "--fields", "{latent: z}")
    assert (report["spread"]["latent"]["axis"], report["spread"]["latent"]["padding"]) == (1, None)
    for other in report["alternatives"]:
        assert next(iter(module_of(other["config"]).train_dataloader()))["latent"].shape[1] == 2
    assert len(report["alternatives"]) == 2


def test_shapes_are_counted_and_get_a_budget(inspect):
    write("mixed", latent=[torch.ones(2, 9, 8, 8) if row % 10 == 0 else torch.ones(2, 1, 4, 4) for row in range(400)])
    report = inspect("mixed", "--json", "--plot", "shapes.png")
    assert report["spread"]["latent"]["counts"] == {"2x1x4x4": 360, "2x9x8x8": 40}
    (other,) = report["alternatives"]
    budget = other["config"]["data"]["bucket_by"]["budget"]
    batches = [batch["latent"] for batch in module_of(other["config"]).train_dataloader()]
    assert sum(map(len, batches)) == 400
    assert budget / 2 < max(batch.numel() for batch in batches) <= budget
    assert Image.open("shapes.png").format == "PNG"


def test_a_large_source_that_is_sorted_by_length_is_sampled_all_over(inspect, monkeypatch):
    monkeypatch.setattr("lightning_latents.cli.inspect.config._SMALL_ROWS", 100)
    monkeypatch.setattr("lightning_latents.cli.inspect.uneven.report._RUNS", 24)
    write_chat(lengths=np.sort(LENGTHS))
    report = inspect("chat", "--json", "--plot", "lengths.svg")
    assert report["spread"]["input_ids"]["rows"] < 800
    assert report["spread"]["input_ids"]["mean"] == pytest.approx(LENGTHS.mean(), rel=0.15)
    assert [other["is_sampled"] for other in report["alternatives"]] == [True, True]
    assert "length along axis 0" in Path("lengths.svg").read_text()


def test_even_rows_get_no_spread_and_no_plot(inspect, capsys):
    stacked(Path("even"), x=np.ones((9, 3)))
    assert main(["inspect", "even", "--plot", "plot.png"]) == 0
    printed = capsys.readouterr()
    assert "padding" not in printed.out
    assert "plot.png is not written" in printed.err
    assert not Path("plot.png").exists()


def test_the_printed_configs_can_be_inspected_in_their_turn(inspect):
    write_chat(lengths=LENGTHS[:200])
    for other in inspect("chat", "--json")["alternatives"]:
        report = inspect(str(written(Path("again.yaml"), yaml.dump(other["config"]))), "--json")
        assert len(module_of(report["config"]).train_dataloader())
        assert [again["padding"] for again in report["alternatives"] if again["kind"] == other["kind"]] == [
            other["padding"]
        ]
