"""`make test-litgpt`. The example runs through litgpt's command line, with DDP on gloo in place of FSDP on GPUs."""

from itertools import islice
from pathlib import Path

import lightning
import numpy as np
import pytest
import torch
from litgpt import GPT
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_post_hook

from lightning_latents import LatentDataset, LatentLoader, Source
from tests.support.examples import EXAMPLES, run_here
from tests.support.ranks import PRELOADED, launch, run_ranks

PRELOADED.append("litgpt.pretrain")

BLOCK = 9  # a row's 8 inputs and the last one's target
STEP_TOKENS = 12 * 8
FINAL = "--resume=runs/litgpt/final/lit_model.pth"


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")
    Path("runs").mkdir()
    np.arange(100 * BLOCK, dtype=np.uint16).tofile("runs/tokens.bin")


def example(*flags):
    """The rows that the model was given on this rank, and the learning rate, for each optimizer step."""
    steps, rows = [], []

    def note_rows(module, inputs):
        if isinstance(module, GPT) and module.training and not inputs[0].is_meta:
            rows.extend((inputs[0][:, 0] // BLOCK).tolist())

    def note_step(optimizer, *_):
        steps.append((rows.copy(), optimizer.param_groups[0]["lr"]))
        rows.clear()

    register_module_forward_pre_hook(note_rows)
    register_optimizer_step_post_hook(note_step)
    fabric_class = lightning.Fabric
    lightning.Fabric = lambda **given: fabric_class(**given | {"accelerator": "cpu", "strategy": "ddp"})
    run_here("litgpt_pretrain.py", "--config", EXAMPLES / "litgpt_pretrain.yaml", *flags)
    assert not rows, "litgpt ran batches that no optimizer step took."
    return steps


def rows_and_rates(ranks, *flags):
    by_step = list(zip(*run_ranks(example, ranks, f"--devices={ranks}", *flags), strict=True))
    return [sorted(row for rows, _ in step for row in rows) for step in by_step], [step[0][1] for step in by_step]


def errors_on(ranks, *flags):
    return [outcome.error or "" for outcome in launch(example, ranks, f"--devices={ranks}", *flags)]


def until(step):
    return f"--train.max_tokens={step * STEP_TOKENS}"


def unstopped_rows(start, stop):
    loader = LatentLoader(LatentDataset(Source("runs/tokens.bin", block_size=BLOCK)), batch_size=12, metadata=True)
    steps = (sorted(batch["_row"].tolist()) for _ in range(stop) for batch in loader)
    return list(islice(steps, start, stop))


def test_final_checkpoints_resume_mid_epoch_and_at_an_epochs_end_on_other_layouts():
    # A step has 2, 4, 1 and 3 batches in turn. With 1, a batch that is fetched in vain would be a whole step.
    for ranks, micro_batch, start, stop in ((2, 3, 0, 5), (1, 3, 5, 11), (2, 6, 11, 16), (1, 4, 16, 20)):
        resume = [FINAL] if start else []
        rows, _ = rows_and_rates(ranks, f"--train.micro_batch_size={micro_batch}", until(stop), *resume)
        assert rows == unstopped_rows(start, stop)

    assert rows_and_rates(1, until(20), FINAL) == ([], [])


def test_the_learning_rate_carries_on_from_a_periodic_checkpoint_on_other_ranks():
    rows_and_rates(2, "--out_dir=first")
    rows, rates = rows_and_rates(1, "--out_dir=second", "--resume=first/step-00000004/lit_model.pth")
    _, unstopped_rates = rows_and_rates(1, "--out_dir=third")
    assert rows == unstopped_rows(4, 20)
    assert rates == unstopped_rates[4:]


def test_runs_that_would_drift_are_errors():
    for error in errors_on(2, "--train.micro_batch_size=4"):
        assert "A global batch of 12 does not divide into micro-batches of 4 on 2 rank(s)" in error

    rows_and_rates(1, until(5))
    (error,) = errors_on(1, FINAL, "--train.global_batch_size=6")
    assert "Keep the tokens of a step at 96. They are now 48." in error

    checkpoint = torch.load("runs/litgpt/final/lit_model.pth", weights_only=True)
    torch.save(checkpoint | {"step_count": 4}, "behind.pth")
    (error,) = errors_on(1, "--resume=behind.pth")
    assert "The loop has done 4 step(s), but the loader has handed out 5" in error
