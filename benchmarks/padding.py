"""How much padding each way of batching leaves: `python -m benchmarks.padding [--plot FILE]`.

The lengths are log-normal. Nothing is timed, so every machine gives the same figures.
"""

import argparse
import tempfile
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.uneven_tasks import LONGEST, lengths, write_documents
from benchmarks.workloads import WrongRows
from lightning_latents import Buckets, LatentDataset, LatentLoader, Pack, Source
from lightning_latents.arrays import Ints

_ROWS = 65_536
_BUDGET = 16 * LONGEST
_WAYS: dict[str, tuple[str | None, dict[str, Any]]] = {
    "Padded to the longest": ("longest", {"batch_size": 16}),
    "8 ranges": ("bucket", {"batch_size": 1024, "bucket_by": Buckets("tokens", edges=8, budget=_BUDGET)}),
    "32 ranges": ("bucket", {"batch_size": 1024, "bucket_by": Buckets("tokens", edges=32, budget=_BUDGET)}),
    "Packed": (None, {"batch_size": 16, "pack": Pack("tokens", LONGEST)}),
}
_DRAWN_BATCHES = 4


def real_shares(folder: Path, rows: int) -> dict[str, float]:
    """For each way, the share of an epoch's places that hold a token."""
    shares = {}
    for way in _WAYS:
        real, places = np.sum([(np.count_nonzero(batch), batch.size) for batch in _owners(folder, way)], axis=0)
        if real != lengths(rows).sum():
            raise WrongRows(f"{way}: an epoch of {folder} does not hold each token once.")
        shares[way] = float(real / places)
    return shares


def _owners(folder: Path, way: str) -> Iterator[Ints]:
    """For each batch, which of its rows each place belongs to, counted from 1. Padding is 0."""
    pad, settings = _WAYS[way]
    dataset = LatentDataset(Source(folder, format="megatron", fields={"tokens": {"pad": pad}}))
    for batch in LatentLoader(dataset, drop_last=False, **settings):
        if pad is None:
            yield batch["segment_ids"].numpy()
        else:
            yield batch["tokens_mask"].numpy() * np.arange(1, len(batch["tokens"]) + 1)[:, None]


def plot(folder: Path, shares: dict[str, float], path: Path) -> None:
    """The first batches of each way, one below the other, so that each has the same height."""
    from matplotlib.colors import ListedColormap
    from matplotlib.figure import Figure

    colours = ListedColormap(["#e4e2e8", "#6b2fd6", "#8a58e2", "#a783ea"])
    figure = Figure(figsize=(9.6, 3.6), layout="constrained")
    for axes, (way, share) in zip(figure.subplots(1, len(shares), sharey=True), shares.items(), strict=True):
        for number, owners in enumerate(islice(_owners(folder, way), _DRAWN_BATCHES)):
            shades = np.where(owners == 0, 0, 1 + owners % 3)
            extent = (0, owners.shape[1], number + 0.45, number - 0.45)
            axes.imshow(shades, colours, aspect="auto", interpolation="nearest", vmin=0, vmax=3, extent=extent)
        axes.set(xlim=(0, LONGEST), ylim=(_DRAWN_BATCHES - 0.5, -0.5), xticks=[0, LONGEST // 2, LONGEST])
        axes.set_yticks(range(_DRAWN_BATCHES), [f"batch {number + 1}" for number in range(_DRAWN_BATCHES)])
        axes.set_title(f"{way}\n{1 - share:.1%} padding", fontsize=11)
        axes.tick_params(left=False)
        axes.spines[["top", "right", "left"]].set_visible(False)
    figure.supxlabel("Tokens in purple and padding in grey. The percentages are for a whole epoch.", fontsize=10)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", type=Path, help="a picture to write (needs matplotlib)")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "tokens")
        write_documents(folder, _ROWS, is_sparse=True)
        shares = real_shares(folder, _ROWS)
        if args.plot:
            plot(folder, shares, args.plot)
    for way, share in shares.items():
        print(f"{way:<22} {share:6.1%} real tokens")


if __name__ == "__main__":
    main()
