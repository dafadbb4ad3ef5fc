"""A model that can tell which rows each optimizer step absorbed, and the means to stop and resume it.

It has a weight for each row, and a batch adds one to the gradient of each of its rows. So the gradient at a step counts
the rows of that step, over all ranks and accumulated batches, whatever the loader believes it has handed out.
"""

import copy

import lightning.pytorch as pl
import torch
from lightning.pytorch.loggers import Logger
from torch.optim.lr_scheduler import ExponentialLR, OneCycleLR, ReduceLROnPlateau

QUIET = {
    "accelerator": "cpu",
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}


class CountingSGD(torch.optim.SGD):
    def __init__(self, model):
        super().__init__(model.parameters(), lr=1.0, momentum=0.5)
        self.model = model

    def step(self, closure=None):
        loss = closure() if closure else None
        model = self.model
        counts = (model.weight.grad * model.trainer.world_size).round().long()
        rows = torch.repeat_interleave(torch.arange(len(counts)), counts).tolist()
        super().step()
        model.history.append(("step", model.current_epoch, rows, round(self.param_groups[0]["lr"], 12)))
        return loss


class Judging:
    """`manual` is "wrapped" or "raw" for manual optimization, which then steps after every `every` batches."""

    def __init__(self, size=256, manual=None, every=1, one_cycle=False, plateau=False):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(size, dtype=torch.float64))
        self.manual, self.every, self.one_cycle, self.plateau = manual, every, one_cycle, plateau
        self.automatic_optimization = manual is None
        self.history = []

    @property
    def steps(self):
        return [event[2] for event in self.history if event[0] == "step"]

    def training_step(self, batch, batch_idx):
        valid = batch.get("_valid", slice(None))
        loss = self.weight[batch["id"][valid]].sum()
        self.log("first_row", float(batch["id"][0]), batch_size=1)
        if not self.manual:
            return loss * self.trainer.accumulate_grad_batches
        self.manual_backward(loss)
        if (batch_idx + 1) % self.every == 0 or self.trainer.is_last_batch:
            optimizer = self.optimizers(use_pl_optimizer=self.manual == "wrapped")
            optimizer.step()
            optimizer.zero_grad()
        return None

    def on_validation_model_zero_grad(self):
        """Under manual optimization Lightning would throw away gradients that are being accumulated."""

    def validation_step(self, batch, batch_idx):
        # It only rises, so a plateau scheduler lowers the rate each time that it is stepped.
        self.log("val_loss", float(len(self.steps)), batch_size=1)

    def configure_optimizers(self):
        optimizer = CountingSGD(self)
        if self.one_cycle:
            total = 2 * self.trainer.estimated_stepping_batches
            return [optimizer], [{"scheduler": OneCycleLR(optimizer, 1.0, total), "interval": "step"}]
        if self.manual:
            return optimizer
        schedulers = [
            {"scheduler": ExponentialLR(optimizer, 0.97), "interval": "step"},
            {"scheduler": ExponentialLR(optimizer, 0.7), "interval": "epoch"},
        ]
        if self.plateau:
            for interval, factor, monitor in (("epoch", 0.5, "val_loss"), ("step", 0.89, "first_row")):
                scheduler = ReduceLROnPlateau(optimizer, factor=factor, patience=0)
                scheduler.best = -1.0
                schedulers.append({"scheduler": scheduler, "interval": interval, "monitor": monitor})
        return [optimizer], schedulers

    def on_save_checkpoint(self, checkpoint):
        checkpoint["history"] = copy.deepcopy(self.history)

    def on_load_checkpoint(self, checkpoint):
        self.history = checkpoint["history"]


class Judge(Judging, pl.LightningModule):
    pass


class Chronicle(pl.Callback):
    """Adds validation runs and epoch ends to the model's history."""

    def on_validation_end(self, trainer, model):
        event = ("validation", trainer.current_epoch, len(model.steps), trainer.fit_loop.batch_idx)
        is_pending = next(model.parameters()).grad is not None and not trainer.is_last_batch
        # One that falls within an accumulation comes again with the batches around it, on the same weights.
        if not trainer.sanity_checking and not (is_pending and event in model.history):
            model.history.append(event)

    def on_train_epoch_end(self, trainer, model):
        model.history.append(("epoch", trainer.current_epoch))


HOOKS = (
    "on_train_start",
    "on_train_epoch_start",
    "on_train_batch_start",
    "on_after_backward",
    "on_train_batch_end",
    "on_validation_start",
    "on_validation_batch_end",
    "on_validation_epoch_end",
    "on_validation_end",
    "on_train_epoch_end",
    "on_train_end",
)


class AtEveryHook(pl.Callback):
    def __init__(self, hooks=HOOKS):
        self.hooks, self.calls = hooks, 0

    def act(self, trainer, label):
        raise NotImplementedError


def _forward(name):
    def hook(self, trainer, *_, **__):
        if name in self.hooks and not trainer.sanity_checking:
            self.calls += 1
            self.act(trainer, f"{self.calls:03}-{name}")

    return hook


for _name in HOOKS:
    setattr(AtEveryHook, _name, _forward(_name))


class SaveAlways(AtEveryHook):
    def __init__(self, folder, hooks=HOOKS):
        super().__init__(hooks)
        self.folder, self.paths = folder, []

    def act(self, trainer, label):
        self.paths.append(f"{self.folder}/{label}.ckpt")
        trainer.save_checkpoint(self.paths[-1])


class At(AtEveryHook):
    """Calls `action(trainer)` in the hook call with this number."""

    def __init__(self, call, action, hooks=HOOKS):
        super().__init__(hooks)
        self.call, self.action = call, action

    def act(self, trainer, label):
        if self.calls == self.call:
            self.action(trainer)


class StepLog(Logger):
    name = version = "steps"

    def __init__(self):
        self.lines = []

    def log_hyperparams(self, *_, **__):
        pass

    def log_metrics(self, metrics, step=None):
        self.lines.append((step, sorted(metrics.items())))


def make_trainer(*callbacks, **flags):
    saves = any(isinstance(callback, pl.callbacks.Checkpoint) for callback in callbacks)
    defaults = {"devices": 1, "max_epochs": 2, "num_sanity_val_steps": 0, "enable_checkpointing": saves}
    return pl.Trainer(**QUIET | defaults | flags, callbacks=[Chronicle(), *callbacks])


def fit(data, *callbacks, model=None, ckpt=None, **flags):
    model = model or Judge()
    make_trainer(*callbacks, **flags).fit(model, data, ckpt_path=ckpt)
    return model
