"""`bench`. The slow stage of each case sleeps or is made up, so no result depends on the machine's speed."""

import json
import time
from pathlib import Path

import numpy as np
import pytest
import yaml

from lightning_latents import LatentDataset, LatentLoader, LatentWriter, Source
from lightning_latents.cli import main
from lightning_latents.cli.bench.advice import advise
from lightning_latents.cli.bench.timing import Stages, StageSeconds
from lightning_latents.loading.loader import feed_of
from lightning_latents.storage.memory.even import EvenSpans
from tests.dataset.helpers import stacked

pytestmark = pytest.mark.timeout(60)


def written(folder, **fields):
    with LatentWriter(folder) as writer:
        writer.write(fields)
    return folder


def slow_transform(row):
    time.sleep(0.01)
    return row


@pytest.fixture
def bench(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    stacked(tmp_path / "data", latent=np.ones((40, 4, 64), np.float16), label=np.arange(40))

    def measured(*flags, status=0, **data):
        Path("config.yaml").write_text(yaml.dump({"data": {"train": "data", "batch_size": 8} | data}))
        assert main(["bench", "config.yaml", "--seconds", "0.05", *flags]) == status
        output = capsys.readouterr()
        return output.err if status else json.loads(output.out) if "--json" in flags else output.out

    return measured


@pytest.mark.parametrize("data", [{}, {"num_workers": 1}, {"skip_steps": {0: 12}}], ids=str)
def test_rows_bytes_and_batches_agree(bench, data):
    report = bench("--json", **data)
    assert report["rows_per_second"] == pytest.approx(8 * report["batches_per_second"])
    assert report["bytes_per_second"] == pytest.approx(520 * report["rows_per_second"])
    assert report["seconds_per_batch"]["transforms"] == 0


def test_the_rows_of_packs_are_counted(bench, tmp_path):
    written(tmp_path / "chat", tokens=[np.ones(4 + row % 2, np.int32) for row in range(64)])
    report = bench("--json", train="chat", batch_size=2, pack={"fields": "tokens", "length": 10})
    assert report["rows_per_second"] == pytest.approx(4 * report["batches_per_second"], rel=0.3)


def test_a_slow_transform_is_found_and_runs_only_if_allowed(bench):
    data = {"transform": f"{__name__}.slow_transform"}
    assert "pass --allow-import" in bench(status=2, **data)
    assert bench("--allow-import", "--json", **data)["seconds_per_batch"]["transforms"] >= 0.08
    assert "Your own code takes longest. Try num_workers=" in bench("--allow-import", **data)


def test_ready_transforms_need_no_permission_and_device_transforms_are_left_out(bench):
    crop = {
        "class_path": "lightning_latents.transforms.RandomCrop",
        "init_args": {"fields": "latent", "length": 2, "axis": 0},
    }
    report = bench("--json", batch_transforms=[crop], device_transforms=["no.such.module"])
    assert report["bytes_per_second"] == pytest.approx(264 * report["rows_per_second"], rel=0.05)


def test_a_read_that_sleeps_is_the_disks_time(bench, monkeypatch):
    copy = EvenSpans.copy
    monkeypatch.setattr(EvenSpans, "copy", lambda *arguments: time.sleep(0.03) or copy(*arguments))
    report = bench("--json")
    assert report["seconds_per_batch"]["disk"] >= 0.025
    assert "storage takes longest" in report["advice"]


def test_bad_input_is_named(bench):
    assert "--seconds" in bench("--seconds", "-1", status=2)
    assert "Cannot build no.such.module" in bench("--allow-import", transform="no.such.module", status=2)
    assert "skip_steps leaves nothing" in bench(skip_steps={0: 10**6}, status=2)


@pytest.mark.parametrize(
    ("longest", "source", "options", "expected"),
    [
        ("copying", {}, {"num_workers": 2}, "num_workers=0"),
        ("copying", {"fields": {"text": {"cast": "float64"}}}, {}, "'text' without cast="),
        ("copying", {"fields": {"text": {"pad": "longest"}}}, {}, "Buckets('text', edges=32)"),
        ("copying", {}, {}, "only fewer bytes"),
        ("planning", {}, {}, "larger batch size"),
        ("planning", {}, {"batch_size": 256, "drop_last": False}, "as one array"),
        ("transforms", {}, {"num_workers": 1}, "persistent_workers=True"),
        ("disk", {}, {}, 'read_ahead="rows"'),
        ("disk", {"read_ahead": "rows"}, {}, 'shuffle="block"'),
        ("disk", {"read_ahead": "rows"}, {"shuffle": "block"}, "copy_to_cache=True"),
    ],
)
def test_the_advice_fits_the_longest_stage(tmp_path, longest, source, options, expected):
    folder = written(tmp_path / "texts", text=[np.ones((1 + row, 8), np.float32) for row in range(8)])
    loader = LatentLoader(LatentDataset(Source(folder, **source)), **{"batch_size": 2} | options)
    assert expected in advise(feed_of(loader), Stages(StageSeconds(**{longest: 1.0}), 0))
