"""HDF5 as h5py writes it, and h5py in a `DataLoader`."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from torch.utils.data import Dataset

from benchmarks.datasets import pieces
from benchmarks.plain import stock_loader
from benchmarks.workloads import Workload

_ROWS_PER_WRITE = 1024


def write(folder: Path, workload: Workload, chunk_rows: int | None) -> None:
    """The fields are written in turns, so their chunks alternate in the file."""
    with h5py.File(folder / "rows.h5", "w") as file:
        for name, values in workload.content(np.arange(1)).items():
            chunks = chunk_rows and (chunk_rows, *values.shape[1:])
            file.create_dataset(name, (workload.rows, *values.shape[1:]), values.dtype, chunks=chunks)
        for rows in pieces(workload.rows, _ROWS_PER_WRITE):
            for name, values in workload.content(rows).items():
                file[name][rows[0] : rows[-1] + 1] = values


class _Rows(Dataset[dict[str, Any]]):
    """Each worker opens the file once, and keeps its datasets."""

    def __init__(self, path: Path, rows: int) -> None:
        self._path = path
        self._rows = rows
        self._datasets: dict[str, Any] = {}

    def __len__(self) -> int:
        return self._rows

    def __getitem__(self, row: int) -> dict[str, Any]:
        if not self._datasets:
            self._datasets = dict(h5py.File(self._path, "r"))
        return {name: dataset[row] for name, dataset in self._datasets.items()}


def loader(folder: Path, workload: Workload, num_workers: int) -> Iterable[Any]:
    return stock_loader(_Rows(folder / "rows.h5", workload.rows), workload, num_workers, shuffle=True)
