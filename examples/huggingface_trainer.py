"""The Hugging Face `Trainer`.

torchrun --nproc-per-node 2 examples/huggingface_trainer.py runs/toy runs/huggingface --steps 5
"""

from pathlib import Path
from typing import Any

import torch
from toy import loss_of, make_network, parse_arguments
from transformers import EvalPrediction, Trainer, TrainerCallback, TrainerState, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

from lightning_latents import LatentDataset, LatentLoader


class LoaderState(TrainerCallback):
    """Keeps the loader's state in the Trainer's own, which is part of every checkpoint."""

    def __init__(self, loader: LatentLoader) -> None:
        self.loader = loader

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, *_: Any, **__: Any) -> None:
        self.step_rows = args.train_batch_size * args.gradient_accumulation_steps * args.world_size
        if saved := state.stateful_callbacks.get("data"):
            # The Trainer divides its steps by an epoch's length, and moves the loader to that epoch.
            if saved["step_rows"] != self.step_rows:
                raise ValueError(f"Keep the global batch size at {saved['step_rows']}. It is now {self.step_rows}.")
            self.loader.load_state_dict(saved["loader"])
        self.loader.check_ranks(step=state.global_step)

    def on_step_end(self, args: TrainingArguments, state: TrainerState, *_: Any, **__: Any) -> None:
        state.stateful_callbacks["data"] = {"step_rows": self.step_rows, "loader": self.loader.state_dict()}


class LatentTrainer(Trainer):
    """A Trainer of `LatentDataset`s. Its loaders stay out of `accelerator.prepare`, which would shard them again."""

    def get_train_dataloader(self) -> LatentLoader:
        accumulate = self.args.gradient_accumulation_steps
        batch_size = self.args.train_batch_size
        loader = LatentLoader(self.train_dataset, batch_size=batch_size, accumulate=accumulate, metadata=True)
        self.remove_callback(LoaderState)  # that of an earlier train()
        self.add_callback(LoaderState(loader))
        return loader

    def get_eval_dataloader(self, eval_dataset: LatentDataset | None = None) -> LatentLoader:
        dataset = self.eval_dataset if eval_dataset is None else eval_dataset
        return LatentLoader(dataset, mode="eval", batch_size=self.args.eval_batch_size, pad_eval=True)


class Regressor(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.network = make_network()

    def forward(self, **batch: torch.Tensor) -> dict[str, torch.Tensor]:
        if self.training:
            return {"loss": loss_of(self.network, batch, trainer.state.global_step)}
        outputs = self.network(batch["latent"])
        return {"loss": torch.nn.functional.mse_loss(outputs, batch["target"]), "outputs": outputs}


def compute_metrics(gathered: EvalPrediction) -> dict[str, float]:
    """The rows that only fill a batch are left out here. The Trainer's own `eval_loss` includes them."""
    targets, valid = gathered.label_ids
    errors = (gathered.predictions - targets)[valid]
    return {"mse": (errors**2).mean(), "rows": len(errors)}


if __name__ == "__main__":
    args = parse_arguments()
    settings = TrainingArguments(
        args.checkpoint,
        max_steps=args.steps,
        per_device_train_batch_size=3,
        per_device_eval_batch_size=4,
        ignore_data_skip=True,  # the loader goes to its place by itself
        label_names=["target", "_valid"],  # the Trainer gathers these for compute_metrics
        use_cpu=not torch.cuda.is_available(),
        disable_tqdm=True,
    )
    settings.gradient_accumulation_steps = 12 // (settings.train_batch_size * settings.world_size)
    data = LatentDataset(args.data)
    trainer = LatentTrainer(
        Regressor(), settings, train_dataset=data, eval_dataset=data, compute_metrics=compute_metrics
    )
    Path(args.checkpoint).mkdir(parents=True, exist_ok=True)
    trainer.train(resume_from_checkpoint=get_last_checkpoint(args.checkpoint))
    trainer.save_metrics("eval", trainer.evaluate())
