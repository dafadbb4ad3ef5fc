"""All of `PrecomputeLatents` but its base class, so that both of Lightning's import names share it."""

import signal
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch

from lightning_latents.config.source import PathArgument
from lightning_latents.config.values import byte_count, flag, number
from lightning_latents.errors import LatentsError, warn
from lightning_latents.formats.latents.manifest import Fields
from lightning_latents.loading.log import logger
from lightning_latents.trainer.internals import LoaderSwap
from lightning_latents.trainer.precompute.inputs import Batches, Input, RankInput
from lightning_latents.writing.folder import OutputFolder, check_same_fields
from lightning_latents.writing.shards import DEFAULT_SHARD_SIZE, ShardWriter

T = TypeVar("T")

# Left alone for hours, a fast rank would get so far ahead that its wait at the end timed out.
_BATCHES_BETWEEN_MEETINGS = 100
# By name, so that the classes of `pytorch_lightning` count too.
_SHARDED_STRATEGIES = {"FSDPStrategy", "DeepSpeedStrategy", "ModelParallelStrategy"}


@dataclass(frozen=True)
class _Job:
    """What is left to encode. Rank 0 finds that out, and tells the others."""

    rows: int
    batch_size: int
    missing: list[range] | None  # None when the folder is already finished
    fields: Fields | None = None


@dataclass
class _Work:
    """One rank's part in one run."""

    rows: int
    shards: ShardWriter
    batches: Iterator[list[int]]  # the rows of each batch that is still to come
    count: int  # of all its batches
    saved_at: float
    count_on_every_rank: int = 0


