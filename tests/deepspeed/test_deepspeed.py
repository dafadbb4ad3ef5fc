"""`make test-deepspeed`: real DeepSpeed under the Trainer, on its CPU accelerator and gloo."""

import os

import deepspeed
import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy

from lightning_latents import LatentDataModule, LatentsWarning
from lightning_latents.cli import main
from tests.support.data import flat, numbered
from tests.support.ranks import run_ranks
from tests.trainer.judge import SaveAlways, fit, make_trainer

# It would compile its own collectives for the CPU, which takes a minute. Then gloo does them.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False

ROWS = 60
HOOKS = ["on_train_batch_end", "on_validation_end"]


class OnCpu(DeepSpeedStrategy):
    """Lightning's strategy, without its checks for CUDA."""

    @property
    def root_device(self):
        return torch.device("cpu", 0)  # DeepSpeed needs an index

    def setup_environment(self):
        DDPStrategy.setup_environment(self)

    def setup_distributed(self):
        self.set_world_ranks()
        self._init_deepspeed_distributed()


class Weighing(pl.LightningModule):
    """A judge that looks at the weights alone: each time that a row reaches an update, its own weight falls by one."""

    def __init__(self):
        super().__init__()
        self.counts = torch.nn.Linear(ROWS, 1, bias=False)
        torch.nn.init.zeros_(self.counts.weight)
        self.history = []

    @property
    def steps(self):
        return [event[2] for event in self.history if event[0] == "step"]

    def training_step(self, batch):
        rows = torch.nn.functional.one_hot(batch["id"], ROWS) * batch["_valid"][:, None]
        # Lightning and DeepSpeed each divide the loss by the accumulation.
        divisor = self.trainer.accumulate_grad_batches**2 * self.trainer.world_size
        return self.counts(rows.float()).sum() * divisor

    def validation_step(self, batch):
        self.log("rows", float(batch["_valid"].sum()), reduce_fx="sum", sync_dist=True, batch_size=1)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1.0)

    def note_update(self):
        with deepspeed.zero.GatheredParameters([self.counts.weight]):
            counts = -self.counts.weight[0].round().long()
        counts -= torch.bincount(torch.tensor(flat(self.steps), dtype=torch.long), minlength=ROWS)
        if counts.any():
            self.history.append(("step", self.current_epoch, torch.repeat_interleave(counts).tolist()))

    def on_save_checkpoint(self, checkpoint):
        checkpoint["history"] = list(self.history)

    def on_load_checkpoint(self, checkpoint):
        self.history = checkpoint["history"]


class Weigher(pl.Callback):
    def on_train_batch_end(self, trainer, model, *_):
        model.note_update()


def trainer_for(stage, *callbacks, **flags):
    strategy = OnCpu(zero_optimization=stage > 0, stage=stage)
    flags = {"devices": int(os.environ["WORLD_SIZE"]), "accumulate_grad_batches": 2} | flags
    return make_trainer(Weigher(), *callbacks, strategy=strategy, **flags)


def data_of(train, val, global_batch_size=16):
    return LatentDataModule(train, val=val, global_batch_size=global_batch_size, drop_last=False, metadata=True)


def progress_of(history):
    """Steps with their rows, and where validation runs and epoch ends fall among them."""
    return [event[:3] for event in history]


def histories(train, val, stage, checkpoints, save_to=None):
    results = []
    for checkpoint in checkpoints:
        model = Weighing()
        savers = [SaveAlways(save_to, HOOKS)] if save_to else []
        trainer_for(stage, *savers).fit(model, data_of(train, val), ckpt_path=checkpoint)
        results.append(progress_of(model.history))
    return results


@pytest.fixture
def train(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return numbered(tmp_path / "train", 53)  # the last step has 5 rows, which one batch for each rank could hold


@pytest.fixture
def val(tmp_path):
    return numbered(tmp_path / "val", 7)


@pytest.mark.parametrize(("stage", "resuming_ranks"), [(0, 1), (2, 2), (3, 2)])
def test_every_checkpoint_resumes_exactly_and_no_tail_is_lost(train, val, stage, resuming_ranks, tmp_path, capsys):
    expected = progress_of(fit(data_of(train, val)).history)
    assert sorted(flat(event[2] for event in expected if event[:2] == ("step", 0))) == list(range(53))
    assert run_ranks(histories, 2, train, val, stage, [None], tmp_path / "saved") == [[expected]] * 2

    checkpoints = sorted(map(str, (tmp_path / "saved").iterdir()))
    assert len(checkpoints) == 18
    for resumed in run_ranks(histories, resuming_ranks, train, val, stage, checkpoints, timeout=280):
        assert resumed == [expected] * 18

    (tmp_path / "data.yaml").write_text(f"{{train: {train}, global_batch_size: 16, drop_last: false}}")
    assert main(["trace", "data.yaml", checkpoints[3]]) == 0
    assert "Epoch 0: 32 of 53 rows done, at global step 2." in capsys.readouterr().out


def validated_rows(train, val):
    modules = [LatentDataModule(val=val, global_batch_size=4, metadata=True), data_of(train, val, global_batch_size=7)]
    return [trainer_for(2).validate(Weighing(), data, verbose=False)[0]["rows"] for data in modules]


def test_validation_needs_no_training_data_and_no_batch_size_that_divides(train, val):
    assert run_ranks(validated_rows, 2, train, val) == [[7, 7]] * 2


def fit_with_a_limit(train, val):
    with pytest.warns(LatentsWarning, match="Make the limit a multiple of 2"):
        trainer_for(2, limit_train_batches=3).fit(Weighing(), data_of(train, val))


def test_a_limit_that_cuts_a_step_short_gets_a_warning(train, val):
    run_ranks(fit_with_a_limit, 1, train, val)
