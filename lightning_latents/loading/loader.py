"""`LatentLoader`: the loader for Fabric, torchrun, accelerate and plain loops."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from multiprocessing.context import BaseContext
from typing import Any, Literal

import torch
from torch.utils.data import DataLoader

from lightning_latents.config import BlockShuffle, Buckets, MapDataset, Pack, is_dataset
from lightning_latents.config.values import one_of, whole
from lightning_latents.dataset.dataset import LatentDataset
from lightning_latents.errors import LatentsError, warn
from lightning_latents.lazy import cached_property
from lightning_latents.loading.assignments import Step, is_same, warn_of_assignment
from lightning_latents.loading.distributed.ranks import find_rank, given_ranks
from lightning_latents.loading.feeds.base import Feed
from lightning_latents.loading.feeds.batching import Batching
from lightning_latents.loading.feeds.evaluation import EvaluationFeed
from lightning_latents.loading.feeds.place import Placement
from lightning_latents.loading.feeds.training import TrainingFeed
from lightning_latents.loading.frameworks.internals import is_iterated_by_trainer
from lightning_latents.loading.frameworks.live_count import LiveCount
from lightning_latents.loading.frameworks.samplers import RankBatchSampler, RankSampler
from lightning_latents.loading.options import Options

_FEEDS_METHODS = ("state_dict", "load_state_dict", "set_epoch", "set_weights", "progress", "check_ranks", "close")


class LatentLoader(DataLoader[Any]):
    """A `DataLoader` that gives each rank its own rows, and resumes exactly on any layout.

    A training loader owns its epoch: `iter()` carries on from its place, so a peek uses up a batch, and `epoch`
    advances as the last batch is handed out. An evaluation loader always starts at the top. Under the Trainer, use
    `LatentDataModule`, which documents the arguments that are not listed here.

    The settings are read once. Assigning another value to one gives a warning, or an error where a `DataLoader` does.

    Args:
        dataset: The rows to load: a `LatentDataset`, or a map-style dataset of your own.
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
        dataset: LatentDataset | MapDataset,
        *,
        batch_size: Mapping[int, int] | int | None = None,
        global_batch_size: Mapping[int, int] | int | None = None,
        mode: Literal["train", "eval"] = "train",
        accumulate: int = 1,
        rank: int | None = None,
        world_size: int | None = None,
        device: torch.device | str | None = None,
        shuffle: BlockShuffle | bool | Literal["block"] = True,
        seed: int = 0,
        drop_last: bool = True,
        epoch_size: int | None = None,
        bucket_by: Buckets | str | None = None,
        pack: Pack | None = None,
        loss_weight: str | None = None,
        skip_steps: Mapping[int, int] | None = None,
        transform: Callable[..., Any] | None = None,
        eval_transform: Callable[..., Any] | None = None,
        collate_fn: Callable[..., Any] | None = None,
        batch_transforms: Sequence[Callable[..., Any]] = (),
        device_transforms: Sequence[Callable[..., Any]] = (),
        as_tuple: Sequence[str | int] | None = None,
        max_skipped: float = 0.5,
        pad_eval: bool = False,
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
            self._attach(batch_sampler.sampler, batch_sampler)
            return
        if sampler is not None or batch_sampler is not None:
            raise LatentsError("A LatentLoader orders and shards its rows itself, so it takes no sampler.")
        if not is_dataset(dataset):
            raise LatentsError(
                f"A LatentLoader needs a LatentDataset or a map-style dataset, not a {type(dataset).__name__}."
            )
        if not isinstance(dataset, LatentDataset):
            dataset = LatentDataset(dataset)
        training = one_of("mode", mode, ["train", "eval"]) == "train"
        if not training and transform is not None and eval_transform is None:
            raise LatentsError(
                "transform is for training, and mode='eval' would not run it. Give it as eval_transform."
            )
        options = Options.among(arguments)
        placement = Placement(
            Batching(batch_size, global_batch_size),
            whole("accumulate", accumulate),
            given_ranks(rank, world_size),
            None if device is None else torch.device(device),
        )
        feed_class = TrainingFeed if training else EvaluationFeed
        self._attach(RankSampler(feed_class(dataset, options, placement)))

    def _attach(self, sampler: RankSampler, index_recorder: Any = None) -> None:
        """Become a loader of the sampler's feed. `index_recorder` is the predict loop's wrapper of a batch sampler."""
        feed = sampler.feed
        options = feed.options
        batch_size = feed.placement.eval_batch_size or feed.placement.batching.fixed_batch_size
        DataLoader.__init__(self, feed.dataset, worker_init_fn=options.worker_init_fn)
        self._feed = feed
        self._index_recorder = index_recorder
        # DataLoader would check these against each other, and refuses to have some of them set afterwards.
        vars(self).update(
            num_workers=options.num_workers,
            pin_memory=options.pin_memory,
            prefetch_factor=options.prefetch_factor,
            timeout=options.timeout,
            persistent_workers=options.persistent_workers and options.num_workers > 0,
            drop_last=options.drop_last and feed.is_training,
            batch_size=batch_size,
            sampler=sampler,
            batch_sampler=index_recorder or RankBatchSampler(sampler, batch_size, False),
        )
        # Fabric's wrapper copies the instance's attributes, and nothing of its class.
        vars(self)["epoch"] = LiveCount(feed, "epoch")
        members: dict[str, object] = {name: getattr(feed, name) for name in _FEEDS_METHODS}
        members["step"] = LiveCount(feed, "step")
        for name, member in members.items():
            is_overridden = getattr(type(self), name) is not getattr(LatentLoader, name)
            if not is_overridden:
                vars(self)[name] = member

    def __len__(self) -> int:
        """The batches of a whole epoch: under schedules and skips, of the current one. It is the same on every rank."""
        return self._feed.length()

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        feed = self._feed
        if feed.keeps_own_place and is_iterated_by_trainer():
            warn(
                "The Trainer was given a training LatentLoader without its DataModule. It does not know the Trainer's "
                "accumulation, and is not resumed exactly. Pass a LatentDataModule to trainer.fit, and use "
                "mode='eval' for evaluation."
            )
        batches = feed.batches(self.worker_init_fn)
        if self._index_recorder is None:
            return batches
        # Lightning's prediction writers get their indices from the recorder, as it is iterated.
        self._index_recorder.permits.append(None)
        return (batch for _, batch in zip(self._index_recorder, batches, strict=True))

    def __repr__(self) -> str:
        feed = self._feed
        parts = [repr(feed.dataset), str(feed.placement.batching)]
        parts.append(f"epoch={feed.epoch}" if feed.is_training else "mode='eval'")
        if feed.options.num_workers:
            parts.append(f"num_workers={feed.options.num_workers}")
        return f"{type(self).__name__}({', '.join(parts)})"

    def __setattr__(self, name: str, value: Any) -> None:
        # `worker_init_fn` does take effect, since Lightning assigns it.
        is_setting = name in _DEFAULTS and name != "worker_init_fn" and "_feed" in vars(self)
        is_new = is_setting and not (name in vars(self) and is_same(value, vars(self)[name]))
        super().__setattr__(name, value)
        if is_new:
            _warn_unless_in_use(self._feed, name, value)

    @property
    def batch_size(self) -> int:
        """Rows per rank in the next batch, also where `global_batch_size` was given. Composer needs it."""
        return self._feed.batch_size

    @batch_size.setter
    def batch_size(self, _: int | None) -> None:
        """`DataLoader.__init__` sets it. Afterwards `DataLoader` refuses that."""

    @property
    def epoch(self) -> int:
        """The epoch that the next batch belongs to."""
        return self._feed.epoch

    @Step
    def step(self) -> int:
        """The whole steps that were handed out since the run began, over all resumes."""
        return self._feed.step

    @cached_property
    def schema(self) -> Any:
        """Each field's `dtype` and the `shape` of a row, after the transforms. An axis in which rows differ is None.

        It has the form of a batch: a dict, or with `as_tuple` a tuple. Finding it reads a few rows, and moves nothing.
        """
        return self._feed.schema()

    def progress(self) -> dict[str, dict[str, float]]:
        """For each source by name, the `rows`, `passes` and, where lengths are known, `tokens` of all steps so far."""
        return self._feed.progress()

    def set_epoch(self, epoch: int) -> None:
        """Jump to the start of an epoch. For the current epoch this does nothing."""
        self._feed.set_epoch(epoch)

    def set_weights(self, weights: Mapping[str, float], *, step: int | None = None) -> None:
        """Give some sources new weights, as one more stage that the state remembers.

        It is a collective: call it on every rank. It is an error if their weights or steps differ.

        Args:
            weights: The weights, by the sources' names. Each holds until that source's next stage.
            step: The first step with these weights. By default it is the next.
        """
        self._feed.set_weights(weights, step=step)

    def state_dict(self) -> dict[str, Any]:
        """The place after the last whole step that was handed out. It is the same on every rank."""
        return self._feed.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go to a state that any rank saved, on any layout."""
        self._feed.load_state_dict(state)

    def check_ranks(self, *, step: int | None = None) -> None:
        """Raise on all ranks if their data, settings or places differ. A collective: call it on every rank.

        Args:
            step: The optimizer steps that your loop has done. It is an error if that is not the loader's `step`.
        """
        self._feed.check_ranks(step=step)

    def close(self) -> None:
        """End open iterators and stop persistent workers now, without waiting for the loader to be dropped."""
        self._feed.close()


_DEFAULTS: dict[str, Any] = dict(LatentLoader.__init__.__kwdefaults__ or {})


def default_options(**given: Any) -> Options:
    """The options of a loader that was given only these arguments."""
    return Options.among(_DEFAULTS | given)


def loader_of(sampler: RankSampler) -> LatentLoader:
    """A loader for a feed that exists already."""
    loader = LatentLoader.__new__(LatentLoader)
    loader._attach(sampler)
    return loader


def feed_of(loader: LatentLoader) -> Feed:
    return loader._feed


def set_placement(loader: LatentLoader, placement: Placement) -> None:
    """For the DataModule, which places the loaders that it has made."""
    loader._feed.placement = placement
    vars(loader)["batch_size"] = placement.eval_batch_size or placement.batching.fixed_batch_size


def _warn_unless_in_use(feed: Feed, name: str, value: Any) -> None:
    placement = feed.placement
    rank, world_size = placement.ranks or find_rank()
    in_use = vars(feed.options) | {
        "global_batch_size": placement.batching.global_batch_size,
        "mode": "train" if feed.is_training else "eval",
        "accumulate": placement.accumulate,
        "rank": rank,
        "world_size": world_size,
        "device": placement.device,
    }
    if name in vars(feed.options):
        is_in_use = is_same(value, in_use[name], partial(feed.options.normalized, name))
    elif name == "device":
        is_in_use = is_same(value, placement.device, torch.device)
    else:
        is_in_use = is_same(value, in_use[name]) or (value is None and name in ("rank", "world_size"))
    if not is_in_use:
        warn_of_assignment(f"LatentLoader.{name}", value, in_use[name], f"Pass {name}= when you make the loader.")
