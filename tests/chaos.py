"""`make chaos`: SIGKILL a real DDP run at seeded random moments, and resume it each time on a random layout."""

import argparse
import logging
import os
import random
import sys
import tempfile
import time
import warnings
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_latents import Buckets, LatentDataModule
from tests.support.data import numbered
from tests.support.ranks import launch, run_ranks
from tests.support.sequences import PACK, random_lengths, sequences
from tests.trainer.judge import At, Judge, fit

SOURCE_ROWS, GLOBAL_BATCH_SIZE = (301, 96), 24
ROWS = sum(SOURCE_ROWS)


@dataclass(frozen=True)
class Run:
    write: Callable  # makes a source from a folder, its number of rows and its first id
    options: dict


def uneven(folder, rows, first):
    sequences(folder, random_lengths(rows, seed=first), first)


RUNS = {
    "plain": Run(numbered, {}),
    "packed": Run(uneven, {"pack": PACK, "loss_weight": "labels"}),
    "buckets": Run(uneven, {"bucket_by": Buckets("tokens", edges=[8, 16, 40], sizes={40: 10}, budget=256)}),
}


@dataclass(frozen=True)
class Shape:
    nodes: int = 1
    ranks_per_node: int = 1
    accumulate: int = 1
    workers: int = 0
    save_every: int = 0

    @classmethod
    def draw(cls, rng):
        nodes, per_node = rng.choice([(1, 2), (1, 3), (1, 4), (2, 1), (2, 2), (3, 1)])
        return cls(nodes, per_node, rng.choice([1, 2]), rng.choice([0, 1, 2]), rng.randint(1, 5))


def train(folder, run, shape, checkpoint, epochs):
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    os.chdir(folder)
    sources = [f"source{number}" for number in range(len(SOURCE_ROWS))]
    options = {"global_batch_size": GLOBAL_BATCH_SIZE, "drop_last": False, "metadata": True}
    data = LatentDataModule(sources, val="val", num_workers=shape.workers, **options | RUNS[run].options)
    callbacks = [At(1, lambda _: Path("training").touch(), ["on_train_batch_start"])]
    if shape.save_every:
        callbacks.append(ModelCheckpoint("saved", "{step:06}", every_n_train_steps=shape.save_every, save_top_k=-1))
    flags = {"devices": shape.ranks_per_node, "num_nodes": shape.nodes, "accumulate_grad_batches": shape.accumulate}
    model = fit(
        data, *callbacks, model=Judge(ROWS), ckpt=checkpoint, max_epochs=epochs, val_check_interval=0.5, **flags
    )
    return [event[1:] for event in model.history if event[0] == "step"]


def newest_checkpoint(folder):
    """A kill may cut a checkpoint short. Such a file does not load, and the one before it is used."""
    for path in sorted((folder / "saved").glob("*.ckpt"), reverse=True):
        try:
            return str(path), torch.load(path)
        except (RuntimeError, EOFError, OSError):
            path.unlink()
    return None, {"global_step": 0, "epoch": 0}


def run_until_killed(folder, run, shape, rng):
    """The clock starts with the first batch. The kill takes all ranks, or one, whose peers then fail."""
    world_size, delay = shape.nodes * shape.ranks_per_node, rng.uniform(0, 2.5)
    victims = rng.choice([range(world_size), [rng.randrange(world_size)]])

    def kill(processes):
        deadline = time.monotonic() + 120
        while not (folder / "training").exists() and time.monotonic() < deadline:
            time.sleep(0.005)
        time.sleep(delay)
        for rank in victims:
            processes[rank].kill()

    outcomes = launch(
        train, world_size, folder, run, shape, newest_checkpoint(folder)[0], -1, nodes=shape.nodes, meanwhile=kill
    )
    assert (folder / "training").exists() and any(outcome.exit_code == -9 for outcome in outcomes), outcomes
    (folder / "training").unlink()
    return f"killed {len(victims)} rank(s) after {delay:.2f} s"


def has_faults(run, kills, rng):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        RUNS[run].write(folder / "val", 30, 0)
        for number, rows in enumerate(SOURCE_ROWS):
            RUNS[run].write(folder / f"source{number}", rows, sum(SOURCE_ROWS[:number]))
        for kill in range(1, kills + 1):
            shape = Shape.draw(rng)
            what = run_until_killed(folder, run, shape, rng)
            print(
                f"{kill:2}. {shape}: {what}; saved up to step {newest_checkpoint(folder)[1]['global_step']}", flush=True
            )
        path, checkpoint = newest_checkpoint(folder)
        epochs = checkpoint["epoch"] + 2
        steps = run_ranks(train, 2, folder, run, Shape(1, 2), path, epochs)[0]
        (unstopped,) = run_ranks(train, 1, folder, run, Shape(), None, epochs)

    trained = Counter((epoch, row) for epoch, rows, _ in steps for row in rows)
    due = Counter((epoch, row) for epoch in range(epochs) for row in range(ROWS))
    repeated, lost = (trained - due).total(), (due - trained).total()
    differing = sum(step != other for step, other in zip(steps, unstopped, strict=False)) + abs(
        len(steps) - len(unstopped)
    )
    print(
        f"{run}: {kills} kills, {epochs} epochs, {len(steps)} steps: {repeated} rows repeated, {lost} lost. "
        f"{differing} steps differ from an unstopped run in their rows or learning rate."
    )
    return bool(repeated or lost or differing)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", nargs="+", choices=list(RUNS), default=list(RUNS))
    parser.add_argument("--kills", type=int, default=20, help="in each run")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    failed = [run for run in args.runs if has_faults(run, args.kills, random.Random(args.seed))]
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
