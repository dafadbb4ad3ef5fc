"""`make test-huggingface`. The example runs on gloo ranks, with 3 rows a batch and 12 a step."""

import json
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

from lightning_latents import LatentWriter
from tests.support.examples import printed_steps, run_here, unstopped_steps
from tests.support.ranks import PRELOADED, launch, run_ranks

PRELOADED.append("transformers.trainer")


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    run_here("toy.py", "toy")


def example(data, steps, changes=None):
    """What it prints on this rank, with these changes to its `TrainingArguments`."""
    original = transformers.TrainingArguments.__init__
    transformers.TrainingArguments.__init__ = lambda *args, **given: original(*args, **given | (changes or {}))
    with redirect_stdout(StringIO()) as output:
        run_here("huggingface_trainer.py", data, "saved", f"--steps={steps}")
    return output.getvalue()


def steps_on(ranks, steps, changes=None):
    return printed_steps("".join(run_ranks(example, ranks, "toy", steps, changes)))


def errors_on(ranks, steps, changes=None):
    return [outcome.error or "" for outcome in launch(example, ranks, "toy", steps, changes)]


def test_it_resumes_mid_epoch_and_at_an_epochs_end_on_other_ranks():
    for ranks, start, stop in ((2, 0, 5), (1, 5, 11), (2, 11, 16), (1, 16, 26)):
        assert steps_on(ranks, stop) == unstopped_steps("toy", start, stop)


def test_evaluation_counts_each_row_once_where_the_rows_do_not_divide():
    rows = torch.randn(23, 17, generator=torch.Generator().manual_seed(0))
    latents, targets = rows[:, :16], rows[:, 16:]
    with LatentWriter("uneven") as writer:
        writer.write({"latent": latents, "target": targets})

    run_ranks(example, 2, "uneven", 1)

    weights = load_file("saved/checkpoint-1/model.safetensors")
    outputs = torch.nn.functional.linear(latents, weights["network.weight"], weights["network.bias"])
    metrics = json.loads(Path("saved/eval_results.json").read_text())
    assert metrics["eval_rows"] == 23
    assert metrics["eval_mse"] == pytest.approx(((outputs - targets) ** 2).mean().item(), rel=1e-5)


def test_resumes_that_would_drift_are_errors():
    steps_on(1, 5)

    for error in errors_on(2, 20, {"per_device_train_batch_size": 4}):
        assert "Keep the global batch size at 12. It is now 8." in error

    (error,) = errors_on(1, 20, {"ignore_data_skip": False})
    assert "ignore_data_skip=True" in error.splitlines()[-1]

    file = Path("saved/checkpoint-5/trainer_state.json")
    state = json.loads(file.read_text())
    del state["stateful_callbacks"]["data"]
    file.write_text(json.dumps(state))
    (error,) = errors_on(1, 20)
    assert "The loop has done 5 step(s), but the loader has handed out 0" in error
