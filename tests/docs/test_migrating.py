"""The page on coming from another loader: each "after" gives the model what its "before" did."""

import sys
from types import ModuleType, SimpleNamespace

import pytest
import torch
from lightning.pytorch import Trainer
from torch.utils.data import DataLoader

from lightning_latents import LatentDataModule
from tests.dataset.training import Recorder
from tests.docs import runner
from tests.support.commands import ROOT
from tests.trainer.judge import QUIET, At

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning", "ignore::FutureWarning")

PAGE = "docs/migrating.md"


class Fits:
    """The page's `trainer`. Each fit has a new one, and trains for one more epoch."""

    def __init__(self):
        self.batches = []

    def fit(self, model, *data, ckpt_path=None):
        Recorder.batches = {}
        self.last = Trainer(max_epochs=2 if ckpt_path else 1, **QUIET)
        self.last.fit(model, *data, ckpt_path=ckpt_path)
        if not self.batches:
            self.last.save_checkpoint("old.ckpt")
        self.batches.append(Recorder.batches)


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    (tmp_path / "tests").symlink_to(ROOT / "tests")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Recorder, "batches", {})


def form(batch):
    return {name: getattr(value, "shape", len(value)) for name, value in batch.items()}


def test_the_page_of_migrating(monkeypatch):
    # Mosaic needs an environment of its own, where tests/peers runs these lines.
    mosaic = SimpleNamespace(StreamingDataset=lambda **_: range(4), StreamingDataLoader=DataLoader)
    monkeypatch.setitem(sys.modules, "streaming", mosaic)
    page = ModuleType("your_module")
    monkeypatch.setitem(sys.modules, "your_module", page)
    trainer = Fits()
    vars(page).update(trainer=trainer, model=Recorder())
    results = runner.run(PAGE, module=page)
    plain, ours, litdata, ours_on_litdata, _, ours_on_mds, one_loader, resumed = trainer.batches

    torch.testing.assert_close(ours["val"], plain["val"])
    assert sorted(torch.cat([targets for _, targets in ours["train"]]).tolist()) == [n**2 for n in range(64)]
    assert form(ours_on_litdata["train"][0]) == form(litdata["train"][0])
    assert len(ours_on_mds["train"]) == 15
    assert len(one_loader["val"]) == 3
    assert (len(resumed["train"]), trainer.last.global_step) == (8, 16)
    (from_yaml,) = results.modules_in_yaml
    assert len(from_yaml.train_dataloader()) == (64 + 1000) // 8


def test_a_checkpoint_with_litdatas_place_keeps_its_step(caplog):
    from litdata import StreamingDataLoader, StreamingDataset

    path = "tests/fixtures/litdata_dict"
    save = At(2, lambda trainer: trainer.save_checkpoint("old.ckpt"), hooks=["on_train_batch_end"])
    old = Trainer(max_epochs=1, callbacks=[save], **QUIET)
    old.fit(Recorder(), StreamingDataLoader(StreamingDataset(path), batch_size=4))
    assert torch.load("old.ckpt", weights_only=False)["loops"]["fit_loop"]["state_dict"]["combined_loader"]

    data = LatentDataModule(path, batch_size=4)
    new = Trainer(max_epochs=1, **QUIET)
    new.fit(Recorder(), data, ckpt_path="old.ckpt")
    assert new.global_step == 2 + len(data.train_dataloader())
    assert "holds no state of lightning-latents" in caplog.text
