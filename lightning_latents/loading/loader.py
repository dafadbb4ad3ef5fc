"""`LatentLoader`: the loader for Fabric, torchrun, accelerate and plain loops."""

import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import fields
from multiprocessing.context import BaseContext
from typing import Any, Literal

import torch
from torch.utils.data import DataLoader

from lightning_latents.config import BlockShuffle
from lightning_latents.config.values import one_of, whole
from lightning_latents.dataset.dataset import LatentDataset
from lightning_latents.errors import LatentsError, warn
from lightning_latents.loading.feed import Feed
from lightning_latents.loading.live_epoch import LiveEpoch
from lightning_latents.loading.options import Batching, Options
from lightning_latents.loading.ranks import given_ranks
from lightning_latents.loading.samplers import RankBatchSampler, RankSampler


class LatentLoader(DataLoader[Any]):
    """A `DataLoader` that gives each rank its own rows, and resumes exactly on any layout.

    A training loader owns its epoch: `iter()` carries on from its place, so a peek uses up a batch, and `epoch`
    advances as the last batch is handed out. An evaluation loader always starts at the top. Under the Trainer, use
    `LatentDataModule`, which documents the arguments that are not listed here.

    Args:
        dataset: The rows to load.
        mode: "train", or "eval" for every row once, in stored order.
        accumulate: Batches per optimizer step.
        rank: This process's place among the data-parallel ranks. By default that of the process group, else `RANK`.
        world_size: The number of data-parallel ranks. Give it together with `rank`.
        device: Where to move each batch, before `device_transforms`.
        sampler: Not for users: Lightning passes it when it rebuilds a loader.
        batch_sampler: Likewise.
    """

    def __init__(
        self,
        dataset: LatentDataset,
        *,
        batch_size: int | None = None,
        global_batch_size: int | None = None,
        mode: Literal["train", "eval"] = "train",
        accumulate: int = 1,
        rank: int | None = None,
        world_size: int | None = None,
        device: torch.device | str | None = None,
        shuffle: BlockShuffle | bool | Literal["block"] = True,
        seed: int = 0,
        drop_last: bool = True,
        epoch_size: int | None = None,
        bucket_by: str | None = None,
        transform: Callable[..., Any] | None = None,
        eval_transform: Callable[..., Any] | None = None,
        collate_fn: Callable[..., Any] | None = None,
        batch_transforms: Sequence[Callable[..., Any]] = (),
        device_transforms: Sequence[Callable[..., Any]] = (),
        as_tuple: Sequence[str | int] | None = None,
        max_skipped: float = 0.5,
        num_workers: int = 0,
        pin_memory: bool = False,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        multiprocessing_context: BaseContext | str | None = None,
        worker_init_fn: Callable[..., Any] | None = None,
        timeout: float = 0.0,
        metadata: bool = False,
        reseed: bool = False,
        on_data_change: Literal["error", "continue", "restart"] = "error",
        sampler: None = None,
        batch_sampler: Any = None,
    ) -> None:
        arguments = locals()
        if isinstance(getattr(batch_sampler, "sampler", None), RankSampler):
            self._attach(dataset, batch_sampler.sampler, batch_sampler)
            return
        if sampler is not None or batch_sampler is not None:
            raise LatentsError("A LatentLoader orders and shards its rows itself, so it takes no sampler.")
        if not isinstance(dataset, LatentDataset):
            raise LatentsError(f"A LatentLoader needs a LatentDataset, not a {type(dataset).__name__}.")
        training = one_of("mode", mode, ["train", "eval"]) == "train"
        if not training and transform is not None and eval_transform is None:
            raise LatentsError(
                "transform is for training, and mode='eval' would not run it. Give it as eval_transform."
            )
        options = Options(**{field.name: arguments[field.name] for field in fields(Options)})
        feed = Feed(dataset, options, Batching(batch_size, global_batch_size), training=training, ordered=training)
        feed.accumulate, feed.ranks = whole("accumulate", accumulate), given_ranks(rank, world_size)
        feed.device = None if device is None else torch.device(device)
        self._attach(dataset, RankSampler(feed))

    @classmethod
    def _of(cls, dataset: LatentDataset, sampler: RankSampler) -> "LatentLoader":
        loader = cls.__new__(cls)
        loader._attach(dataset, sampler)
        return loader

    def _attach(self, dataset: LatentDataset, sampler: RankSampler, wrapper: Any = None) -> None:
        self._feed = feed = sampler.feed
        self._wrapper, options = wrapper, feed.options
        DataLoader.__init__(self, dataset, worker_init_fn=options.worker_init_fn)
        # DataLoader would check these against each other, and refuses to have some of them set afterwards.
        self.__dict__.update(
            {name: getattr(options, name) for name in ("num_workers", "pin_memory", "prefetch_factor", "timeout")},
            persistent_workers=options.persistent_workers and options.num_workers > 0,
            drop_last=options.drop_last and feed.cursor is not None,
            batch_size=feed.batching.batch_size,
            sampler=sampler,
            batch_sampler=wrapper or RankBatchSampler(sampler, feed.batching.batch_size, False),
        )
        # Fabric's wrapper copies the instance's attributes, and nothing of its class.
        self.__dict__["epoch"] = LiveEpoch(feed)
        for name in ("state_dict", "load_state_dict", "set_epoch", "check_ranks", "close"):
            if getattr(type(self), name) is getattr(LatentLoader, name):
                self.__dict__[name] = getattr(feed, name)

    def __len__(self) -> int:
        """The batches of a whole epoch. It is the same on every rank."""
        return self._feed.length()

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        # The Trainer tells a loader nothing, so only the caller's name can show that it is one.
        is_in_trainer = sys._getframe(1).f_globals.get("__name__", "").endswith("utilities.combined_loader")
        if is_in_trainer and self._feed.cursor and not self._feed.trainer_state:
            warn(
                "The Trainer was given a training LatentLoader without its DataModule. It does not know the Trainer's "
                "accumulation, and is not resumed exactly. Pass a LatentDataModule to trainer.fit, and use "
                "mode='eval' for evaluation."
            )
        batches = self._feed.batches(self.worker_init_fn)
        if self._wrapper is None:
            return batches
        # Lightning's prediction writers get their indices from this wrapper, as it is iterated.
        self._wrapper.permits.append(None)
        return (batch for _, batch in zip(self._wrapper, batches, strict=True))

    @property
    def batch_size(self) -> int:
        """Rows per rank and batch, also where `global_batch_size` was given. Composer needs it."""
        return self._feed.layout().batch_size

    @batch_size.setter
    def batch_size(self, _: int | None) -> None:
        """`DataLoader.__init__` sets it. Afterwards `DataLoader` refuses that."""

    @property
    def epoch(self) -> int:
        """The epoch that the next batch belongs to."""
        return self._feed.epoch

    def set_epoch(self, epoch: int) -> None:
        """Jump to the start of an epoch. For the current epoch this does nothing."""
        self._feed.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """The place after the last whole step that was handed out. It is the same on every rank."""
        return self._feed.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go to a state that any rank saved, on any layout."""
        self._feed.load_state_dict(state)

    def check_ranks(self) -> None:
        """Raise on all ranks if their data, settings or places differ. A collective: call it on every rank."""
        self._feed.check_ranks()

    def close(self) -> None:
        """End open iterators and stop persistent workers now, without waiting for the loader to be dropped."""
        self._feed.close()
