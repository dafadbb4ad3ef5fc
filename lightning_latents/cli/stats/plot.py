"""The picture of `stats --plot`. Matplotlib is an extra, so it is imported late."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from lightning_latents.cli.plots import save_plot
from lightning_latents.errors import printable

_MOST_FIELDS = 12
_MOST_BARS = 64


def plot(path: Path, fields: Mapping[str, Mapping[str, Any]]) -> None:
    """A panel for each field that has channels, or for each field if none has."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    with_channels = [name for name, field in fields.items() if field["axis"] is not None]
    names = (with_channels or list(fields))[:_MOST_FIELDS]
    figure = Figure(figsize=(7, 2.6 * max(len(names), 1)), layout="constrained")
    for place, name in enumerate(names):
        axes = figure.add_subplot(len(names), 1, place + 1)
        field = fields[name]
        mean = np.atleast_1d(field["mean"])
        std = np.atleast_1d(field["std"])
        channels = np.arange(len(mean))
        if len(mean) <= _MOST_BARS:
            axes.errorbar(channels, mean, std, fmt="o", capsize=3)
        else:
            axes.fill_between(channels, mean - std, mean + std, alpha=0.3, linewidth=0)
            axes.plot(channels, mean, linewidth=0.8)
        axes.set_title(printable(name), parse_math=False)
        axes.set_xlabel("all values" if field["axis"] is None else f"channel (axis {field['axis']})")
        axes.set_ylabel("mean ± std")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.grid(axis="y", alpha=0.3)
    save_plot(figure, path)
