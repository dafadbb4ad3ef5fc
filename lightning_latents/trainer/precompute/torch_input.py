"""A stock `DataLoader` as the input of `PrecomputeLatents`."""

import operator
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import suppress
from functools import partial
from typing import Any, cast

import numpy as np
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler, SequentialSampler

from lightning_latents.dataset.own import fetch_items
from lightning_latents.errors import LatentsError, SkipRow, examples, warn
from lightning_latents.trainer.internals import worker_seeder
from lightning_latents.trainer.precompute.batches import ListedBatches
from lightning_latents.trainer.precompute.inputs import Broadcast, Input, Loaded

# A sampler may be endless, so it is followed only until it has given this many times the dataset's rows.
_MOST_PASSES = 3


class TorchInput(Input):
    """Samplers that only shuffle or shard are passed over. Any other is followed."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._loader = loader
        self.rows = len(cast(Sized, loader.dataset))
        self._sampler: Any = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        self.batch_size = 1
        if type(self._sampler) is BatchSampler:
            self.batch_size = self._sampler.batch_size
            self._sampler = self._sampler.sampler

    def grouping(self, world_size: int, broadcast: Broadcast) -> ListedBatches | None:
        sampler = self._sampler
        is_whole = type(sampler) in (SequentialSampler, RandomSampler) and len(sampler) == self.rows
        if is_whole or type(sampler) is DistributedSampler:
            return None
        own = self._list_batches()
        batches = ListedBatches.of([])
        for rank in range(world_size):  # a sampler may give each rank only its share
            theirs: ListedBatches = broadcast(own, rank)
            batches = (batches + theirs).without_repeats()
            if len(batches.rows) == self.rows:
                return batches

        left = np.setdiff1d(np.arange(self.rows), batches.rows)
        problem = f"leaves out {len(left):,} of the {self.rows:,} rows ({examples(left[:9].tolist())})"
        if sampler is not self._loader.batch_sampler:
            raise LatentsError(
                f"PrecomputeLatents stores every row of the dataset, so it cannot follow a {type(sampler).__name__} "
                f"that {problem}. Give the DataLoader a plain batch_size, and choose rows with a Subset."
            )
        warn(
            f"The batch sampler {problem}. PrecomputeLatents stores every row, so it encodes those one at a time. If "
            "they are the sampler's last batches, turn off its drop_last. If they are unwanted, use a Subset."
        )
        return batches + ListedBatches(left, np.arange(len(left) + 1))

    def load(self, batches: Iterable[list[int]], rank: int, *, are_few: bool = False) -> Iterator[Loaded]:
        loader = self._loader
        workers: dict[str, Any] = {}
        if loader.num_workers and (loader.worker_init_fn or not are_few):
            workers = {
                "num_workers": loader.num_workers,
                "timeout": loader.timeout,
                "worker_init_fn": loader.worker_init_fn or worker_seeder(rank),
                "multiprocessing_context": loader.multiprocessing_context,
                "prefetch_factor": loader.prefetch_factor,
            }
        collate = partial(_collate, loader.collate_fn, loader.batch_sampler is not None)
        dataset = cast(Any, _BatchDataset(loader.dataset))
        options: dict[str, Any] = {"pin_memory": loader.pin_memory, "generator": loader.generator, **workers}
        yield from DataLoader(dataset, batch_sampler=batches, collate_fn=collate, **options)

    def _list_batches(self) -> ListedBatches:
        """This rank's batches, as its sampler gives them."""
        sampler = self._sampler
        is_batched = sampler is self._loader.batch_sampler
        batches = []
        drawn = 0
        for batch in sampler if is_batched else BatchSampler(sampler, self.batch_size, drop_last=False):
            try:
                rows = np.array(list(map(operator.index, batch)), np.int64)
            except TypeError:
                rows = np.array([-1])
            if ((rows < 0) | (rows >= self.rows)).any():
                raise LatentsError(
                    f"PrecomputeLatents needs row numbers from 0 to {self.rows - 1:,}, but the "
                    f"{type(sampler).__name__} gives the batch {batch!r:.80}. Let the dataset look up anything else."
                )
            batches.append(rows)
            drawn += max(len(rows), 1)
            if drawn >= _MOST_PASSES * self.rows:
                break
        return ListedBatches.of(batches)


class _BatchDataset:
    """Fetches a batch without the rows that raise `SkipRow`. To a `worker_init_fn` it passes for the user's dataset."""

    def __init__(self, dataset: Any) -> None:
        self.__dict__["_wrapped"] = dataset

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # pickle asks for these before there is a dataset
            raise AttributeError(name)
        return getattr(self._wrapped, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._wrapped, name, value)

    def __len__(self) -> int:
        return len(self._wrapped)

    def __getitem__(self, row: int) -> Any:
        return self._wrapped[row]

    def __getitems__(self, rows: list[int]) -> Loaded:
        dataset = self._wrapped
        if getattr(dataset, "__getitems__", None):
            with suppress(SkipRow):  # it does not say which row it means
                return Loaded(fetch_items(dataset, rows), rows, {})
        items = {}
        skipped = {}
        for row in rows:
            try:
                items[row] = fetch_items(dataset, [row])
            except SkipRow as skip:
                skipped[row] = str(skip)
        if all(isinstance(fetched, list) for fetched in items.values()):
            return Loaded([fetched[0] for fetched in items.values()], list(items), skipped)
        return Loaded(fetch_items(dataset, list(items)), list(items), skipped)  # it gives whole batches


def _collate(collate_fn: Callable[[Any], Any], is_batched: bool, fetched: Loaded) -> Loaded:
    if not fetched.rows:
        return fetched
    return fetched._replace(batch=collate_fn(fetched.batch if is_batched else fetched.batch[0]))
