"""One rank's part in one run of `PrecomputeLatents`: load, encode and store its batches."""

import math
import signal
import time
from collections import deque
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from lightning_latents.errors import LatentsError, SkipRow
from lightning_latents.trainer.internals import PredictStep
from lightning_latents.trainer.precompute.batches import Batches, ListedBatches
from lightning_latents.trainer.precompute.inputs import Input, Loaded
from lightning_latents.writing.columns import Columns, to_columns
from lightning_latents.writing.folder import OutputFolder, check_same_fields
from lightning_latents.writing.piles import PileWriter, sorted_batches
from lightning_latents.writing.records import Progress
from lightning_latents.writing.shards import ShardWriter

# Left alone for hours, a fast rank would get so far ahead that its wait at the end timed out.
_BATCHES_BETWEEN_MEETINGS = 100
_LONGEST_REASON = 300


@dataclass(frozen=True)
class Rules:
    """The arguments of `PrecomputeLatents` that say how rows are stored."""

    shard_size: int
    save_interval: float
    allow_nonfinite: bool
    skip_nonfinite: bool
    max_skipped: float

    def allows(self, skipped: int, rows: int) -> bool:
        return skipped <= math.ceil(round(self.max_skipped * rows, 6))

    def check_skipped(self, skipped: Mapping[int, str], rows: int) -> None:
        if not self.allows(len(skipped), rows):
            raise LatentsError(
                f"{len(skipped):,} of {rows:,} rows were skipped, more than max_skipped={self.max_skipped:g} allows: "
                f"{list_skipped(skipped)}. Mend them and run it again, which tries them anew, or raise max_skipped."
            )


def list_skipped(skipped: Mapping[int, str]) -> str:
    listed = [f"row {row} ({skipped[row]})" for row in sorted(skipped)[:3]]
    return ", ".join(listed) + (", ..." if len(skipped) > 3 else "")


class Work:
    """The prediction loop iterates this. It is no `DataLoader`, so Lightning does not shard it again."""

    def __init__(
        self,
        trainer: Any,
        source: Input,
        batches: Batches | ListedBatches,
        folder: OutputFolder,
        progress: Progress,
        rules: Rules,
    ) -> None:
        self.source = source
        self.start = progress.start
        self.is_in_order = isinstance(batches, Batches)
        self.count_on_every_rank = 0
        self._trainer = trainer
        self._batches = batches
        self._folder = folder
        self._rules = rules
        writer_class = ShardWriter if self.is_in_order else PileWriter
        self._writer = writer_class(folder, progress.fields, rules.shard_size)
        self._skipped = progress.skipped  # by earlier runs, and by this rank
        self._handed_out: deque[Loaded] = deque()
        self._saved_at = time.monotonic()
        self._step = PredictStep(trainer)

    @property
    def count(self) -> int:
        return len(self._batches)

    def __len__(self) -> int:
        """Lightning refuses a rank with no batches, and would skip its hooks. It accepts one that ends early."""
        return max(self.count, 1)

    def __iter__(self) -> Iterator[Any]:
        if not self.count:
            return
        for number, loaded in enumerate(self.source.load(self._batches, self._trainer.global_rank)):
            if number % _BATCHES_BETWEEN_MEETINGS == 1 and number < self.count_on_every_rank:
                self._meet()
            if loaded.rows:
                self._handed_out.append(loaded._replace(batch=None))
                yield loaded.batch
            else:
                self._store({}, [], loaded.skipped)

    def take(self, outputs: Any) -> None:
        """Store what `predict_step` gave for the batch that was handed out."""
        _, rows, skipped = self._handed_out.popleft()
        if not isinstance(outputs, SkipRow):
            self._store(self._columns(outputs, rows), rows, skipped)
        elif len(rows) == 1:
            self._store({}, [], {**skipped, rows[0]: str(outputs)})
        else:
            with closing(self.encode_alone(sorted(rows))) as alone:  # the model does not say which row it means
                for row in sorted([*rows, *skipped]):
                    columns = skipped[row] if row in skipped else next(alone)
                    if isinstance(columns, str):
                        self._store({}, [], {row: columns})
                    else:
                        self._store(columns, [row], {})

    def encode_alone(self, rows: list[int]) -> Generator[Columns | str, None, None]:
        """What the model makes of each row in a batch of its own, or why it is skipped.

        Store each before asking for the next: it may settle the fields, and the model may reuse its memory.
        """
        for loaded in self.source.load([[row] for row in rows], self._trainer.global_rank, are_few=True):
            yield from loaded.skipped.values()
            if loaded.rows:
                outputs = self._step.run(loaded.batch)
                yield str(outputs) if isinstance(outputs, SkipRow) else self._columns(outputs, loaded.rows)

    def sort(self, progress: Progress) -> None:
        """Put this rank's share of the piled rows into shards."""
        trainer = self._trainer
        runs = Batches(progress.gaps(self.source.rows), 1).share(trainer.global_rank, trainer.world_size).runs
        self._writer = ShardWriter(self._folder, progress.fields, self._rules.shard_size)
        for batch in sorted_batches(self._folder, progress, runs, max(self._rules.shard_size // 4, 1)):
            self._writer.add(*batch)
            self._heed_sigterm()
        self._writer.close()

    def close(self) -> None:
        """Store what is in memory."""
        self._step.undo()
        self._writer.close()

    def _columns(self, outputs: Any, rows: list[int]) -> Columns:
        if isinstance(outputs, torch.Tensor | np.ndarray):
            outputs = {"latent": outputs}
        if not isinstance(outputs, Mapping):
            raise LatentsError(
                f"predict_step returned a {type(outputs).__name__} at row {rows[0]}. Return a dict of fields."
            )
        try:
            allow_nonfinite = self._rules.allow_nonfinite or self._rules.skip_nonfinite
            return to_columns(outputs, self._writer.fields, rows, allow_nonfinite)
        except LatentsError as error:
            if "allow_nonfinite" not in str(error):
                raise
            raise LatentsError(f"{error} To leave such rows out, set skip_nonfinite=True.") from None

    def _store(self, columns: Columns, rows: list[int], skipped: Mapping[int, str]) -> None:
        skipped = {row: reason[:_LONGEST_REASON] or "SkipRow" for row, reason in skipped.items()}
        if self._rules.skip_nonfinite:
            for name, column in columns.items():
                skipped |= {rows[place]: f"{name!r} holds NaN or infinity" for place in column.nonfinite()}
        self._writer.add(columns, rows, skipped)
        self._skipped |= skipped
        self._rules.check_skipped(self._skipped, self.source.rows - self.start)
        if time.monotonic() - self._saved_at >= self._rules.save_interval:
            self._writer.cut()
            self._saved_at = time.monotonic()
        self._heed_sigterm()

    def _heed_sigterm(self) -> None:
        if self._trainer.received_sigterm:  # Lightning notes it, but would go on predicting
            raise SystemExit(128 + signal.SIGTERM)

    def _meet(self) -> None:
        trainer = self._trainer
        fields = self._writer.fields
        check_same_fields(fields, f"rank {trainer.global_rank}", trainer.strategy.broadcast(fields), "rank 0")
        trainer.strategy.barrier()
