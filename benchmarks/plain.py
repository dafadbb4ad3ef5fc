"""What needs only NumPy and torch: the gather limit, the loaders that people write themselves, and training steps."""

import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from benchmarks.workloads import Workload


def stock_loader(dataset: Any, workload: Workload, num_workers: int, **options: Any) -> Iterable[Any]:
    return DataLoader(
        dataset,
        workload.batch_size,
        num_workers=num_workers,
        persistent_workers=num_workers > 0,
        drop_last=True,
        **options,
    )


class Limit:
    """`np.take` from mapped files into one reused buffer, with an order made in advance. It is not a usable loader."""

    def __init__(self, folder: Path, workload: Workload) -> None:
        size = workload.batch_size
        self._arrays = {path.stem: np.asarray(np.load(path, mmap_mode="r")) for path in folder.glob("*.npy")}
        self._batch = {name: np.empty((size, *array.shape[1:]), array.dtype) for name, array in self._arrays.items()}
        self._order = np.random.default_rng(0).permutation(workload.rows)[: workload.rows // size * size]
        self._order = self._order.reshape(-1, size)

    def __iter__(self) -> Iterator[dict[str, np.ndarray]]:
        for rows in self._order:
            for name, array in self._arrays.items():
                array.take(rows, axis=0, out=self._batch[name], mode="clip")  # other modes buffer the output
            yield self._batch


class WideningLimit(Limit):
    """The same, and then the float16 fields are converted into reused float32 buffers."""

    def __iter__(self) -> Iterator[dict[str, np.ndarray]]:
        wide = {name: values.astype(np.float32) for name, values in self._batch.items() if values.dtype == np.float16}
        for batch in super().__iter__():
            for name, values in wide.items():
                np.copyto(values, batch[name])
            yield batch | wide


class MappedRows(Dataset[dict[str, Any]]):
    def __init__(self, folder: Path) -> None:
        self._folder, self._arrays = folder, None
        self._rows = len(np.load(folder / "label.npy", mmap_mode="r"))

    def __len__(self) -> int:
        return self._rows

    def __getitem__(self, row: int) -> dict[str, Any]:
        if self._arrays is None:
            # Copy-on-write, or torch warns of each read-only row. A plain array is quicker to index than a memmap.
            self._arrays = {path.stem: np.asarray(np.load(path, mmap_mode="c")) for path in self._folder.glob("*.npy")}
        return {name: array[row] for name, array in self._arrays.items()}

    def __repr__(self) -> str:
        return f"MappedRows({self._folder})"


class _RowFiles(Dataset[dict[str, Any]]):
    def __init__(self, folder: Path) -> None:
        self._paths = sorted(map(str, folder.glob("*.npy")))

    def __len__(self) -> int:
        return len(self._paths)

    def __getitem__(self, row: int) -> dict[str, Any]:
        return {"latent": np.load(self._paths[row])}


def memmap(folder: Path, workload: Workload, num_workers: int) -> Iterable[Any]:
    return stock_loader(MappedRows(folder), workload, num_workers, shuffle=True)


def np_load(folder: Path, workload: Workload, num_workers: int) -> Iterable[Any]:
    return stock_loader(_RowFiles(folder), workload, num_workers, shuffle=True)


def cached_batch(folder: Path, workload: Workload, checked: bool) -> Iterable[Any]:
    """The ceiling for a training loop: no loading at all. It holds tensors, which the meter takes longer to look at."""
    batch = workload.content(np.arange(workload.batch_size))
    return [{name: torch.from_numpy(values) for name, values in batch.items()}] * 1000


def sleeping_step() -> None:
    """As when the step waits for a GPU."""
    time.sleep(0.005)


def python_step() -> None:
    """Some milliseconds that never let go of the GIL by themselves."""
    total = 0
    for number in range(120_000):
        total += number & 3


def torch_step() -> None:
    """Each call lets go of the GIL and takes it back, as the launch of a kernel does."""
    value = torch.zeros(8)
    for _ in range(3000):
        value = value + 1
