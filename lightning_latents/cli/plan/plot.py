"""The picture of `plan --plot`. Matplotlib is an extra, so it is imported late."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from lightning_latents.cli.plan.course import Course
from lightning_latents.cli.plots import save_plot
from lightning_latents.errors import printable

_MOST_IN_LEGEND = 20


def plot(path: Path, course: Course, names: Sequence[str], pass_items: np.ndarray) -> None:
    """Each source's share of the steps, stacked, and below that its passes."""
    from matplotlib import colormaps
    from matplotlib.figure import Figure

    served = course.served_by(course.marks)
    items = np.diff(served, axis=0, append=2 * served[-1:] - served[-2:-1])  # the last stair is drawn to its end
    shares = items / items.sum(axis=1, keepdims=True)
    palette = colormaps["tab10" if len(names) <= 10 else "tab20"]
    colours = [palette(place % palette.N) for place in range(len(names))]

    figure = Figure(figsize=(8, 5), layout="constrained")
    above, below = figure.subplots(2, sharex=True)
    areas = above.stackplot(course.marks, 100 * shares.T, colors=colours, step="post", linewidth=0)
    above.set(ylabel="share (%)", ylim=(0, 100))
    below.set_prop_cycle(color=colours)
    below.plot(course.marks, served / pass_items)
    below.set(xlabel="step", ylabel="passes", xlim=(0, course.steps), ylim=(0, None))
    below.grid(alpha=0.3)
    labels = [printable(name) for name in names[:_MOST_IN_LEGEND]]
    legend = figure.legend(areas[:_MOST_IN_LEGEND], labels, loc="outside right upper", frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)
    save_plot(figure, path)
