"""How much padding each way of batching leaves: `python -m benchmarks.padding [--plot FILE]`.

The lengths are log-normal. Nothing is timed, so every machine gives the same figures.
"""

import argparse
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from lightning_latents import Buckets, Field, LatentDataset, LatentLoader, LatentWriter, Pack, Source

ROWS = 65_536
LONGEST = 4096
BATCH_TOKENS = 16 * LONGEST
WAYS: dict[str, tuple[Field, dict[str, Any]]] = {
    "Padded to the longest": (Field(pad="longest"), {"batch_size": 16}),
    **{
        f"{count} ranges": (
            Field(pad="bucket"),
            {"batch_size": 1024, "bucket_by": Buckets("tokens", edges=count, budget=BATCH_TOKENS)},
        )
        for count in (8, 32)
    },
    "Packed": (Field(), {"batch_size": 16, "pack": Pack("tokens", LONGEST)}),
}
_DRAWN_BATCHES = 4

Tokens = npt.NDArray[np.uint8]  # a batch, in which 0 is padding


def write(folder: Path) -> None:
    """Each row is filled with one number that is not 0."""
    lengths = np.random.default_rng(0).lognormal(6.2, 1, ROWS).astype(int).clip(1, LONGEST)
    with LatentWriter(folder) as writer:
        rows = [torch.full((length,), 1 + row % 255, dtype=torch.uint8) for row, length in enumerate(lengths)]
        writer.write({"tokens": rows})


def batches(folder: Path, way: str) -> Iterator[Tokens]:
    field, settings = WAYS[way]
    dataset = LatentDataset(Source(folder, fields={"tokens": field}))
    return (batch["tokens"].numpy() for batch in LatentLoader(dataset, drop_last=False, **settings))


def real_share(epoch: Iterator[Tokens]) -> float:
    real, places = np.sum([(np.count_nonzero(tokens), tokens.size) for tokens in epoch], axis=0)
    return float(real / places)


def plot(folder: Path, shares: dict[str, float], path: Path) -> None:
    """The first batches of each way, one below the other, so that each has the same height."""
    from matplotlib.colors import ListedColormap
    from matplotlib.figure import Figure

    colours = ListedColormap(["#e4e2e8", "#6b2fd6", "#8a58e2", "#a783ea"])
    figure = Figure(figsize=(9.6, 3.6), layout="constrained")
    for axes, (way, share) in zip(figure.subplots(1, len(shares), sharey=True), shares.items(), strict=True):
        for number, tokens in zip(range(_DRAWN_BATCHES), batches(folder, way), strict=False):
            shades = np.where(tokens == 0, 0, 1 + tokens % 3)
            extent = (0, tokens.shape[1], number + 0.45, number - 0.45)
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
        write(folder)
        shares = {way: real_share(batches(folder, way)) for way in WAYS}
        if args.plot:
            plot(folder, shares, args.plot)
    for way, share in shares.items():
        print(f"{way:<22} {share:6.1%} real tokens")


if __name__ == "__main__":
    main()
