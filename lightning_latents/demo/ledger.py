"""Write down the rows that the model receives, and count those that were repeated or lost."""

import json
import time
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from lightning_latents.errors import LatentsError

_LONGEST_WAIT = 120


class Ledger(Callback):
    """Append a line to `rank<N>.jsonl` for each step, with the stored `number` of each row that the model got.

    Args:
        folder: Where the files go.
        wait_at: Stand still after this many steps, so that the kill falls in the same place on any machine.
    """

    def __init__(self, folder: str, wait_at: int | None = None) -> None:
        self._folder, self._wait_at = Path(folder), wait_at

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        line = {"step": trainer.global_step, "epoch": trainer.current_epoch, "rows": batch["number"].tolist()}
        with open(self._folder / f"rank{trainer.global_rank}.jsonl", "a") as file:
            file.write(json.dumps(line) + "\n")
        if trainer.global_step == self._wait_at:
            (self._folder / f"rank{trainer.global_rank}.waiting").touch()
            time.sleep(_LONGEST_WAIT)
            raise LatentsError(f"Nothing killed this run within {_LONGEST_WAIT} s of step {self._wait_at}.")


@dataclass(frozen=True)
class Entry:
    """One rank's part of a step. Steps count from 1."""

    step: int
    epoch: int
    rows: list[int]


@dataclass(frozen=True)
class Count:
    """How many rows a run received, repeated and lost, and how many of its steps were undone."""

    received: int
    repeated: int
    lost: int
    undone_steps: int  # trained after the checkpoint, so their updates died with the process
    redone_steps: int  # those of them that the resumed run trained on the same rows

    @property
    def is_exact(self) -> bool:
        return self.repeated == self.lost == 0 and self.undone_steps == self.redone_steps


def read_ledger(folder: Path) -> list[Entry]:
    return [Entry(**json.loads(line)) for file in folder.glob("rank*.jsonl") for line in file.read_text().splitlines()]


def count(killed: list[Entry], resumed: list[Entry], *, checkpoint_step: int, rows: int, epochs: int) -> Count:
    """Compare what went into the final weights with every row once in every epoch."""
    kept = [entry for entry in killed if entry.step <= checkpoint_step] + resumed
    received = Counter((entry.epoch, row) for entry in kept for row in entry.rows)
    wanted = Counter((epoch, row) for epoch in range(epochs) for row in range(rows))
    undone = {entry.step for entry in killed if entry.step > checkpoint_step}
    redone = [step for step in undone if _rows_of(killed, step) == _rows_of(resumed, step)]
    return Count(received.total(), (received - wanted).total(), (wanted - received).total(), len(undone), len(redone))


def _rows_of(entries: Iterable[Entry], step: int) -> list[int]:
    return sorted(row for entry in entries if entry.step == step for row in entry.rows)
