"""Sort an array's elements by label, such as their lane, pass or source."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import numpy.typing as npt

from lightning_latents.arrays import Ints


def groups(labels: Ints) -> Iterator[tuple[int, Ints | slice]]:
    """Each label with the elements that have it: a slice of everything in the common case of a single label."""
    if not len(labels):
        return
    low = int(labels.min())
    high = int(labels.max())
    if low == high:
        yield low, slice(None)
        return
    # NumPy sorts 16-bit integers by radix, several times faster.
    sort_keys = (labels - low).astype(np.uint16) if high - low < 2**16 else labels
    order = np.argsort(sort_keys, kind="stable")
    edges = np.flatnonzero(np.diff(labels[order])) + 1
    for members in np.split(order, edges):
        yield int(labels[members[0]]), members


def distinct(labels: Ints) -> tuple[Ints, Ints]:
    """The distinct labels in rising order, and each element's place among them. There must be at least one."""
    low = int(labels.min())
    span = int(labels.max()) - low + 1
    if span == 1:
        return labels[:1], np.zeros_like(labels)
    if span > 4 * len(labels):
        return np.unique(labels, return_inverse=True)
    offsets = labels - low
    is_present = np.zeros(span, bool)
    is_present[offsets] = True
    return low + np.flatnonzero(is_present), (np.cumsum(is_present) - 1)[offsets]


def each(table: npt.NDArray[Any], which: Ints) -> Any:
    """`table[which]`, or the entry itself if there is only one. NumPy is much faster with a scalar."""
    return table[0] if len(table) == 1 else table.take(which)


def ramps(counts: Ints) -> tuple[Ints, Ints]:
    """For runs of these lengths, end to end: each element's run, and its place within it."""
    runs = np.repeat(np.arange(len(counts)), counts)
    return runs, np.arange(len(runs)) - np.repeat(np.cumsum(counts) - counts, counts)
