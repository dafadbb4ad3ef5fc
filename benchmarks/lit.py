"""LitData. It is a dependency of ours, so it runs in the project's own environment."""

import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Literal

import numpy as np
from litdata import StreamingDataLoader, StreamingDataset
from litdata.pipeline import Pipeline
from litdata.streaming import Cache
from litdata.streaming.item_loader import TokensLoader

from benchmarks.datasets import SHARD_BYTES, each_row, pieces
from benchmarks.real_workloads import PACK_LENGTH, Uneven
from benchmarks.workloads import Workload

warnings.filterwarnings("ignore", ".*not writable")

Backend = Literal["process", "thread"]


def write(folder: Path, workload: Workload, captions: bool = False) -> None:
    _write(Cache(str(folder), chunk_bytes=SHARD_BYTES), each_row(workload, captions))


def write_tokens(folder: Path, workload: Workload) -> None:
    """A document is a whole number of blocks, so that no chunk drops a remainder."""
    documents = (workload.content(rows)["tokens"].reshape(-1) for rows in pieces(workload.rows, 100))
    _write(Cache(str(folder), chunk_bytes=SHARD_BYTES, item_loader=TokensLoader()), documents)


def write_rows(folder: Path, workload: Uneven) -> None:
    rows = ({workload.field: workload.row(row)} for row in range(workload.rows))
    _write(Cache(str(folder), chunk_bytes=SHARD_BYTES), rows)


def _write(cache: Cache, items: Iterable[Any]) -> None:
    for number, item in enumerate(items):
        cache[number] = item
    cache.done()
    cache.merge()


def loader(
    folder: Path, workload: Workload, num_workers: int, backend: Backend = "process", **options: Any
) -> Iterable[Any]:
    dataset = StreamingDataset(str(folder), shuffle=True, drop_last=True, **options)
    return StreamingDataLoader(
        dataset, batch_size=workload.batch_size, num_workers=num_workers, drop_last=True, backend=backend
    )


def packs(folder: Path, workload: Uneven, **options: Any) -> Iterable[Any]:
    """Of the two strategies that keep rows whole, this is the quicker."""
    packed = Pipeline.from_path(str(folder), **options).pack(PACK_LENGTH, strategy="first_fit", field=workload.field)
    return packed.batch(8, drop_last=True)


class Tokens:
    def __init__(self, folder: Path, workload: Workload, num_workers: int, backend: Backend = "process") -> None:
        blocks = TokensLoader(workload.shapes["tokens"][0])
        self._loader = loader(folder, workload, num_workers, backend, item_loader=blocks)

    def __iter__(self) -> Iterator[dict[str, np.ndarray]]:
        return ({"tokens": batch} for batch in self._loader)
