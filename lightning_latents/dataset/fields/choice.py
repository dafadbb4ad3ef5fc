"""Draw one of several stored variants for each row, before any of them is read."""

from collections.abc import Sequence
from typing import cast

import numpy as np

from lightning_latents.arrays import Ints
from lightning_latents.config import Choice, Field
from lightning_latents.dataset.batch.tensors import shape_of
from lightning_latents.dataset.fields.field import Values, field_reader, merge_types, merge_values
from lightning_latents.dataset.source import OpenSource
from lightning_latents.errors import LatentsError
from lightning_latents.formats.base import Cells
from lightning_latents.order.groups import groups
from lightning_latents.order.hashing import Stream, hash_arrays, hash_text, uniform
from lightning_latents.storage.memory.spans import Spans

# For each group: the first of its fields, and how many variants each row has of that.
GroupCounts = dict[str, tuple[str, Ints]]


class ChoiceReader:
    def __init__(self, source: OpenSource, output: str, choice: Choice, sample: Ints) -> None:
        self._source, self._output, self.choice = source, output, choice
        self.options = cast(Sequence[Field], choice.options)
        self._readers = [field_reader(source, output, option, sample) for option in self.options]
        self.stored_names = [name for reader in self._readers for name in reader.stored_names]
        self._key = hash_text(f"field {output}" if choice.group is None else f"group {choice.group}")
        self.type = merge_types(output, {f"option {n}": reader.type for n, reader in enumerate(self._readers)})
        if choice.axis is not None and self.type.kind not in ("array", "object"):
            raise LatentsError(f"Field {output!r} of source {source.name!r} holds {self.type}, which has no axis.")

    def read(self, rows: Ints, seeds: Ints | None, seen: GroupCounts) -> Values:
        """With no seeds, as in evaluation, every row takes the first variant. One read of some rows shares `seen`."""
        if self.choice.axis is None:
            return self.read_options(rows, self._draw(rows, seeds, np.full(len(rows), len(self._readers)), seen))
        values = self._readers[0].read(rows)
        counts = self._checked(rows, _count_variants(values, self.choice.axis), values)
        return _take_along_axis(values, self.choice.axis, counts, self._draw(rows, seeds, counts, seen))

    def read_options(self, rows: Ints, options: Ints) -> Values:
        parts = [
            (members, self._readers[n].read(rows[members]), self._readers[n].type) for n, members in groups(options)
        ]
        return merge_values(len(rows), parts, self.type)

    def _draw(self, rows: Ints, seeds: Ints | None, counts: Ints, seen: GroupCounts) -> Ints:
        if self.choice.group is not None:
            other, other_counts = seen.setdefault(self.choice.group, (self._output, counts))
            if (differs := counts != other_counts).any():
                first = int(differs.argmax())
                raise LatentsError(
                    f"In {self._source.describe(int(rows[first]))}, {other!r} has {other_counts[first]} variants but "
                    f"{self._output!r} has {counts[first]}, so they cannot share the draw of group "
                    f"{self.choice.group!r}. Store as many of each, or give them different groups."
                )
        if seeds is None:
            return np.zeros_like(counts)
        draws = uniform(hash_arrays(Stream.CHOICE, self._key, seeds))
        if self.choice.weights is None:
            return (draws * counts).astype(np.int64)
        ends = np.cumsum(self.choice.weights)
        return np.searchsorted(ends / ends[-1], draws, side="right")

    def _checked(self, rows: Ints, counts: Ints, values: Values) -> Ints:
        weights = self.choice.weights
        wrong = counts < 1 if weights is None else counts != len(weights)
        if wrong.any():
            first = int(wrong.argmax())
            shapes = values.shapes if isinstance(values, Cells) else None
            found = f"lists {counts[first]} values" if shapes is None else f"has shape {shape_of(shapes[first])}"
            wanted = "at least one variant" if weights is None else f"{len(weights)} variants, one for each weight,"
            raise LatentsError(
                f"Field {self._output!r} of {self._source.describe(int(rows[first]))} {found}, but its Choice needs "
                f"{wanted} along axis {self.choice.axis}. Correct the Choice, or leave the row out."
            )
        return counts


def check_groups(source: OpenSource, choices: Sequence[ChoiceReader]) -> None:
    """Fields of one group move together only if they cut the draw at the same points."""
    seen: dict[str, Choice] = {}
    for choice in (reader.choice for reader in choices):
        if choice.group is None:
            continue
        first = seen.setdefault(choice.group, choice)
        if first.weights != choice.weights:
            raise LatentsError(
                f"The choices of group {choice.group!r} in source {source.name!r} differ in their weights "
                f"({first.weights} and {choice.weights}). Give them the same."
            )


def _count_variants(values: Values, axis: int) -> Ints:
    """0 for a row that lacks the axis."""
    if not isinstance(values, Cells):
        return np.array([len(value) if isinstance(value, list | tuple) and not axis else 0 for value in values])
    shapes = values.shapes
    assert shapes is not None
    if not -shapes.shape[1] <= axis < shapes.shape[1]:
        return np.zeros(len(shapes), np.int64)
    counts: Ints = shapes[:, axis] * (shapes >= 0).all(axis=1)
    return counts


def _take_along_axis(values: Values, axis: int, counts: Ints, picks: Ints) -> Values:
    if not isinstance(values, Cells):
        return np.fromiter((value[pick] for value, pick in zip(values, picks, strict=True)), object, len(picks))
    shapes = values.shapes
    assert shapes is not None
    # The chosen slice is one piece for each element of the axes before it.
    pieces = shapes[:, : axis % shapes.shape[1]].prod(axis=1)
    piece_sizes = values.spans.sizes // np.maximum(pieces * counts, 1)
    owner = np.repeat(np.arange(len(picks)), pieces)
    number = np.arange(len(owner)) - np.repeat(np.cumsum(pieces) - pieces, pieces)
    spans = values.spans[owner].narrow((number * counts[owner] + picks[owner]) * piece_sizes[owner], piece_sizes[owner])
    if (pieces != 1).any():
        is_even = (piece_sizes == piece_sizes[0]).all()
        packed = spans.gather(int(piece_sizes[0])).reshape(-1) if is_even else b"".join(spans.to_bytes())
        sizes = pieces * piece_sizes
        spans = Spans.within(packed, np.cumsum(sizes) - sizes, sizes)
    return Cells(spans, np.delete(shapes, axis, axis=1))
