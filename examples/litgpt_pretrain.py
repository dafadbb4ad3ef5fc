"""`litgpt pretrain`, with all of its flags, on files of tokens.

python examples/litgpt_pretrain.py --config examples/litgpt_pretrain.yaml
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from lightning import Fabric
from litgpt import pretrain
from litgpt.args import TrainArgs
from litgpt.data import DataModule
from litgpt.pretrain import fit as litgpt_fit
from litgpt.utils import CLI

from lightning_latents import Field, LatentDataset, LatentLoader, Source


@dataclass
class Tokens(DataModule):
    """Where the tokens are."""

    train: str
    val: str


class TrainingLoader(LatentLoader):
    """A loader that ends with the run. litgpt would otherwise fetch one more batch before its final checkpoint."""

    last_step: int
    step_tokens: int

    def __iter__(self) -> Iterator[torch.Tensor]:
        if self.step >= self.last_step:
            return
        for batch in super().__iter__():
            yield batch
            if self.step == self.last_step:
                return

    def state_dict(self) -> dict[str, Any]:
        return {"step_tokens": self.step_tokens, "loader": super().state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # litgpt takes all earlier batches to be as large as the next, for max_tokens and the learning rate.
        if state["step_tokens"] != self.step_tokens:
            raise ValueError(f"Keep the tokens of a step at {state['step_tokens']}. They are now {self.step_tokens}.")
        super().load_state_dict(state["loader"])


def tokens_of(batch: dict[str, torch.Tensor]) -> torch.Tensor:
    return batch["tokens"]


def get_dataloaders(
    fabric: Fabric, data: Tokens, tokenizer: None, train: TrainArgs, block_size: int
) -> tuple[LatentLoader, LatentLoader]:
    def blocks(path: str) -> LatentDataset:
        return LatentDataset(Source(path, block_size=block_size + 1, fields={"tokens": Field(cast="int64")}))

    accumulate, left_over = divmod(train.global_batch_size, train.micro_batch_size * fabric.world_size)
    if left_over:  # litgpt would round the global batch down
        raise ValueError(
            f"A global batch of {train.global_batch_size} does not divide into micro-batches of "
            f"{train.micro_batch_size} on {fabric.world_size} rank(s). Change train.micro_batch_size."
        )
    options = {"batch_size": train.micro_batch_size, "batch_transforms": [tokens_of]}
    loader = TrainingLoader(blocks(data.train), accumulate=accumulate, **options)
    loader.step_tokens = train.global_batch_size * block_size
    loader.last_step = train.max_tokens // loader.step_tokens
    return loader, LatentLoader(blocks(data.val), mode="eval", **options)


def fit(*, fabric: Fabric, state: dict[str, Any], train: TrainArgs, **others: Any) -> None:
    state["train_dataloader"].check_ranks(step=state["step_count"])
    # litgpt saves how many batches one rank has had, which is another number on another layout.
    state["iter_num"] = state["step_count"] * train.gradient_accumulation_iters(fabric.world_size)
    litgpt_fit(fabric=fabric, state=state, train=train, **others)


if __name__ == "__main__":
    # litgpt has no hooks, and tells a DataModule neither the global batch size nor the step.
    pretrain.get_dataloaders = get_dataloaders
    pretrain.fit = fit
    CLI(pretrain.setup)
