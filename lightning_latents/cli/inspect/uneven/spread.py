"""The shapes of a config's uneven fields, in as many rows as are cheap to look at."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from lightning_latents.arrays import Ints
from lightning_latents.config import Pad
from lightning_latents.dataset.dataset import LatentDataset
from lightning_latents.dataset.fields.schema import row_shapes

_MOST_BARS = 10


@dataclass(frozen=True)
class Spread:
    """The shape of one field in each measured row. Not all are the same."""

    name: str
    shapes: list[tuple[int, ...]]
    pad: Pad | None

    @property
    def axis(self) -> int | None:
        """The axis along which the rows differ, if there is only one."""
        distinct = set(self.shapes)
        if len(set(map(len, distinct))) > 1:
            return None
        axes = [axis for axis, sizes in enumerate(zip(*distinct, strict=True)) if len(set(sizes)) > 1]
        return axes[0] if len(axes) == 1 else None

    @property
    def lengths(self) -> Ints:
        assert self.axis is not None
        return np.array(self.shapes)[:, self.axis]

    @property
    def elements(self) -> Ints:
        counts = {shape: int(np.prod(shape)) for shape in set(self.shapes)}
        return np.array([counts[shape] for shape in self.shapes])

    def describe(self) -> dict[str, Any]:
        """`counts` has the rows of each shape, commonest first, or of each of a few ranges of length."""
        described = {"rows": len(self.shapes), "axis": self.axis}
        if self.axis is None:
            names = Counter("x".join(map(str, shape)) for shape in self.shapes)
            return described | {"counts": dict(names.most_common())}
        lengths = self.lengths
        return described | {
            "shortest": int(lengths.min()),
            "median": int(np.median(lengths)),
            "mean": round(float(lengths.mean()), 1),
            "longest": int(lengths.max()),
            "counts": _histogram(lengths),
        }


def uneven_fields(dataset: LatentDataset) -> list[str]:
    arrays = {name: output.shape for name, output in dataset._outputs.items() if output.cast}
    return [name for name, shape in arrays.items() if shape is None or None in shape]


def measure(dataset: LatentDataset) -> list[Spread]:
    """From all rows of a dataset of one source. Of a `Choice`, the variants count alike."""
    (reader,) = dataset._readers
    rows = reader.source.served.rows(np.arange(reader.source.served.count))
    spreads = [
        Spread(name, list(row_shapes(reader, name, rows)), dataset._outputs[name].pad)
        for name in uneven_fields(dataset)
    ]
    return [spread for spread in spreads if len(set(spread.shapes)) > 1]


def _histogram(lengths: Ints) -> dict[str, int]:
    distinct, counts = np.unique(lengths, return_counts=True)
    if len(distinct) <= _MOST_BARS:
        return {str(length): count for length, count in zip(distinct.tolist(), counts.tolist(), strict=True)}
    width = power_of_two(lengths.max() / _MOST_BARS)
    bars = np.maximum(lengths - 1, 0) // width
    return {f"up to {(bar + 1) * width}": int((bars == bar).sum()) for bar in range(bars.min(), bars.max() + 1)}


def power_of_two(least: float) -> int:
    return 1 << (max(int(np.ceil(least)), 1) - 1).bit_length()
