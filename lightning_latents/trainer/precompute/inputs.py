"""Which rows a rank encodes, and a loader that loads only those."""

import math
from collections.abc import Iterable, Iterator, Sequence, Sized
from itertools import chain
from typing import Any, cast

from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
)

from lightning_latents.errors import LatentsError
from lightning_latents.loading.loader import LatentLoader
from lightning_latents.trainer.internals import worker_seeder
from lightning_latents.trainer.precompute.runs import load_runs


class Batches:
    """The batches that cover some runs of rows. They break at multiples of `size`, as those of a whole run would.

    So a row meets the same neighbours after a restart and on any number of ranks, and gets the same padding.
    """

    def __init__(self, runs: Sequence[range], size: int) -> None:
        self.runs = runs
        self.size = size

    def __len__(self) -> int:
        return sum(len(self._numbers(run)) for run in self.runs)

    def __iter__(self) -> Iterator[list[int]]:
        for run in self.runs:
            for number in self._numbers(run):
                yield list(self._rows(run, range(number, number + 1)))

    def share(self, rank: int, world_size: int) -> "Batches":
        """One rank's batches. They are consecutive, so that they make few shards, and may be none."""
        start = math.ceil(len(self) * rank / world_size)
        stop = math.ceil(len(self) * (rank + 1) / world_size)
        runs = []
        for run in self.runs:
            numbers = self._numbers(run)
            own = numbers[max(start, 0) : max(stop, 0)]
            if own:
                runs.append(self._rows(run, own))
            start -= len(numbers)
            stop -= len(numbers)
        return Batches(runs, self.size)

    def aligned_runs(self) -> list[range]:
        """Runs that give these batches to a loader which counts from the start of each."""
        aligned = []
        for run in self.runs:
            rows_to_next_batch = -run.start % self.size
            aligned += [run[:rows_to_next_batch], run[rows_to_next_batch:]]
        return [run for run in aligned if run]

    def _numbers(self, run: range) -> range:
        """The numbers of the batches that a run touches."""
        return range(run.start // self.size, math.ceil(run.stop / self.size))

    def _rows(self, run: range, numbers: range) -> range:
        """The rows of a run that lie in these batches."""
        return range(max(run.start, numbers.start * self.size), min(run.stop, numbers.stop * self.size))


class Input:
    """The user's loader, checked. Its dataset's order is the order of the stored rows."""

    def __init__(self, loaders: Any) -> None:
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
        self._loader = loader
        self.rows = len(cast(Sized, loader.dataset))
        if not self.rows:
            raise LatentsError("The dataset to encode has no rows. Check its path and filters.")
        self.batch_size = loader.batch_size if isinstance(loader, LatentLoader) else _batch_size(loader)

    def load(self, batches: Batches, rank: int) -> Iterable[Any]:
        loader = self._loader
        if isinstance(loader, LatentLoader):
            return load_runs(loader, batches.aligned_runs())
        sampling: dict[str, Any] = {"batch_sampler": batches}
        if loader.batch_sampler is None:
            sampling = {"batch_size": None, "sampler": _RowSampler(batches)}
        return DataLoader(
            loader.dataset,
            **sampling,
            collate_fn=loader.collate_fn,
            num_workers=loader.num_workers,
            pin_memory=loader.pin_memory,
            timeout=loader.timeout,
            worker_init_fn=loader.worker_init_fn or worker_seeder(rank),
            multiprocessing_context=loader.multiprocessing_context,
            generator=loader.generator,
            prefetch_factor=loader.prefetch_factor,
        )


class _RowSampler:
    """The rows of some batches, for a loader that makes no batches."""

    def __init__(self, batches: Batches) -> None:
        self._runs = batches.runs

    def __iter__(self) -> Iterator[int]:
        return chain.from_iterable(self._runs)


class RankInput:
    """What the prediction loop iterates. It is no `DataLoader`, so Lightning does not shard it again."""

    def __init__(self, loader: Iterable[Any], batches: int) -> None:
        self._loader = loader
        self._batches = batches

    def __len__(self) -> int:
        """Lightning refuses a rank with no batches, and would skip its hooks. It accepts one that ends early."""
        return max(self._batches, 1)

    def __iter__(self) -> Iterator[Any]:
        if self._batches:
            yield from self._loader


def _batch_size(loader: DataLoader[Any]) -> int:
    """Samplers that only shuffle or shard are passed over. One that may choose or group rows cannot be."""
    sampler: Any = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    size = 1
    if type(sampler) is BatchSampler:
        size = sampler.batch_size
        sampler = sampler.sampler
    rows = len(cast(Sized, loader.dataset))
    is_whole = type(sampler) in (SequentialSampler, RandomSampler) and len(sampler) == rows
    if not is_whole and type(sampler) is not DistributedSampler:
        raise LatentsError(
            f"PrecomputeLatents stores every row in the dataset's order, so it cannot follow a "
            f"{type(sampler).__name__}. Give the DataLoader a plain batch_size, and choose rows with a Subset."
        )
    return size
