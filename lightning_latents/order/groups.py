"""Split an array's elements by label, for work that is done once per lane, pass or source."""

from collections.abc import Iterator

import numpy as np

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
