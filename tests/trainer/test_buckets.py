"""Buckets of different sizes under the Trainer, and from a config."""

import pytest
import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.tuner import Tuner

from lightning_latents import Buckets, Field, LatentDataModule, Pad, Source
from tests.dataset.helpers import written
from tests.dataset.training import data_module, fit_by_command
from tests.support.clips import write_clips
from tests.support.data import flat

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning", "ignore::FutureWarning")

FIELDS = {"id": None, "tokens": Field(pad="bucket")}


class Model(LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))
        self.steps = {}
        self.widths = set()
        self.validated = []
        self.progress = set()  # at the ends of epochs

    def training_step(self, batch):
        rows = batch["id"][batch["_valid"]].tolist()
        self.steps[self.global_step] = sorted(self.steps.get(self.global_step, []) + rows)
        self.widths.add(batch["tokens"].shape[1])
        return self.weight**2

    def on_train_epoch_end(self):
        self.progress.add((self.trainer.fit_loop.batch_idx + 1) / self.trainer.num_training_batches)

    def validation_step(self, batch):
        self.validated += batch["id"].tolist()

    def configure_optimizers(self):
        self.planned_steps = self.trainer.estimated_stepping_batches
        return torch.optim.SGD(self.parameters(), 0.1)


def fit(paths, folder, accumulate, checkpoint=None, **settings):
    buckets = Buckets("tokens", edges=3, budget=170)
    sources = [Source(path, fields=FIELDS) for path in paths]
    data = LatentDataModule(sources, val=sources[0], global_batch_size=12, bucket_by=buckets, metadata=True, **settings)
    saver = ModelCheckpoint(folder, "{step}", every_n_train_steps=5, save_top_k=-1)
    quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary", "num_sanity_val_steps"], False)
    trainer = Trainer(max_epochs=2, accelerator="cpu", accumulate_grad_batches=accumulate, callbacks=saver, **quiet)
    model = Model()
    trainer.fit(model, data, ckpt_path=checkpoint)
    return model


@pytest.mark.parametrize("drop_last", [True, False])
def test_the_steps_are_as_many_as_planned_and_resume_under_another_accumulation(tmp_path, drop_last):
    paths = [write_clips(tmp_path / "clips", range(100))]
    whole = fit(paths, tmp_path / "whole", 3, drop_last=drop_last)
    assert len(whole.steps) == whole.planned_steps
    assert {7, 12} <= set(map(len, whole.steps.values()))
    assert sorted(whole.validated) == sorted([*range(100)] * 2)
    resumed = fit(paths, tmp_path / "resumed", 2, tmp_path / "whole" / "step=5.ckpt", drop_last=drop_last)
    assert whole.progress == resumed.progress == {1}
    assert resumed.steps == {step: rows for step, rows in whole.steps.items() if step >= 5}


def test_a_resume_on_more_data_keeps_the_edges(tmp_path):
    paths = [write_clips(tmp_path / "clips", range(100))]
    first = fit(paths, tmp_path / "first", 1, drop_last=False)
    paths.append(write_clips(tmp_path / "short", range(1000, 1200), lambda i: 1 + i % 9))
    checkpoint = tmp_path / "first" / "step=5.ckpt"
    resumed = fit(paths, tmp_path / "resumed", 2, checkpoint, drop_last=False, on_data_change="continue")
    assert resumed.widths == first.widths
    assert set(flat(resumed.steps.values())) == {*range(100), *range(1000, 1200)}


@pytest.mark.slow
def test_a_rare_bucket_with_its_own_size_does_not_limit_the_tuner(tmp_path):
    path = write_clips(tmp_path / "clips", range(104), lambda i: 20 if i < 4 else 3)
    buckets = Buckets("tokens", edges=[3, 20], sizes={20: 2})
    source = Source(path, fields=FIELDS)
    data = LatentDataModule(source, val=source, batch_size=2, bucket_by=buckets, metadata=True)
    trainer = Trainer(accelerator="cpu", default_root_dir=tmp_path, logger=False, enable_progress_bar=False)
    Tuner(trainer).scale_batch_size(Model(), datamodule=data, max_trials=8)
    assert 32 <= data.train_dataloader().batch_size <= 100


@pytest.mark.parametrize(
    ("text", "buckets"),
    [
        ("{by: tokens, edges: [8, 24], sizes: {24: 2}}", Buckets("tokens", edges=[8, 24], sizes={24: 2})),
        pytest.param(
            "{by: tokens, edges: 3, budget: 72, multiple: 2}",
            Buckets("tokens", edges=3, budget=72, multiple=2),
            marks=pytest.mark.slow,
        ),
        pytest.param(
            "{by: [_source, seconds], edges: [0.2, .inf], sizes: {clips/0.2: 3}}",
            Buckets(["_source", "seconds"], edges=[0.2, float("inf")], sizes={"clips/0.2": 3}),
            marks=pytest.mark.slow,
        ),
    ],
    ids=["sizes", "budget", "values"],
)
def test_a_config_and_its_printed_form_give_the_batches_of_the_code(tmp_path, capsys, text, buckets):
    path = write_clips(tmp_path / "clips", range(40))
    fields = "{id: null, tokens: {pad: {length: longest, multiple: 8, mask: real}}}"
    section = f"{{train: {{path: {path}, name: clips, fields: {fields}}}, batch_size: 4, bucket_by: {text}}}"
    config = written(tmp_path / "config.yaml", f"data: {section}")
    with pytest.raises(SystemExit, match="0"):
        fit_by_command(config, "--print_config")
    printed = written(tmp_path / "printed.yaml", capsys.readouterr().out)

    tokens = Field(pad=Pad("longest", multiple=8, mask="real"))
    source = Source(path, name="clips", fields={"id": None, "tokens": tokens})
    expected = list(LatentDataModule(source, batch_size=4, bucket_by=buckets).train_dataloader())
    assert len(expected) > 9
    torch.testing.assert_close(list(data_module(config).train_dataloader()), expected)
    torch.testing.assert_close(fit_by_command(printed)["train"], expected)
