"""Rows as they lie along the one axis in which those of a batch differ."""

from typing import NamedTuple

import numpy as np

from lightning_latents.arrays import Ints, numbered_repeats
from lightning_latents.dataset.batch.form import BatchForm, LocatedField
from lightning_latents.dataset.batch.tensors import shape_of
from lightning_latents.errors import LatentsError
from lightning_latents.storage.memory.spans import Spans


class Purpose(NamedTuple):
    """How the errors end: for a row that lacks the axis, and for rows that differ along another."""

    if_lacking: str
    if_differing: str


class Axis:
    """A row is a number of runs, one for each element of the axes before this one, and a run is a number of steps.

    `lengths` has each row's steps. `runs` and `step_elements` have an entry for each batch, whose rows agree on them.
    """

    def __init__(self, field: LocatedField, axis: int, form: BatchForm, purpose: Purpose) -> None:
        self._shapes = field.shapes[form.starts]
        ranks = (self._shapes >= 0).sum(axis=1)
        is_lacking = (axis < -ranks) | (axis >= ranks)
        if is_lacking.any():
            place = form.bounds[is_lacking.argmax()]
            raise LatentsError(
                f"Field {field.name!r} has shape {shape_of(field.shapes[place])} in {field.describe(place)}, so no "
                f"axis {axis} {purpose.if_lacking}"
            )
        self._axes = axis % ranks
        row_axes = self._axes[form.batch_numbers]
        self.lengths: Ints = field.shapes[np.arange(len(row_axes)), row_axes]

        differs = self.lengths < 0
        for number, sizes in enumerate(field.shapes.T):
            differs |= (sizes != self._shapes[:, number][form.batch_numbers]) & (row_axes != number)
        if differs.any():
            place = int(differs.argmax())
            first = form.bounds[form.batch_numbers[place]]
            raise LatentsError(
                f"Field {field.name!r} has shape {shape_of(field.shapes[place])} in {field.describe(place)} and "
                f"{shape_of(field.shapes[first])} in {field.describe(first)}. {purpose.if_differing.format(axis=axis)}"
            )

        numbers = np.arange(self._shapes.shape[1])
        self.runs: Ints = self._shapes.prod(axis=1, where=numbers < self._axes[:, None])
        self.step_elements: Ints = np.abs(self._shapes).prod(axis=1, where=numbers > self._axes[:, None])

    def batch_shapes(self, counts: Ints, lengths: Ints) -> Ints:
        """A line for each batch, if it has so many rows of such a length. It is filled up as in `Cells.shapes`."""
        shapes = np.column_stack([counts, self._shapes])
        shapes[np.arange(len(shapes)), self._axes + 1] = lengths
        return shapes


def leading_runs(rows: Spans, runs: Ints, lengths: Ints, kept: Ints) -> tuple[Ints, Spans]:
    """The first `kept` steps of each run of each row. Returns each run's row, and the runs."""
    steps = rows.sizes // np.maximum(runs * lengths, 1)
    owners, numbers = numbered_repeats(runs)
    return owners, rows[owners].narrow(numbers * (lengths * steps)[owners], (kept * steps)[owners])
