"""What `growth` runs, each in a fresh process."""

import logging
import multiprocessing
import os
import resource
import tempfile
import time
from collections.abc import Callable, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv, parquet
from safetensors.numpy import save_file

from benchmarks import usage
from benchmarks.workloads import Workload, WrongRows
from lightning_latents import Join, LatentDataset, LatentLoader, Source

Opening = tuple[float, int, int]  # CPU seconds, the bytes added at the peak, and the private bytes that stay
Batch = Mapping[str, Any]

_BATCH_SIZE = 64
_BUCKETS = 30
_SAVED_AFTER = 2000  # batches, by which most lanes have moved
_SAVES = 7

logging.getLogger("lightning_latents").setLevel(logging.ERROR)


def write_row_lists(folder: Path, rows: int) -> None:
    """A file of a billion holes, and shuffled lists of its first odd rows."""
    np.lib.format.open_memmap(folder / "value.npy", "w+", np.uint8, (10**9, 1))
    odd = 2 * np.random.default_rng(0).permutation(rows) + 1
    np.save(folder / "odd.npy", odd)
    csv.write_csv(pa.table({"row": odd}), folder / "odd.txt", csv.WriteOptions(include_header=False))


def open_listed(folder: Path, rows: range | Path) -> Opening:
    def is_right(batch: Batch) -> bool:
        return all(row in rows if isinstance(rows, range) else row % 2 for row in batch["_row"].tolist())

    source = Source(folder / "value.npy", rows=rows, cache_dir=folder / "cache")
    return _measure(source, is_right, batches=1, epoch_size=_BATCH_SIZE, shuffle=False)


def write_sources(folder: Path, count: int) -> None:
    """Each has another number of rows, about 20 in each bucket."""
    for number in range(count):
        rows = np.arange(10 * _BUCKETS + number % (20 * _BUCKETS))
        save_file({"label": rows, "bucket": rows % _BUCKETS}, folder / f"{number:04}.safetensors")


def save_mixture(folder: Path) -> tuple[float, list[float], dict[str, Any], list[int]]:
    """Seconds to open and for each of several states. Then the last state, and the labels of the batch after it."""
    start = time.process_time()
    loader = _mixture(folder)
    opening = time.process_time() - start
    batches = iter(loader)
    for _ in islice(batches, min(_SAVED_AFTER, len(loader) // 2)):
        pass
    savings = []
    states: list[dict[str, Any]] = []
    for _ in range(_SAVES):
        next(batches)
        states.clear()
        time.sleep(0.1)  # for the threads that read ahead
        start = time.thread_time()
        states.append(loader.state_dict())
        savings.append(time.thread_time() - start)
    return opening, savings, states[-1], next(batches)["label"].tolist()


def resume_mixture(folder: Path, state: dict[str, Any], labels: list[int]) -> float:
    loader = _mixture(folder)
    start = time.process_time()
    loader.load_state_dict(state)
    batch = next(batches := iter(loader))
    seconds = time.process_time() - start
    del batches
    if batch["label"].tolist() != labels:
        raise WrongRows(f"The first batch after the resume of {folder} is wrong.")
    return seconds


def write_bucketed_shards(folder: Path, shards: int, buckets: int) -> None:
    """Each shard has a row of each bucket."""
    (folder / "shards").mkdir()
    content = {"bucket": np.arange(buckets, dtype=np.int16)}
    for number in range(shards):
        save_file(content, folder / f"shards/{number:05}.safetensors")


def open_bucketed(folder: Path, batches: int) -> Opening:
    source = Source(folder / "shards", layout="stacked", cache_dir=folder / "cache")
    return _measure(
        source, lambda batch: len(batch["bucket"].unique()) == 1, batches, bucket_by="bucket", shuffle="block"
    )


def write_keyed(folder: Path, rows: int) -> None:
    def named(numbers: np.ndarray) -> pa.Array:
        return pc.binary_join_element_wise("image_", pc.utf8_lpad(pa.array(numbers).cast(pa.string()), 9, "0"), "")

    ours = np.arange(rows)
    theirs = np.random.default_rng(0).permutation(rows)
    parquet.write_table(pa.table({"id": named(ours), "label": ours}), folder / "rows.parquet")
    csv.write_csv(
        pa.table({"id": named(theirs), "score": theirs}), folder / "scores.csv", csv.WriteOptions(quoting_style="none")
    )


def open_joined(folder: Path) -> Opening:
    join = Join(folder / "scores.csv", key="id")
    source = Source(folder / "rows.parquet", fields=["label", "score"], join=join, cache_dir=folder / "cache")
    return _measure(source, lambda batch: batch["label"].equal(batch["score"]), batches=1)


def open_glob(folder: Path, data: Path, workload: Workload) -> Opening:
    source = Source(data / "*.npy", layout="samples", cache_dir=folder / "cache")
    return _measure(source, lambda batch: np.array_equal(workload.identify({"": batch["latent"]}), batch["_row"]), 1)


def open_glob_together(folder: Path, data: Path, workload: Workload, ranks: int) -> float:
    """The CPU seconds of all."""
    with multiprocessing.get_context("fork").Pool(ranks, maxtasksperchild=1) as pool:
        openings = pool.starmap(open_glob, [(folder, data, workload)] * ranks, chunksize=1)
    return sum(seconds for seconds, _, _ in openings)


def read_small_column(folder: Path, workload: Workload) -> float:
    """Bytes read per byte used, opening included."""
    before = usage.bytes_from_disk([os.getpid()])
    dataset = LatentDataset(Source(folder, fields=["small"]))
    batches = list(LatentLoader(dataset, batch_size=workload.batch_size, metadata=True))
    read = usage.bytes_from_disk([os.getpid()]) - before
    small = Workload("small", {"small": workload.shapes["small"]}, workload.rows, workload.batch_size)
    for batch in batches:
        small.check({"small": batch["small"], "label": batch["_row"]})
    return read / sum(batch["small"].nbytes for batch in batches)


def _mixture(folder: Path) -> LatentLoader:
    paths = sorted(folder.glob("*.safetensors"))
    sources = [
        Source(path, layout="stacked", weight=1 + number % 7, cache_dir=folder / "cache")
        for number, path in enumerate(paths)
    ]
    return LatentLoader(LatentDataset(sources), batch_size=_BATCH_SIZE, bucket_by="bucket")


def _measure(source: Source, is_right: Callable[[Batch], bool], batches: int, **options: Any) -> Opening:
    """Open the source and read some batches. What any first loader costs, such as imports, is not counted."""
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "few.csv").write_text("id,value\n" + "".join(f"row{row},{row}\n" for row in range(1000)))
        list(LatentLoader(LatentDataset(Source(Path(scratch, "few.csv"), cache_dir=scratch)), batch_size=_BATCH_SIZE))
    private = usage.private_bytes([os.getpid()])
    peak = _peak_bytes()
    start = time.process_time()
    loader = LatentLoader(LatentDataset(source), batch_size=_BATCH_SIZE, metadata=True, **options)
    reader = iter(loader)
    if not all(map(is_right, islice(reader, batches))):
        raise WrongRows(f"A batch of {source.path} is wrong.")
    seconds = time.process_time() - start
    os.sync()  # or the cache's pages, while they wait to be written, would count as private
    return seconds, _peak_bytes() - peak, usage.private_bytes([os.getpid()]) - private


def _peak_bytes() -> int:
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
