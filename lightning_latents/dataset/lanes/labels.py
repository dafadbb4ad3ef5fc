"""Label each of a source's rows with its bucket: by a field's shape or single value, by a range, or by several."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import numpy.typing as npt

from lightning_latents.arrays import Ints
from lightning_latents.config import Choice
from lightning_latents.config.uneven import number_name
from lightning_latents.dataset.batch.tensors import shape_of
from lightning_latents.dataset.fields.field import Values
from lightning_latents.dataset.lanes.measures import RowNumbers
from lightning_latents.dataset.lanes.scan import FieldScan, is_shaped
from lightning_latents.dataset.source import OpenSource
from lightning_latents.errors import LatentsError
from lightning_latents.formats.base import Cells

_MOST_BUCKETS = 10_000
_ROWS_AT_ONCE = 2**18

Piece = tuple[Sequence[str], Ints]  # the distinct labels of some rows, and which of them each row has
BucketNumbers = npt.NDArray[np.uint16]


class Labeller(Protocol):
    """Labels the selected rows of one source."""

    @property
    def key(self) -> str:
        """All that the labels depend on, for the cache."""

    @property
    def only_label(self) -> str | None:
        """The label of all rows, if it is known without reading them."""

    def pieces(self) -> Iterator[Piece]: ...


@dataclass(frozen=True)
class FieldLabels:
    """A field's shape, as in "4x32x32", or its single value."""

    scan: FieldScan

    @property
    def key(self) -> str:
        return self.scan.key

    @property
    def only_label(self) -> str | None:
        return self._label([self.scan.first_row()])[0][0] if self.scan.has_one_shape else None

    def pieces(self) -> Iterator[Piece]:
        return (self._label(variants) for _, variants in self.scan.pieces())

    def _label(self, variants: list[Values]) -> Piece:
        scan = self.scan
        values, *others = variants
        if isinstance(scan.field, Choice) and not _have_same_shapes(values, others):
            raise scan.drawn_bucket()
        if not isinstance(values, Cells):
            if scan.type.kind != "text":
                raise LatentsError(
                    f"{scan.named_by} holds {scan.type} values, which have no shape. Declare the field in "
                    "fields=: raw bytes with Field(dtype=), and other values with Field(cast=)."
                )
            texts, which = np.unique(values, return_inverse=True)
            return texts.tolist(), which
        assert values.shapes is not None
        if is_shaped(values):
            return _shape_labels(values.shapes)
        numbers, which = np.unique(scan.numbers(values)[:, 0], return_inverse=True)
        return list(map(number_name, numbers.tolist())), which


@dataclass(frozen=True)
class RangeLabels:
    """The first of the edges that a row's number does not exceed. A row above them all gets the last."""

    numbers: RowNumbers
    edges: tuple[float, ...]
    only_label = None

    @property
    def key(self) -> str:
        return f"{self.numbers.key} {self.edges}"

    def pieces(self) -> Iterator[Piece]:
        for part in self.numbers.parts():
            # In the stored precision, a row of 0.1 belongs to the edge 0.1.
            edges = np.array(self.edges[:-1], part.dtype if part.dtype.kind == "f" else None)
            ranges, which = np.unique(np.searchsorted(edges, part), return_inverse=True)
            yield [number_name(self.edges[place]) for place in ranges], which


@dataclass(frozen=True)
class JoinedLabels:
    """Several labels, as in "4x32x32/128"."""

    source: OpenSource
    parts: Sequence[Labeller]

    @property
    def key(self) -> str:
        return ascii([part.key for part in self.parts])

    @property
    def only_label(self) -> str | None:
        labels = [part.only_label for part in self.parts]
        return None if None in labels else joined(map(str, labels))

    def pieces(self) -> Iterator[Piece]:
        numbered = [number_rows(self.source, part) for part in self.parts]
        for start in range(0, self.source.selection.count, _ROWS_AT_ONCE):
            columns = [(labels, numbers[start : start + _ROWS_AT_ONCE]) for labels, numbers in numbered]
            which = np.zeros(len(columns[0][1]), np.int64)
            for labels, numbers in columns:
                _, firsts, which = np.unique(which * len(labels) + numbers, return_index=True, return_inverse=True)
            yield [joined(labels[numbers[first]] for labels, numbers in columns) for first in firsts], which


def joined(parts: Iterable[str]) -> str:
    """The name of a bucket of several fields. Splitting it at "/" gives the parts back, since their own are escaped."""
    return "/".join(part.replace("/", "%2F") for part in parts)


def number_rows(source: OpenSource, labeller: Labeller) -> tuple[list[str], BucketNumbers]:
    """The sorted labels, and for each selected row the place of its label among them."""
    buckets = np.zeros(source.selection.count, np.uint16)
    if labeller.only_label is not None:
        return [labeller.only_label], buckets
    numbers: dict[str, int] = {}  # in the order in which the labels are met
    start = 0
    for labels, which in labeller.pieces():
        found = np.array([numbers.setdefault(label, len(numbers)) for label in labels])
        if len(numbers) > _MOST_BUCKETS:
            raise LatentsError(
                f"bucket_by gives source {source.name!r} over {_MOST_BUCKETS:,} buckets, such as {labels[-1]!r}. "
                "Name a field with few distinct shapes or values, or group them into ranges with Buckets(edges=)."
            )
        buckets[start : start + len(which)] = found[which]
        start += len(which)

    new_numbers = np.argsort([numbers[label] for label in sorted(numbers)])
    for start in range(0, len(buckets), _ROWS_AT_ONCE):
        part = buckets[start : start + _ROWS_AT_ONCE]
        part[:] = new_numbers[part]
    return sorted(numbers), buckets


def _shape_labels(shapes: Ints) -> Piece:
    # As single values, lines sort many times faster than with `axis=0`.
    lines = np.ascontiguousarray(shapes).view(f"V{8 * shapes.shape[1]}")[:, 0]
    _, firsts, which = np.unique(lines, return_index=True, return_inverse=True)
    return ["x".join(map(str, shape_of(shape))) for shape in shapes[firsts]], which


def _have_same_shapes(first: Values, others: list[Values]) -> bool:
    if not is_shaped(first):
        return False
    shapes = [values.shapes if isinstance(values, Cells) else None for values in [first, *others]]
    return all(np.array_equal(np.asarray(shapes[0]), np.asarray(other)) for other in shapes)
