"""What `uneven` runs, each in a fresh process."""

import os
import resource
import struct
import time
from collections.abc import Mapping
from itertools import combinations, islice
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import usage
from benchmarks.workloads import WrongRows
from lightning_latents import Buckets, LatentDataset, LatentLoader, Pack, Source
from lightning_latents.arrays import Ints

LONGEST = 4096
PACKED = {"pack": Pack("tokens", LONGEST), "loss_weight": "tokens"}

_MEGATRON_HEADER = struct.Struct("<9sQBQQ")
_MEGATRON_UINT16 = 8
_RANKS = 64
_PACKS_IN_BATCH = 8
_RANGES = Buckets("tokens", edges=32, budget=_PACKS_IN_BATCH * LONGEST)
# The fields and the loader's settings of each kind of index. Both have about the same tokens in a batch.
_INDEXES: dict[str, tuple[Any, dict[str, Any]]] = {
    "Packs": (None, {"batch_size": _PACKS_IN_BATCH, **PACKED}),
    "Ranges": ({"tokens": {"pad": "bucket"}}, {"batch_size": 256, "bucket_by": _RANGES, "loss_weight": "tokens"}),
}


def lengths(rows: int) -> Ints:
    """Log-normal, with a mean of about 775."""
    return np.random.default_rng(0).lognormal(6.2, 1.0, rows).clip(1, LONGEST).astype(np.int64)


def write_documents(folder: Path, rows: int, is_sparse: bool) -> None:
    """A Megatron pair, in which each token is its row's number. A sparse one is all holes, which read as zeros."""
    sizes = lengths(rows)
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "tokens.idx").open("wb") as index:
        index.write(_MEGATRON_HEADER.pack(b"MMIDIDX", 1, _MEGATRON_UINT16, rows, rows + 1))
        sizes.astype("<i4").tofile(index)
        (2 * (np.cumsum(sizes) - sizes)).tofile(index)
        np.arange(rows + 1).tofile(index)
    with (folder / "tokens.bin").open("wb") as tokens:
        if is_sparse:
            tokens.truncate(2 * int(sizes.sum()))
        else:
            np.repeat(np.arange(rows).astype("<u2"), sizes).tofile(tokens)


def two_passes(folder: Path, shuffle: Any) -> tuple[float, float]:
    """The share of real tokens in the packs, and the share of pairs of companions that meet again in the next pass."""
    loader = LatentLoader(_documents(folder), batch_size=64, shuffle=shuffle, drop_last=False, metadata=True, **PACKED)
    sizes = lengths(len(loader.dataset))
    pairs = []
    for _ in range(2):
        packs = [pack for batch in loader for pack in _checked_packs(batch, sizes, has_tokens=True)]
        if sorted(row for pack in packs for row in pack) != list(range(len(sizes))):
            raise WrongRows(f"An epoch of {folder} does not hold each row once.")
        pairs.append({pair for pack in packs for pair in combinations(sorted(pack), 2)})
    return sizes.sum() / (len(packs) * LONGEST), len(pairs[0] & pairs[1]) / len(pairs[0])


def tokens_a_second(folder: Path, fields: Any, options: Mapping[str, Any]) -> float:
    """Real tokens, over a whole epoch."""
    loader = LatentLoader(_documents(folder, fields=fields), drop_last=False, **options)
    start = time.perf_counter()
    for _ in loader:
        pass
    return int(lengths(len(loader.dataset)).sum()) / (time.perf_counter() - start)


def build_index(kind: str, folder: Path, cache: Path) -> tuple[float, int]:
    """Seconds to open with an empty cache, and the most resident bytes that this adds, mapped files included."""
    before = _peak_bytes()
    start = time.perf_counter()
    _one_rank(kind, folder, cache)
    return time.perf_counter() - start, _peak_bytes() - before


def state_at(kind: str, folder: Path, cache: Path, share: float) -> dict[str, Any]:
    """The state after this share of an epoch's batches."""
    loader = _one_rank(kind, folder, cache)
    for _ in islice(loader, round(share * len(loader))):
        pass
    return loader.state_dict()


def resume(kind: str, folder: Path, cache: Path, state: dict[str, Any]) -> tuple[float, int]:
    """With the index in the cache: seconds to the first batch, and the private bytes that 100 batches add."""
    before = usage.private_bytes([os.getpid()])
    start = time.perf_counter()
    loader = _one_rank(kind, folder, cache)
    loader.load_state_dict(state)
    batches = iter(loader)
    first = next(batches)
    seconds = time.perf_counter() - start
    for _ in islice(batches, 100):
        pass
    added = usage.private_bytes([os.getpid()]) - before
    sizes = lengths(len(loader.dataset))
    if kind == "Packs":
        _checked_packs(first, sizes, has_tokens=False)
    elif not np.array_equal(first["tokens_mask"].sum(1), sizes[first["_row"].numpy()]):
        raise WrongRows(f"The first padded batch of {folder} is wrong.")
    return seconds, added


def _documents(folder: Path, **settings: Any) -> LatentDataset:
    return LatentDataset(Source(folder, format="megatron", **settings))


def _one_rank(kind: str, folder: Path, cache: Path) -> LatentLoader:
    fields, settings = _INDEXES[kind]
    dataset = _documents(folder, fields=fields, cache_dir=cache)
    return LatentLoader(dataset, metadata=True, rank=_RANKS - 1, world_size=_RANKS, **settings)


def _peak_bytes() -> int:
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def _checked_packs(batch: Mapping[str, Any], sizes: Ints, *, has_tokens: bool) -> list[list[int]]:
    """The rows of each pack."""
    rows = batch["_row"].numpy()
    segments = batch["segment_ids"].numpy()
    is_right = np.array_equal(np.bincount(segments.ravel())[1:], sizes[rows])
    if has_tokens:
        is_right &= np.array_equal(batch["tokens"].numpy(), np.append(0, rows % 2**16)[segments])
    if not is_right:
        raise WrongRows(f"The packed batch that starts with row {rows[0]} is wrong.")
    return [pack.tolist() for pack in np.split(rows, segments[1:, 0] - 1)]
