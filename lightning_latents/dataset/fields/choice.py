"""Draw one of several stored variants for each row, before any of them is read."""

from collections.abc import Sequence

import numpy as np

from lightning_latents.arrays import Ints
from lightning_latents.config import Choice
from lightning_latents.dataset.batch.tensors import shape_of
from lightning_latents.dataset.fields.declared import options_of
from lightning_latents.dataset.fields.factory import field_reader
from lightning_latents.dataset.fields.field import Values, merge_types, merge_values
from lightning_latents.dataset.fields.lists import list_reader
from lightning_latents.dataset.source import OpenSource
from lightning_latents.errors import LatentsError
from lightning_latents.formats.base import Cells
from lightning_latents.order.groups import groups
from lightning_latents.order.hashing import Stream, hash_arrays, hash_text, uniform

# For each group: the first of its fields, and how many variants each row has of that.
GroupCounts = dict[str, tuple[str, Ints]]


class ChoiceReader:
    """Reads one `Choice`. Its variants are either several stored fields, or the slices of one along an axis."""

    def __init__(self, source: OpenSource, output: str, choice: Choice, sample: Ints) -> None:
        self.choice = choice
        self._source = source
        self._output = output
        options = options_of(choice)
        self._lists = list_reader(source, options[0], sample) if choice.axis == 0 else None
        self._readers = [self._lists or field_reader(source, output, option, sample) for option in options]
        self._key = hash_text(f"field {output}" if choice.group is None else f"group {choice.group}")
        self.stored_names = [name for reader in self._readers for name in reader.stored_names]
        types = {f"option {number}": reader.type for number, reader in enumerate(self._readers)}
        self.type = merge_types(output, types)
        if choice.axis is not None and self.type.kind not in ("array", "object"):
            raise LatentsError(f"Field {output!r} of source {source.name!r} holds {self.type}, which has no axis.")

    def read(self, rows: Ints, seeds: Ints | None, seen: GroupCounts) -> Values:
        """With no seeds, as in evaluation, every row takes the first variant. One read of some rows shares `seen`."""
        axis = self.choice.axis
        if axis is None:
            counts = np.full(len(rows), len(self._readers))
            return self._read_options(rows, self._draw(rows, seeds, counts, seen))
        if self._lists:
            counts, arrays = self._lists.split(rows)
            self._check_counts(rows, counts, Cells(arrays.spans))
            return self._lists.take(rows, counts, arrays, self._draw(rows, seeds, counts, seen))
        values = self._readers[0].read(rows)
        counts = _count_variants(values, axis)
        self._check_counts(rows, counts, values)
        picks = self._draw(rows, seeds, counts, seen)
        if isinstance(values, Cells):
            return _take_along_axis(values, axis, counts, picks)
        return np.fromiter((value[pick] for value, pick in zip(values, picks, strict=True)), object, len(picks))

    def variants(self, rows: Ints) -> list[Values]:
        """These rows once for each option. The slices along an axis have one shape, so the first stands for all."""
        if self._lists:  # but not those of a list
            counts, arrays = self._lists.split(rows)
            self._check_counts(rows, counts, Cells(arrays.spans))
            return [self._lists.take(rows, counts, arrays, pick % counts) for pick in range(counts.max())]
        if self.choice.axis is not None:
            return [self.read(rows, None, {})]
        return [self._read_options(rows, np.full_like(rows, option)) for option in range(len(self._readers))]

    def check_selected_rows(self) -> None:
        for reader in self._readers:
            reader.check_selected_rows()

    def _read_options(self, rows: Ints, options: Ints) -> Values:
        parts = []
        for option, members in groups(options):
            reader = self._readers[option]
            parts.append((members, reader.read(rows[members]), reader.type))
        return merge_values(len(rows), parts, self.type)

    def _draw(self, rows: Ints, seeds: Ints | None, counts: Ints, seen: GroupCounts) -> Ints:
        self._check_group(rows, counts, seen)
        if seeds is None:
            return np.zeros_like(counts)
        draws = uniform(hash_arrays(Stream.CHOICE, self._key, seeds))
        if self.choice.weights is None:
            return (draws * counts).astype(np.int64)
        ends = np.cumsum(self.choice.weights)
        return np.searchsorted(ends / ends[-1], draws, side="right")

    def _check_group(self, rows: Ints, counts: Ints, seen: GroupCounts) -> None:
        if self.choice.group is None:
            return
        other, other_counts = seen.setdefault(self.choice.group, (self._output, counts))
        differs = counts != other_counts
        if differs.any():
            first = int(differs.argmax())
            raise LatentsError(
                f"In {self._source.describe(int(rows[first]))}, {other!r} has {other_counts[first]} variants but "
                f"{self._output!r} has {counts[first]}, so they cannot share the draw of group "
                f"{self.choice.group!r}. Store as many of each, or if they need not belong together, give them "
                "different groups."
            )

    def _check_counts(self, rows: Ints, counts: Ints, values: Values) -> None:
        weights = self.choice.weights
        is_wrong = counts < 1 if weights is None else counts != len(weights)
        if not is_wrong.any():
            return
        first = int(is_wrong.argmax())
        found = f"lists {counts[first]} values"
        if isinstance(values, Cells) and values.shapes is not None:
            found = f"has shape {shape_of(values.shapes[first])}"
        elif not isinstance(values, Cells) and values[first] is None:
            found = "is null"
        wanted = "at least one variant" if weights is None else f"{len(weights)} variants, one for each weight,"
        raise LatentsError(
            f"Field {self._output!r} of {self._source.describe(int(rows[first]))} {found}, but its Choice needs "
            f"{wanted} along axis {self.choice.axis}. Correct the Choice, or leave the row out with exclude=."
        )


