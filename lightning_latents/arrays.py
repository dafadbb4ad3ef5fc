"""Names for the NumPy arrays that all layers pass around."""

from typing import Protocol

import numpy as np
import numpy.typing as npt

Bytes = npt.NDArray[np.uint8]
Ints = npt.NDArray[np.int64]
Mask = npt.NDArray[np.bool_]


class Column(Protocol):
    """Whole numbers that are looked up by index. A NumPy array is one, and so is a view of a mapped file."""

    def take(self, indices: Ints, /) -> Ints: ...


def numbered_repeats(counts: Ints) -> tuple[Ints, Ints]:
    """Each place as often as it counts, and the number of each repeat: `[2, 1]` gives `[0, 0, 1]` and `[0, 1, 0]`."""
    places = np.repeat(np.arange(len(counts)), counts)
    return places, np.arange(len(places)) - (np.cumsum(counts) - counts)[places]


def repeated(line: Ints | int, count: int) -> Ints:
    """A view of a number or a line, `count` times over. `np.broadcast_to` takes five times as long."""
    values = np.array(line, np.int64)
    view: Ints = np.ndarray((count, *values.shape), np.int64, values, strides=(0, *values.strides))
    view.flags.writeable = False
    return view


def for_each(values: Ints | int, count: int) -> Ints:
    """A number for each of `count` rows, from one for all or from one each."""
    return np.asarray(values, np.int64) if np.ndim(values) else repeated(values, count)


def unrepeated(values: Ints) -> Ints:
    """Only the first entry of an array with stride 0, as `repeated` makes it, and all of any other."""
    return values[:1] if values.strides[0] == 0 else values
