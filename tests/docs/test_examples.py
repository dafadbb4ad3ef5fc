"""The manual's examples run, and print what it shows. Those that need an object store are in `tests/remote`."""

import numpy as np
import pytest
import torch
from lightning.pytorch import Trainer
from torchvision.io import write_png

from lightning_latents import LatentDataModule, LatentWriter
from tests.dataset import caches, projects
from tests.dataset.training import Recorder, fit_module
from tests.docs import runner
from tests.support.commands import ROOT
from tests.support.examples import run_here

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    (tmp_path / "tests").symlink_to(ROOT / "tests")
    monkeypatch.chdir(tmp_path)


def write_latents(path, rows):
    with LatentWriter(path) as writer:
        writer.write({"latent": torch.randn(rows, 4, 2, 2)})


@pytest.mark.parametrize(
    "page", ["getting-started", "formats", "mds-and-litdata", "other-trainers", "rows", "tools", "writing"]
)
def test_pages_that_check_their_own_results(page):
    runner.run(f"docs/{page}.md")


def test_the_config_on_the_page_of_sources_trains():
    (data,) = runner.run("docs/sources.md").modules_in_yaml
    assert [batch["text"].shape for batch in fit_module(data)["train"]] == [(2, 8, 16)] * 2


def test_the_config_on_the_page_of_transforms_is_the_same_as_its_code():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        results = runner.run("docs/transforms.md")
    (from_config,) = results.modules_in_yaml
    from_code = LatentDataModule("latents", batch_size=16, device_transforms=results.names["transforms"])
    torch.testing.assert_close(fit_module(from_config)["train"], fit_module(from_code)["train"], rtol=0, atol=0)


def test_the_config_for_images_with_video_trains():
    (data,) = runner.run("docs/uneven.md").modules_in_yaml
    batches = fit_module(data)["train"]
    kinds = {(batch["latent"].shape[:3], bool(batch["audio_present"].all())) for batch in batches}
    assert kinds == {((64, 4, 1), False), ((32, 4, 4), True), ((8, 4, 16), True)}
    assert {float(batch["_loss_weight"]) for batch in batches} == {1}


def test_the_config_for_packed_fine_tuning_trains():
    (data,) = runner.run("docs/packing.md").modules_in_yaml
    batches = fit_module(data)
    assert {batch["input_ids"].shape for batch in batches["train"]} == {(8, 1024)}
    assert {float(batch["_loss_weight"]) for batch in batches["train"]} == {1}
    assert sum(int(batch["segment_ids"].max()) for batch in batches["val"]) == 40


def test_the_loaders_page_trains(monkeypatch):
    write_latents("latents/train", 512)
    write_latents("latents/val", 10)
    monkeypatch.setattr(Recorder, "batches", {})
    trainer = Trainer(max_epochs=1, accelerator="cpu", logger=False, enable_checkpointing=False)
    runner.run("docs/loader.md", given={"trainer": trainer, "model": Recorder()})
    assert [len(batch["latent"]) for batch in Recorder.batches["train"]] == [256, 256]


def test_the_plain_loop_runs_its_epochs():
    run_here("toy.py", "runs/toy")
    assert runner.run("docs/launchers.md").names["loader"].epoch == 10


def test_the_recipes_add_images_and_statistics(tmp_path):
    folder = tmp_path / "data"
    folder.mkdir()
    for write in (projects.mar, projects.repa, projects.lightning_dit, caches.diffusion_pipe, caches.simpletuner):
        write(folder)
    for path in folder.rglob("*.png"):
        write_png(torch.full((3, 8, 8), int(path.stem[-8:]), dtype=torch.uint8), str(path))

    modules = runner.run("docs/recipes.md").modules_in_python
    repa, dit, pipe, tuner = (fit_module(data)["train"][0] for data in modules)

    assert torch.equal(repa["image"][:, 0, 0, 0].long(), repa["label"] - 100)
    rows = [projects.noise(label - 100, (32, 16, 16), np.float32) for label in dit["label"].tolist()]
    stored = torch.from_numpy(np.stack(rows))
    torch.testing.assert_close(dit["latent"].mean(-1), (stored.mean(-1) - torch.arange(32)[:, None]) / 2)
    assert pipe["caption"] == [f"row {row}" for row in caches.rows_in(pipe["latents"])]
    assert caches.rows_in(tuner["text"]) == caches.rows_in(tuner["latent"])


@pytest.mark.parametrize(
    "wrong",
    [
        "```python\nprint(1 + 1)  # 3\n```\n",
        "```sh\nlightning-latents verify tests/fixtures/mds_ndarray\n```\n",
        "```sh\nlightning-latents verify tests/fixtures/mds_ndarray\n```\n```text\nOK: checked 61 ...\n```\n",
    ],
)
def test_the_runner_fails_on_output_that_is_wrong_or_not_shown(tmp_path, wrong):
    (tmp_path / "page.md").write_text(wrong)
    with pytest.raises(AssertionError):
        runner.run(tmp_path / "page.md")
