"""What `rows` runs, each in a fresh process."""

import time
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.workloads import WrongRows
from lightning_latents import LatentDataset, LatentLoader, Source

_CLASSES = 10_000
_SKIP_EVERY = 100
_ROWS_AT_ONCE = 2**16


def write_classes(folder: Path, rows: int, width: int) -> None:
    """Each class has a row. The others follow Zipf's law, and all lie in random order."""
    rng = np.random.default_rng(0)
    shares = 1 / np.arange(1, _CLASSES + 1)
    labels = np.append(np.arange(_CLASSES), rng.choice(_CLASSES, rows - _CLASSES, p=shares / shares.sum()))
    folder.mkdir()
    np.save(folder / "label.npy", rng.permutation(labels))
    np.save(folder / "id.npy", np.arange(rows))
    values = np.lib.format.open_memmap(folder / "values.npy", "w+", np.float16, (rows, width))
    for start in range(0, rows, _ROWS_AT_ONCE):
        values[start : start + _ROWS_AT_ONCE] = 1
    values.flush()


def compare(folder: Path, cache: Path, batch_size: int, rounds: int) -> tuple[float, list[dict[str, float]]]:
    """Seconds to open with weights and an empty cache, and for each round the rows a second of a whole epoch."""

    def loader(**settings: Any) -> LatentLoader:
        source = Source(folder, layout="stacked", cache_dir=cache, **settings)
        return LatentLoader(LatentDataset(source), batch_size=batch_size, drop_last=False)

    labels = np.load(folder / "label.npy")
    loaders = {"plain": loader(), "skipping": loader(skip_rows=range(0, len(labels), _SKIP_EVERY))}
    start = time.perf_counter()
    loaders["balanced"] = loader(row_weight="1 / count(label)")
    seconds = time.perf_counter() - start

    counts = {kind: _counts(each, len(labels)) for kind, each in loaders.items()}
    shares = len(labels) / _CLASSES / np.bincount(labels)[labels]
    if np.abs(counts["balanced"] - shares).max() > 1.001 or counts["skipping"][::_SKIP_EVERY].any():
        raise WrongRows(f"The rows of {folder} do not come as often as they should.")
    return seconds, [{kind: len(labels) / _seconds(each) for kind, each in loaders.items()} for _ in range(rounds)]


def _counts(loader: LatentLoader, rows: int) -> np.ndarray:
    """How often each row comes in an epoch."""
    return np.bincount(np.concatenate([batch["id"].numpy().copy() for batch in loader]), minlength=rows)


def _seconds(loader: LatentLoader) -> float:
    start = time.perf_counter()
    for _ in loader:
        pass
    return time.perf_counter() - start
