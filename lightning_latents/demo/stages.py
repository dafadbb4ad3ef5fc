"""The demo's stages, in order."""

import logging
import shlex
import shutil
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import yaml

from lightning_latents.demo.digits import CHANNELS, CREDIT, Autoencoder, digits, precompute
from lightning_latents.demo.flow import NULL_LABEL, Flow
from lightning_latents.demo.ledger import Count, count, read_ledger
from lightning_latents.demo.picture import read_as, save_grid
from lightning_latents.demo.processes import run_command
from lightning_latents.errors import LatentsError
from lightning_latents.transforms import Normalize

_BATCH_SIZE = 128
_MARKER = ".lightning-latents-demo"
_OUTPUTS = ["latents", "checkpoints", "killed", "resumed", "digits.png"]


@dataclass(frozen=True)
class Script:
    """An epoch has 15 steps. The kill and the checkpoint before it fall inside one, and the last step is saved."""

    autoencoder_steps: int
    epochs: int
    checkpoint_every: int
    kill_at: int

    @property
    def checkpoint_step(self) -> int:
        return self.kill_at - self.kill_at % self.checkpoint_every


FULL = Script(autoencoder_steps=2000, epochs=120, checkpoint_every=200, kill_at=403)
QUICK = Script(autoencoder_steps=200, epochs=4, checkpoint_every=10, kill_at=23)


def run(output: Path, schedule: Script) -> int:
    """Returns the exit status: 1 if the resume was not exact."""
    prepare(output)
    torch.manual_seed(0)
    torch.set_num_threads(1)
    images, labels = digits()
    steps_per_epoch = -(-len(images) // _BATCH_SIZE)
    steps = steps_per_epoch * schedule.epochs
    print(f"Data: {CREDIT}.")

    with _stage(f"1. Encode {len(images):,} digits into {output / 'latents'}"):
        autoencoder = Autoencoder()
        autoencoder.learn(images, schedule.autoencoder_steps)
        precompute(autoencoder.requires_grad_(False), images, labels, output / "latents")
        means = autoencoder.encoder(images)[:, :CHANNELS]
        normalize = Normalize("latent", mean=means.mean(0), std=means.std(0))
        config = fit_config(normalize, schedule, steps)
        (output / "fit.yaml").write_text(yaml.safe_dump(config, sort_keys=False))

    with _stage("2. Train on 2 ranks with 2 workers each, and kill the run"):
        waiting = [output / "killed" / f"rank{rank}.waiting" for rank in range(2)]
        layout = ["--trainer.devices=2", "--trainer.strategy=ddp", "--data.num_workers=2"]
        command = _fit(*layout, "--data.persistent_workers=true", *_ledger("killed", f"wait_at={schedule.kill_at}"))
        run_command(command, output / "killed.log", kill_when=lambda: all(path.exists() for path in waiting))
        epoch, step = divmod(schedule.kill_at, steps_per_epoch)
        print(f"   SIGKILL after step {schedule.kill_at}: {step} of {steps_per_epoch} steps into epoch {epoch}")

    with _stage("3. Resume on 1 rank with no workers"):
        checkpoint = f"checkpoints/step={schedule.checkpoint_step}.ckpt"
        layout = ["--trainer.devices=1", "--data.num_workers=0"]
        run_command(_fit(*layout, f"--ckpt_path={checkpoint}", *_ledger("resumed")), output / "resumed.log")

    with _stage(f"4. Generate {output / 'digits.png'}"):
        flow = Flow().requires_grad_(False)
        flow.load_state_dict(torch.load(output / f"checkpoints/step={steps}.ckpt", weights_only=True)["state_dict"])
        asked = torch.arange(10).repeat(8)
        generated = autoencoder.decode(normalize.inverse(flow.generate(asked)))
        save_grid(generated, output / "digits.png")
        right = int((read_as(generated, images, labels) == asked).sum())
        print(f"   The nearest real images read {right} of the {len(asked)} as the digit that was asked for")

    killed, resumed = read_ledger(output / "killed"), read_ledger(output / "resumed")
    sizes = {"checkpoint_step": schedule.checkpoint_step, "rows": len(images), "epochs": schedule.epochs}
    print(f"\nEvery row is due once in each epoch: {len(images):,} x {schedule.epochs}.")
    return report(count(killed, resumed, **sizes))


def report(result: Count) -> int:
    print(
        f"The kill undid the {result.undone_steps} steps after the checkpoint. "
        f"The resumed run did {result.redone_steps} of them again on the same rows.\n"
        f"rows in the final model: {result.received:,}\nrows repeated: {result.repeated:,}\nrows lost: {result.lost:,}"
    )
    return 0 if result.is_exact else 1


def prepare(output: Path) -> None:
    """Remove what an earlier demo left, and nothing else."""
    if output.exists() and not (output / _MARKER).exists() and (not output.is_dir() or any(output.iterdir())):
        raise LatentsError(f"{output} holds something that the demo did not write. Give another --output.")
    try:
        output.mkdir(parents=True, exist_ok=True)
        (output / _MARKER).touch()
        for path in (output / name for name in _OUTPUTS):
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)
    except OSError as error:
        raise LatentsError(f"Cannot write to {output}: {error}. Give another --output.") from error


def fit_config(normalize: Normalize, schedule: Script, steps: int) -> dict[str, Any]:
    """Its paths are relative to the output folder."""
    transforms = "lightning_latents.transforms"
    saving = {"dirpath": "checkpoints", "filename": "{step}", "save_top_k": -1}
    return {
        "seed_everything": 0,
        "model": _object("lightning_latents.demo.flow.Flow", steps=steps),
        "data": {
            "train": "latents",
            "global_batch_size": _BATCH_SIZE,
            "drop_last": False,
            "metadata": True,
            "batch_transforms": [
                _object(f"{transforms}.SamplePosterior", field="latent", spread="logvar"),
                _object(f"{transforms}.Normalize", field="latent", mean=normalize.mean, std=normalize.std),
                _object(f"{transforms}.DropCondition", fields="label", p=0.1, value=NULL_LABEL),
            ],
        },
        "trainer": {
            "accelerator": "cpu",
            "max_epochs": schedule.epochs,
            "logger": False,
            "enable_progress_bar": False,
            # Inside a SLURM job, Lightning would otherwise wait for srun to start the second rank.
            "plugins": [_object("lightning.pytorch.plugins.environments.LightningEnvironment")],
            "callbacks": [_object("ModelCheckpoint", **saving, every_n_train_steps=schedule.checkpoint_every)],
        },
    }


def _object(class_path: str, **arguments: Any) -> dict[str, Any]:
    return {"class_path": class_path, "init_args": arguments}


def _fit(*arguments: str) -> list[str]:
    command = ["fit", "--config=fit.yaml", *arguments]
    print(f"   lightning-latents {shlex.join(command)}", flush=True)
    return [sys.executable, "-m", "lightning_latents", *command]


def _ledger(folder: str, *settings: str) -> list[str]:
    arguments = [f"--trainer.callbacks.{setting}" for setting in (f"folder={folder}", *settings)]
    return ["--trainer.callbacks+=lightning_latents.demo.ledger.Ledger", *arguments]


@contextmanager
def _stage(title: str) -> Iterator[None]:
    """Lightning's advice on hardware is kept out of the demo's own output."""
    print(f"\n{title}", flush=True)
    started = time.monotonic()
    logging.disable(logging.INFO)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="lightning[.]")
            yield
    finally:
        logging.disable(logging.NOTSET)
    print(f"   {time.monotonic() - started:.0f} s", flush=True)
