"""The ranges of `Buckets(edges=)`: what each row measures, and the upper bounds."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import numpy as np

from lightning_latents.config import Buckets, Choice
from lightning_latents.dataset.fields.field import ValueType
from lightning_latents.dataset.fields.reader import SourceReader
from lightning_latents.dataset.lanes.measures import RowNumbers, plain_number, row_lengths, row_numbers
from lightning_latents.dataset.lanes.scan import FieldScan
from lightning_latents.dataset.select.scan import Array
from lightning_latents.errors import LatentsError
from lightning_latents.formats.base import Cells
from lightning_latents.order.selection import AllRows, subsampled

_SAMPLED_ROWS = 2**18  # of all sources together, to choose edges from


def measure(reader: SourceReader, name: str, axis: int) -> RowNumbers:
    """The length of an array, and the value of a single number."""
    scan = FieldScan(reader, name, "bucket_by")
    if axis or scan.type.dtype is None or scan.is_array:
        return row_lengths(reader, name, axis, "bucket_by")
    if isinstance(scan.field, Choice):
        raise scan.drawn_bucket()
    return row_numbers(scan.source, f"values {scan.key}", partial(_values, scan))


def settle_edges(
    measured: Mapping[SourceReader, RowNumbers],
    buckets: Buckets,
    name: str,
    output: ValueType | None,
    saved: tuple[float, ...] | None,
) -> tuple[float, ...]:
    """Upper bounds that hold every row of the field `name`. `saved` are those that the run has chosen before."""
    reader, numbers = max(measured.items(), key=lambda item: item[1].largest)
    largest = min(numbers.largest, _truncated_length(buckets, output))
    if isinstance(buckets.edges, int):
        edges = saved or equal_edges(_sample(list(measured.values())), buckets.edges, largest)
        if buckets.sizes:
            raise LatentsError(
                f"Buckets(sizes=) names ranges by their upper bounds, but with edges={buckets.edges} those depend on "
                f"the data, and differ in validation. Give edges={list(edges)}, which are this data's, or use budget=."
            )
        return (*edges, largest) if largest > edges[-1] else edges

    edges = tuple(buckets.edges or ())
    if largest > edges[-1]:
        raise LatentsError(
            f"Field {name!r} of {reader.source.describe(numbers.row_of_largest)} measures {largest}, but the last of "
            f"Buckets(edges=) is {edges[-1]}. Add the edge {largest}, leave such rows out with where=, or cut long "
            'arrays with Pad("bucket", truncate=True).'
        )
    return edges


def equal_edges(sample: Array, count: int, largest: float) -> tuple[float, ...]:
    """The upper bounds of at most `count` ranges with equal sums. If some numbers are negative, with equal counts."""
    rising = np.sort(sample[np.isfinite(sample)])
    if not len(rising):
        return (largest,)
    totals = np.cumsum(np.minimum(rising, largest, dtype=np.float64) if rising[0] >= 0 else np.ones(len(rising)))
    count = min(count, len(rising))
    inner = rising[np.searchsorted(totals, totals[-1] * np.arange(1, count) / count)]
    return (*(edge for edge in map(plain_number, np.unique(inner)) if edge < largest), largest)


def _sample(sources: Sequence[RowNumbers]) -> Array:
    """The same share of each source's numbers."""
    share = _SAMPLED_ROWS / sum(numbers.selection.count for numbers in sources)
    parts = []
    for numbers in sources:
        picked = subsampled(AllRows(numbers.selection.count), share if share < 1 else None)
        if picked.count:
            parts.append(numbers.take(picked.rows(np.arange(picked.count))))
    return np.concatenate(parts)


def _truncated_length(buckets: Buckets, output: ValueType | None) -> float:
    """The length that the field's `Pad` cuts longer rows to, along the axis of the ranges."""
    if output is None or output.pad is None or not output.pad.truncate:
        return math.inf
    pad = output.pad
    if (pad.axis - buckets.axis) % len(output.shape or ()):
        return math.inf
    if pad.length == "bucket" and isinstance(buckets.edges, tuple):
        return float(buckets.edges[-1])
    return pad.length if isinstance(pad.length, int) else math.inf


def _values(scan: FieldScan) -> Iterator[Array]:
    dtype = "float32" if scan.type.cast == "float32" else "float64"
    for rows, (cells,) in scan.pieces():
        assert isinstance(cells, Cells)
        assert cells.shapes is not None
        is_wrong = (cells.shapes >= 0).any(axis=1)
        if not is_wrong.any():
            values = scan.numbers(cells)[:, 0].astype(dtype)
            is_wrong = np.isnan(values)
        if is_wrong.any():
            raise LatentsError(
                f"{scan.named_by} goes by one number in each row, but {scan.source.describe(int(rows[is_wrong][0]))} "
                "has NaN or an array. Leave such rows out with where= or exclude=."
            )
        yield values
