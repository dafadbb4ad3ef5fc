"""All of `PrecomputeLatents` but its base class, so that both of Lightning's import names share it."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader, IterableDataset

from lightning_latents.config import Source
from lightning_latents.config.source import PathArgument
from lightning_latents.config.values import byte_count, flag, number
from lightning_latents.errors import LatentsError, examples, warn
from lightning_latents.formats.latents.manifest import MANIFEST
from lightning_latents.loading.loader import LatentLoader
from lightning_latents.loading.log import logger
from lightning_latents.trainer.internals import LoaderSwap
from lightning_latents.trainer.precompute.appending import check_last_row
from lightning_latents.trainer.precompute.batches import Batches, ListedBatches
from lightning_latents.trainer.precompute.inputs import Input
from lightning_latents.trainer.precompute.latent_input import LatentInput
from lightning_latents.trainer.precompute.torch_input import TorchInput
from lightning_latents.trainer.precompute.work import Rules, Work, list_skipped
from lightning_latents.writing.folder import OutputFolder
from lightning_latents.writing.records import Progress
from lightning_latents.writing.shards import DEFAULT_SHARD_SIZE

T = TypeVar("T")

# By name, so that the classes of `pytorch_lightning` count too.
_SHARDED_STRATEGIES = {"FSDPStrategy", "DeepSpeedStrategy", "ModelParallelStrategy"}


class _Nothing:
    """The input of a finished folder. Lightning refuses one of length 0, but accepts one that ends early."""

    def __len__(self) -> int:
        return 1

    def __iter__(self) -> Iterator[Any]:
        return iter(())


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
        append: bool = False,
        skip_nonfinite: bool = False,
        max_skipped: float = 0.1,
        storage_options: Mapping[str, str | Any] | None = None,
    ) -> None:
        """Nothing is written before `Trainer.predict`, which then returns None.

        `predict_step` returns a batch as `LatentWriter.write` takes it, or a lone tensor for the field "latent". A
        rerun loads and encodes only the rows that are missing, on any number of ranks. The dataset or the model may
        raise `SkipRow` to leave a row out.

        Args:
            path: The folder to write, which all nodes must share, or a URL.
            provenance: What made the rows (encoder, revision, scale), as JSON values. A rerun must give the same.
            shard_size: The most data in a shard: bytes, or a size such as "1GB". A rank holds up to three in memory.
            save_interval: Seconds after which a shard is stored though it is not full. It bounds what a kill loses.
            allow_nonfinite: Store NaN and infinity, which are refused by default.
            overwrite: Start afresh, whatever an earlier run stored. Other files are left alone.
            append: The dataset has grown at its end. Keep the stored rows, and add those that follow them.
            skip_nonfinite: Leave out the rows that give NaN or infinity.
            max_skipped: The share of the rows to encode that may be left out. More is an error.
            storage_options: For a URL, the object store's settings, as in `Source`.
        """
        self._folder = OutputFolder(path, provenance, storage_options, overwrite=overwrite, append=append)
        self._storage_options = storage_options
        self._rules = Rules(
            shard_size=byte_count("shard_size", shard_size),
            save_interval=number("save_interval", save_interval, zero=True),
            allow_nonfinite=flag("allow_nonfinite", allow_nonfinite),
            skip_nonfinite=flag("skip_nonfinite", skip_nonfinite),
            max_skipped=number("max_skipped", max_skipped, zero=True, at_most=1),
        )
        if allow_nonfinite and skip_nonfinite:
            raise LatentsError("allow_nonfinite=True stores such rows, and skip_nonfinite=True does not. Choose one.")
        self._swap: LoaderSwap | None = None
        self._work: Work | None = None

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage != "predict":
            return
        strategy_names = {kind.__name__ for kind in type(trainer.strategy).__mro__}
        if trainer.world_size > 1 and strategy_names & _SHARDED_STRATEGIES:
            raise LatentsError(
                f"PrecomputeLatents gives ranks uneven numbers of batches, on which {type(trainer.strategy).__name__} "
                'would hang. Use strategy="ddp".'
            )
        self._swap = LoaderSwap(trainer, lambda loaders: self._begin(trainer, _as_input(loaders)))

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
        work.take(outputs)
        if work.start and batch_idx == 0 and trainer.is_global_zero:
            check_last_row(work, Source(self._folder.label, storage_options=self._storage_options))

    def on_predict_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        work = self._work
        if work is None:
            return
        rows = work.source.rows
        work.close()
        trainer.strategy.barrier()
        progress = _on_first_rank(trainer, partial(self._encoded, trainer, rows))
        if progress and progress.gaps(rows):
            work.sort(progress)
        if not trainer.is_global_zero:
            self._folder.release()
        trainer.strategy.barrier()
        if progress:
            _on_first_rank(trainer, partial(self._finish, rows))
        self._stop()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._stop()

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._stop()

    def _begin(self, trainer: Any, source: Input) -> Iterable[Any]:
        rows, batch_size = trainer.strategy.broadcast((source.rows, source.batch_size))
        if (rows, batch_size) != (source.rows, source.batch_size):
            raise LatentsError(
                f"Rank {trainer.global_rank} has {source.rows:,} rows in batches of {source.batch_size}, but rank 0 "
                f"has {rows:,} in batches of {batch_size}. Give every rank the whole dataset, unsharded."
            )
        grouping = source.grouping(trainer.world_size, trainer.strategy.broadcast)
        progress = _on_first_rank(trainer, partial(self._take_folder, rows))
        if progress is None:
            return _Nothing()
        key = trainer.strategy.broadcast(self._folder.key)
        if not trainer.is_global_zero:
            self._folder.join(key)

        missing = progress.missing(rows)
        batches: Batches | ListedBatches = Batches(missing, batch_size)
        if grouping is not None:
            batches = grouping.within(missing)
        share = batches.share(trainer.global_rank, trainer.world_size)
        self._work = Work(trainer, source, share, self._folder, progress, self._rules)
        return self._work

    def _take_folder(self, rows: int) -> Progress | None:
        """What is stored so far. None if the folder is finished."""
        folder = self._folder
        if not folder.overwrite and folder.finished_rows(rows) is not None:
            logger.info(f"{folder.label} is already finished with these {rows:,} rows, so nothing is encoded.")
            return None

        def keep(progress: Progress) -> Progress:
            is_usable = self._rules.allows(len(progress.skipped), rows - progress.start)
            return progress if is_usable else progress.without_skips()

        progress = folder.begin(rows, keep)
        left = sum(map(len, progress.missing(rows)))
        if left < rows:
            doing = f"Appending to the {progress.start:,} rows of" if progress.start else "Resuming"
            logger.info(f"{doing} {folder.label}: {left:,} of {rows:,} rows are left to encode.")
        return progress

    def _encoded(self, trainer: Any, rows: int) -> Progress | None:
        """What all ranks have stored. None if a limit on the batches has left rows for another run."""
        progress = self._folder.progress()
        self._rules.check_skipped(progress.skipped, rows - progress.start)
        missing = progress.missing(rows)
        if not missing:
            return progress
        limit = trainer.limit_predict_batches
        if not isinstance(limit, int) and limit >= 1:
            raise LatentsError(f"{self._folder.label} lacks the rows {examples(missing)}. Run it again.")
        warn(
            f"{self._folder.label} is unfinished: limit_predict_batches={limit} left {sum(map(len, missing)):,} of "
            f"{rows:,} rows. Run it again to go on."
        )
        return None

    def _finish(self, rows: int) -> None:
        skipped = self._folder.finish(rows).skipped
        if skipped:
            logger.warning(
                f"{len(skipped):,} row(s) were left out of {self._folder.label}: {list_skipped(skipped)}. "
                f"{MANIFEST} lists them all."
            )

    def _stop(self) -> None:
        """Store what was encoded, as far as that is possible, and let go of the folder and the loop."""
        if self._swap:
            self._swap.undo()
            self._swap = None
        work = self._work
        self._work = None
        if work:
            with suppress(LatentsError):
                work.close()
        self._folder.release()


def _as_input(loaders: Any) -> Input:
    loader = loaders[0] if isinstance(loaders, list | tuple) and len(loaders) == 1 else loaders
    if not isinstance(loader, DataLoader):
        raise LatentsError(
            f"PrecomputeLatents needs one DataLoader, not a {type(loader).__name__}. "
            "Run `predict` once for each, with a folder of its own."
        )
    if isinstance(loader.dataset, IterableDataset) or not isinstance(loader.dataset, Sized):
        raise LatentsError(
            f"PrecomputeLatents needs a map-style dataset with a length, to tell which rows are missing, but "
            f"{type(loader.dataset).__name__} is not one. Write a stream with LatentWriter."
        )
    if type(loader).__iter__ not in (DataLoader.__iter__, LatentLoader.__iter__):
        raise LatentsError(
            f"PrecomputeLatents loads the missing rows itself, but {type(loader).__name__} has its own __iter__. "
            "Give a plain DataLoader, and move that work to the dataset or to collate_fn."
        )
    if not len(loader.dataset):
        raise LatentsError("The dataset to encode has no rows. Check its path and filters.")
    return LatentInput(loader) if isinstance(loader, LatentLoader) else TorchInput(loader)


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
