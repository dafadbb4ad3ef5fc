"""What `scale` runs, each in a fresh process."""

import resource
import time
from collections.abc import Mapping
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import usage
from benchmarks.workloads import Workload, WrongRows
from lightning_latents import LatentDataset, LatentLoader, Source

_SPARSE_WIDTH = 8  # int64 values in a row
_EPOCH_BATCHES = 20
_FEW_DESCRIPTORS = (256, 256)


def prepare_sparse(path: Path, rows: int) -> dict[str, Any]:
    """A file of holes, but for the rows of the batch that will be read. Returns the state at 90% of the epoch."""

    def state() -> dict[str, Any]:
        loader = LatentLoader(LatentDataset(path), batch_size=1, rank=0, world_size=rows // 10)
        list(islice(loader, 9))
        return loader.state_dict()

    path.parent.mkdir()
    offset = np.lib.format.open_memmap(path, "w+", np.int64, (rows, _SPARSE_WIDTH)).offset
    with path.open("r+b") as stream:
        for row in _resumed_batch(path, state())["_row"].tolist():
            stream.seek(offset + 8 * _SPARSE_WIDTH * row)
            stream.write(np.full(_SPARSE_WIDTH, row).tobytes())
    return state()


def resume_sparse(path: Path, state: dict[str, Any]) -> tuple[float, int]:
    """Seconds, and private bytes added."""
    before, start = usage.private_bytes(usage.family()), time.perf_counter()
    loader = _resumed(path, state)
    batch = next(batches := iter(loader))
    seconds = time.perf_counter() - start
    added = usage.private_bytes(usage.family()) - before
    del batches
    if not (batch["row"] == batch["_row"][:, None]).all() or len(set(batch["_row"].tolist())) != 64:
        raise WrongRows(f"The first batch of {path} is wrong.")
    return seconds, added


def _resumed(path: Path, state: dict[str, Any]) -> LatentLoader:
    loader = LatentLoader(LatentDataset(path), batch_size=64, rank=1000, world_size=1024, metadata=True)
    loader.load_state_dict(state)
    return loader


def _resumed_batch(path: Path, state: dict[str, Any]) -> Any:
    return next(iter(_resumed(path, state)))


def open_shards(folder: Path) -> float:
    """Seconds to make a loader."""
    resource.setrlimit(resource.RLIMIT_NOFILE, _FEW_DESCRIPTORS)
    start = time.perf_counter()
    _loader = LatentLoader(_stacked(folder), batch_size=1)
    return time.perf_counter() - start


def read_shards(folder: Path, workload: Workload) -> float:
    """Seconds to read an epoch."""
    resource.setrlimit(resource.RLIMIT_NOFILE, _FEW_DESCRIPTORS)
    loader = LatentLoader(_stacked(folder), batch_size=workload.batch_size, drop_last=False)
    opened = time.perf_counter()
    batches = list(loader)
    done = time.perf_counter()
    for batch in batches[:-1]:
        workload.check(batch)
    if sorted(np.concatenate([workload.identify(batch) for batch in batches]).tolist()) != list(range(workload.rows)):
        raise WrongRows(f"An epoch of {folder} does not hold each row once.")
    return done - opened


def many_epochs(folder: Path, workload: Workload, count: int, options: Mapping[str, Any]) -> list[tuple[int, int]]:
    """Private bytes and descriptors after each epoch."""
    size = workload.batch_size
    loader = LatentLoader(_stacked(folder), batch_size=size, epoch_size=_EPOCH_BATCHES * size, **options)
    used = []
    for _ in range(count):
        for batch in loader:
            last = batch
        workload.check(last)
        used.append((usage.private_bytes(usage.family()), usage.descriptors()))
    return used


def _stacked(folder: Path) -> LatentDataset:
    return LatentDataset(Source(folder, layout="stacked"))