class PrecomputeHooks:
    """Store the output of `predict_step`, a row for each row of the dataset, in the dataset's order."""

    def __init__(
        self,
        path: PathArgument,
        *,
        provenance: Mapping[str, str | Any] | None = None,  # `str` keeps jsonargparse from reading "007" as 7
        shard_size: int | str = DEFAULT_SHARD_SIZE,
        save_interval: float = 600.0,
        allow_nonfinite: bool = False,
        overwrite: bool = False,
    ) -> None:
        """Nothing is written before `Trainer.predict`, which then returns None.

        `predict_step` returns a batch as `LatentWriter.write` takes it, or a lone tensor for the field "latent". A
        rerun loads and encodes only the rows that are missing, on any number of ranks.

        Args:
            path: The folder to write, which all nodes must share.
            provenance: What made the rows (encoder, revision, scale), as JSON values. A rerun must give the same.
            shard_size: The most data in a shard: bytes, or a size such as "1GB". A rank holds up to three in memory.
            save_interval: Seconds after which a shard is stored though it is not full. It bounds what a kill loses.
            allow_nonfinite: Store NaN and infinity, which are refused by default.
            overwrite: Start afresh, whatever an earlier run stored. Other files are left alone.
        """
        self._folder = OutputFolder(path, provenance)
        self._shard_size = byte_count("shard_size", shard_size)
        self._save_interval = number("save_interval", save_interval, zero=True)
        self._allow_nonfinite = flag("allow_nonfinite", allow_nonfinite)
        self._overwrite = flag("overwrite", overwrite)
        self._swap: LoaderSwap | None = None
        self._work: _Work | None = None

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage != "predict":
            return
        strategy_names = {kind.__name__ for kind in type(trainer.strategy).__mro__}
        if trainer.world_size > 1 and strategy_names & _SHARDED_STRATEGIES:
            raise LatentsError(
                f"PrecomputeLatents gives ranks uneven numbers of batches, on which {type(trainer.strategy).__name__} "
                'would hang. Use strategy="ddp".'
            )
        self._swap = LoaderSwap(trainer, lambda loaders: self._begin(trainer, Input(loaders)))

    def on_predict_start(self, trainer: Any, pl_module: Any) -> None:
        if self._work:
            count = min(self._work.count, int(trainer.num_predict_batches[0]))
            least = trainer.strategy.reduce(torch.tensor(count, device=pl_module.device), reduce_op="min")
            self._work.count_on_every_rank = int(least)

    def on_predict_batch_end(
        self,
        trainer: Any,
        pl_module: Any,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        work = self._work
        assert work is not None
        rows = next(work.batches)
        if isinstance(outputs, torch.Tensor | np.ndarray):
            outputs = {"latent": outputs}
        if not isinstance(outputs, Mapping):
            raise LatentsError(
                f"predict_step returned a {type(outputs).__name__} at row {rows[0]}. Return a dict of fields."
            )
        work.shards.write(outputs, rows[0], len(rows))
        if time.monotonic() - work.saved_at >= self._save_interval:
            work.shards.cut()
            work.saved_at = time.monotonic()
        if trainer.received_sigterm:  # Lightning notes it, but would go on predicting
            raise SystemExit(128 + signal.SIGTERM)
        if batch_idx % _BATCHES_BETWEEN_MEETINGS == 0 and batch_idx < work.count_on_every_rank:
            fields = work.shards.fields or {}
            check_same_fields(fields, f"rank {trainer.global_rank}", trainer.strategy.broadcast(fields), "rank 0")
            trainer.strategy.barrier()

    def on_predict_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        work = self._work
        self._work = None
        if work is None:
            return
        work.shards.close()
        if not trainer.is_global_zero:
            self._folder.release()
        trainer.strategy.barrier()
        _on_first_rank(trainer, lambda: self._finish(trainer, work.rows))
        self._folder.release()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._stop()

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._stop()

    def _begin(self, trainer: Any, source: Input) -> RankInput:
        job = _on_first_rank(trainer, lambda: self._find_job(source))
        if (job.rows, job.batch_size) != (source.rows, source.batch_size):
            raise LatentsError(
                f"Rank {trainer.global_rank} has {source.rows:,} rows in batches of {source.batch_size}, but rank 0 "
                f"has {job.rows:,} in batches of {job.batch_size}. Give every rank the whole dataset, unsharded."
            )
        if job.missing is None:
            return RankInput((), 0)
        if not trainer.is_global_zero:
            self._folder.join()
        batches = Batches(job.missing, job.batch_size).share(trainer.global_rank, trainer.world_size)
        shards = ShardWriter(self._folder, job.fields, self._shard_size, self._allow_nonfinite)
        self._work = _Work(job.rows, shards, iter(batches), len(batches), time.monotonic())
        return RankInput(source.load(batches, trainer.global_rank), len(batches))

    def _find_job(self, source: Input) -> _Job:
        if not self._overwrite and self._folder.finished_rows(source.rows) is not None:
            logger.info(f"{self._folder.path} is already finished, so nothing is encoded.")
            return _Job(source.rows, source.batch_size, None)
        progress = self._folder.begin(rows=source.rows, overwrite=self._overwrite, resume=True)
        missing = progress.missing(source.rows)
        left = sum(map(len, missing))
        if left < source.rows:
            logger.info(f"Resuming {self._folder.path}: {left:,} of {source.rows:,} rows are left to encode.")
        return _Job(source.rows, source.batch_size, missing, progress.fields)

    def _finish(self, trainer: Any, rows: int) -> None:
        limit = trainer.limit_predict_batches
        is_limited = isinstance(limit, int) or limit < 1
        missing = self._folder.progress().missing(rows) if is_limited else []
        if missing:
            warn(
                f"{self._folder.path} is unfinished: limit_predict_batches={limit} left {sum(map(len, missing)):,} of "
                f"{rows:,} rows. Run it again to go on."
            )
        else:
            self._folder.finish(rows)

    def _stop(self) -> None:
        """Store what was encoded, as far as that is possible, and let go of the folder and the loop."""
        if self._swap:
            self._swap.undo()
            self._swap = None
        work = self._work
        self._work = None
        if work:
            with suppress(LatentsError):
                work.shards.close()
        self._folder.release()


def _on_first_rank(trainer: Any, action: Callable[[], T]) -> T:
    """Every rank gets the result, or raises the error."""
    result: Any = None
    if trainer.is_global_zero:
        try:
            result = action()
        except LatentsError as error:
            result = error
    outcome: T | LatentsError = trainer.strategy.broadcast(result)
    if isinstance(outcome, LatentsError):
        raise outcome
    return outcome
