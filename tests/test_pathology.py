"""The recipes for TRIDENT and CLAM train and resume from YAML alone, and `inspect` finds a config for their files."""

import json
from pathlib import Path

import pytest
import torch
import yaml
from lightning.pytorch import Trainer

from lightning_latents import Crop, Field, LatentDataset, LatentLoader, Source
from lightning_latents.cli import main
from lightning_latents.storage.files.fileset import FileSet
from tests.dataset.training import Recorder, data_module, fit, joined
from tests.formats import hdf5_support
from tests.formats.hdf5_support import SLIDES, append_in_turns, bag
from tests.trainer.judge import QUIET

RECIPES = Path(__file__).parents[1] / "configs" / "recipes"

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def trained(config, *flags, steps, ckpt_path=None):
    """The batches up to this step, where a checkpoint is saved."""
    Recorder.batches = {}
    trainer = Trainer(max_steps=steps, **QUIET)
    trainer.fit(Recorder(), data_module(config, *flags), ckpt_path=ckpt_path)
    trainer.save_checkpoint("last.ckpt")
    return Recorder.batches.pop("train")


def test_trident():
    folder = hdf5_support.trident(Path("data"))
    (folder / "tumor_1.h5").unlink()
    append_in_turns(folder / "tumor_1.h5", bag("tumor_1", 700), chunk_rows=1, step=256)
    bags = [bag(slide, 700 if slide == "tumor_1" else None)["features"] for slide in SLIDES]

    batches = trained(RECIPES / "trident.yaml", "--data.global_batch_size=2", steps=6)
    columns = (joined(batches, name) for name in ("features", "features_mask", "coords", "label"))
    seen = {}
    for features, mask, coords, label in zip(*columns, strict=True):
        slide, patches = int(coords[0, 0]), coords[mask, 1].tolist()
        assert len(set(patches)) == min(len(bags[slide]), 512)
        assert torch.equal(features[mask], torch.from_numpy(bags[slide][patches]))
        assert label == slide % 2
        seen.setdefault(slide, set()).add(tuple(patches))
    assert [len(seen[slide]) for slide in range(6)] == [1, 1, 1, 1, 2, 1]

    trained(RECIPES / "trident.yaml", "--data.global_batch_size=2", steps=2)
    resumed = trained(RECIPES / "trident.yaml", "--data.global_batch_size=2", steps=6, ckpt_path="last.ckpt")
    torch.testing.assert_close(resumed, batches[2:], rtol=0, atol=0)


def test_clam():
    hdf5_support.clam(Path("data"))
    batches = trained(RECIPES / "clam.yaml", steps=9)
    slides = [int(batch["features"][0, 0, 0]) for batch in batches]
    assert sorted(slides[:6]) == list(range(6))
    for slide, batch in zip(slides, batches, strict=True):
        assert torch.equal(batch["features"][0], torch.from_numpy(bag(list(SLIDES)[slide])["features"]))
        assert batch["label"] == slide % 2

    trained(RECIPES / "clam.yaml", steps=4)
    resumed = trained(RECIPES / "clam.yaml", steps=9, ckpt_path="last.ckpt")
    torch.testing.assert_close(resumed, batches[4:], rtol=0, atol=0)


@pytest.mark.parametrize("project", [hdf5_support.trident, hdf5_support.clam])
def test_inspect_prints_a_config_that_trains_on_bags(project, capsys):
    assert main(["inspect", str(project(Path("data"))), "--json"]) == 0
    Path("config.yaml").write_text(yaml.safe_dump(json.loads(capsys.readouterr().out)["config"]))
    (batch,) = fit("config.yaml")["train"]
    assert sorted(filter(None, batch["features_mask"].sum(1).tolist())) == sorted(SLIDES.values())


@pytest.mark.parametrize("scattered", [True, False])
def test_a_crop_of_a_bag_costs_only_its_bytes(tmp_path, monkeypatch, scattered):
    arrays = bag("tumor_1", 4000)
    path = append_in_turns(tmp_path / "slide.h5", arrays, chunk_rows=1, step=1000)
    read = []
    spans = FileSet.spans

    def counted(self, numbers, offsets, sizes):
        found = spans(self, numbers, offsets, sizes)
        if self.files[0].label == str(path):
            read.append(found.sizes.sum())
        return found

    monkeypatch.setattr(FileSet, "spans", counted)
    dataset = LatentDataset(
        Source(path, layout="samples", fields={"features": Field(crop=Crop(100, scattered=scattered))})
    )
    assert sum(read) < arrays["features"].nbytes / 4  # opening reads a few crops
    loader = LatentLoader(dataset, batch_size=1, mode="eval")
    read.clear()
    (batch,) = loader
    features = batch["features"][0]
    assert torch.equal(features, torch.from_numpy(arrays["features"])[features[:, 1].long()])
    assert sum(read) == features.nbytes == 100 * hdf5_support.WIDTH * 4