def check_groups(source: OpenSource, readers: Sequence[ChoiceReader]) -> None:
    """Refuse a group whose choices differ in their weights: they would cut the shared draw at different points."""
    firsts: dict[str, Choice] = {}
    for reader in readers:
        choice = reader.choice
        if choice.group is None:
            continue
        first = firsts.setdefault(choice.group, choice)
        if first.weights != choice.weights:
            raise LatentsError(
                f"The choices of group {choice.group!r} in source {source.name!r} differ in their weights "
                f"({first.weights} and {choice.weights}). Give them the same."
            )


def _count_variants(values: Values, axis: int) -> Ints:
    """Each row's length along the axis, or 0 if it lacks the axis."""
    if not isinstance(values, Cells):
        return np.array([len(value) if isinstance(value, list | tuple) and not axis else 0 for value in values])
    shapes = values.shapes
    assert shapes is not None
    rank = shapes.shape[1]
    if not -rank <= axis < rank:
        return np.zeros(len(shapes), np.int64)
    has_full_rank = (shapes >= 0).all(axis=1)
    counts: Ints = shapes[:, axis] * has_full_rank
    return counts


def _take_along_axis(cells: Cells, axis: int, counts: Ints, picks: Ints) -> Cells:
    """Each row's slice `picks` of `counts`. It lies in one piece for each element of the axes before `axis`."""
    shapes = cells.shapes
    assert shapes is not None
    pieces = shapes[:, : axis % shapes.shape[1]].prod(axis=1)
    piece_sizes = cells.spans.sizes // np.maximum(pieces * counts, 1)
    owners = np.repeat(np.arange(len(picks)), pieces)
    numbers_in_row = np.arange(len(owners)) - np.repeat(np.cumsum(pieces) - pieces, pieces)
    starts = (numbers_in_row * counts[owners] + picks[owners]) * piece_sizes[owners]
    spans = cells.spans[owners].narrow(starts, piece_sizes[owners])
    if (pieces != 1).any():
        spans = spans.compacted(pieces * piece_sizes)
    return Cells(spans, np.delete(shapes, axis, axis=1))
