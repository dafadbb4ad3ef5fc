"""The picture of `inspect --plot`. Matplotlib is an extra, so it is imported late."""

from collections.abc import Mapping
from itertools import islice
from pathlib import Path

import numpy as np

from lightning_latents.cli.inspect.uneven.spread import Spread
from lightning_latents.cli.plots import save_plot
from lightning_latents.errors import printable

_MOST_FIELDS = 12
_MOST_SHAPES = 20
_MOST_BINS = 64


def plot(path: Path, spreads: Mapping[str, Spread]) -> None:
    """A panel for each spread, under its title."""
    from matplotlib.figure import Figure

    shown = list(spreads.items())[:_MOST_FIELDS]
    figure = Figure(figsize=(7, 2.8 * len(shown)), layout="constrained")
    for place, (title, spread) in enumerate(shown):
        axes = figure.add_subplot(len(shown), 1, place + 1)
        if spread.axis is None:
            counts = dict(islice(spread.describe()["counts"].items(), _MOST_SHAPES))
            axes.bar(range(len(counts)), list(counts.values()))
            axes.set_xticks(range(len(counts)), list(counts), rotation=45, horizontalalignment="right")
            axes.set_xlabel("shape")
        else:
            lengths = spread.lengths
            width = -(-(int(np.ptp(lengths)) + 1) // _MOST_BINS)
            axes.hist(lengths, (np.arange(lengths.min(), lengths.max() + width + 1, width) - 0.5).tolist())
            axes.set_xlabel(f"length along axis {spread.axis}")
        axes.set_title(printable(title), parse_math=False)
        axes.set_ylabel("rows")
        axes.grid(axis="y", alpha=0.3)
    save_plot(figure, path)
