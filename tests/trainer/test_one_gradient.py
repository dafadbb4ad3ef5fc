"""With `_loss_weight`, a run on uneven rows ends with the same weights on any ranks, and across a resume."""

import logging
import warnings

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_latents import Buckets, Field, LatentDataModule, LatentsError, Pack, Pad, Source
from tests.support.ranks import run_ranks
from tests.support.sequences import PACK, random_lengths, sequences
from tests.trainer.judge import QUIET

VOCABULARY = 17
CUT, EPOCHS = 3, 2
PADDED = {"tokens": Field(pad="bucket"), "labels": Field(pad=Pad("bucket", value=-100))}
RUNS = {
    "packed": (None, {"pack": PACK, "global_batch_size": 12}),
    "budgeted": (PADDED, {"bucket_by": Buckets("tokens", edges=[6, 16, 40], budget=280), "global_batch_size": 19}),
}


class Bigrams(pl.LightningModule):
    def __init__(self, is_weighted):
        super().__init__()
        self.is_weighted = is_weighted
        self.logits = torch.nn.Parameter(torch.zeros(VOCABULARY, VOCABULARY, dtype=torch.float64))

    def training_step(self, batch):
        labels = batch["labels"].flatten()
        targets = torch.where(labels < 0, labels, labels // 7 % VOCABULARY)
        loss = torch.nn.functional.cross_entropy(self.logits[batch["tokens"].flatten() % VOCABULARY], targets)
        return loss * batch["_loss_weight"] if self.is_weighted else loss

    validation_step = training_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=5, momentum=0.9)


def data_module(folder, run, **changes):
    fields, options = RUNS[run]
    source = Source(folder / "rows", fields=fields)
    return LatentDataModule(source, val_fraction=0.1, loss_weight="labels", drop_last=False, **options | changes)


def trained(folder, run, ranks, accumulate, checkpoint=None, is_weighted=True):
    model = Bigrams(is_weighted)
    saved = folder / f"{run}-{ranks}-{accumulate}-{is_weighted}-{bool(checkpoint)}"
    callback = ModelCheckpoint(saved, "{step}", every_n_train_steps=CUT, save_top_k=-1)
    flags = {"devices": ranks, "accumulate_grad_batches": accumulate, "max_epochs": EPOCHS, "callbacks": callback}
    pl.Trainer(**QUIET | flags | {"enable_checkpointing": True}).fit(
        model, data_module(folder, run), ckpt_path=checkpoint
    )
    return model.logits.tolist()


def all_cases(folder, ranks, earlier_ranks):
    """For each run: fresh, with accumulation, resumed from another layout, and without the weight."""
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    return {
        run: [
            trained(folder, run, ranks, 1),
            trained(folder, run, ranks, 2),
            trained(folder, run, ranks, 1, folder / f"{run}-{earlier_ranks}-2-True-False" / f"step={CUT}.ckpt"),
            trained(folder, run, ranks, 2, is_weighted=False),
        ]
        for run in RUNS
    }


@pytest.mark.slow
def test_the_weights_are_the_same_on_one_two_and_three_ranks(tmp_path):
    sequences(tmp_path / "rows", [length + 3 for length in random_lengths(200, longest=37)])
    results = [run_ranks(all_cases, ranks, tmp_path, ranks, max(ranks - 1, 1), timeout=300)[0] for ranks in (1, 2, 3)]
    for run in RUNS:
        expected = torch.tensor(results[0][run][0])
        assert expected.abs().max() > 0.5
        for *weighted, unweighted in (torch.tensor(result[run]) for result in results):
            for weights in weighted:
                torch.testing.assert_close(weights, expected, rtol=0, atol=1e-5)
            assert (unweighted - expected).abs().max() > 0.01


def set_up_with_own_settings(folder, changes):
    trainer = pl.Trainer(**QUIET, devices=2, max_steps=1)
    with pytest.raises(LatentsError, match="The ranks disagree") as refusal:
        trainer.fit(Bigrams(True), data_module(folder, "packed", **changes if trainer.global_rank else {}))
    return str(refusal.value)


@pytest.mark.slow
def test_ranks_with_other_packs_stop_together(tmp_path):
    sequences(tmp_path / "rows", random_lengths(130))
    changes = {"pack": Pack(PACK.fields, 30, truncate=True)}
    for message in run_ranks(set_up_with_own_settings, 2, tmp_path, changes):
        assert "length 48 on rank 0; length 30 on rank 1" in message
        assert "lengths of the packed rows" in message
