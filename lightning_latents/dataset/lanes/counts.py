"""What each row counts for in `loss_weight`: in a table, from which any rank can sum up a step, and as it is read."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, cast

import numpy as np
import torch

from lightning_latents.arrays import Ints
from lightning_latents.config import Choice
from lightning_latents.dataset.batch.axis import leading_runs
from lightning_latents.dataset.batch.chunk import Chunk
from lightning_latents.dataset.batch.padding import mask_name, padded_length
from lightning_latents.dataset.batch.tensors import element_counts
from lightning_latents.dataset.fields.declared import options_of
from lightning_latents.dataset.fields.field import ValueType
from lightning_latents.dataset.fields.reader import SourceReader
from lightning_latents.dataset.lanes.measures import RowNumbers, row_numbers
from lightning_latents.dataset.lanes.scan import FieldScan
from lightning_latents.errors import LatentsError
from lightning_latents.formats.base import Cells
from lightning_latents.order.plans.plan import Draws, measured
from lightning_latents.order.recipe import Recipe
from lightning_latents.order.selection import Selection

_ROWS = "rows"
_IGNORED = -100  # the label that PyTorch's losses leave out
_SIGNED = ("int8", "int16", "int32", "int64")
_LARGEST_COUNT = 2**40  # so that no step's sum overflows


class LossCounts:
    """A row counts 1, the number that a field holds, or the elements of a field's array that are not -100."""

    def __init__(
        self, setting: str, readers: Sequence[SourceReader], outputs: Mapping[str, ValueType], training: bool
    ) -> None:
        self.field = None if setting == _ROWS else setting
        self._training = training
        self._output = outputs.get(setting) if self.field else None
        self._limit = _limit(self._output)
        self._counts: dict[int, RowNumbers] = {}  # by the source's number
        self._work: dict[int, RowNumbers] = {}
        self._counts_elements = False
        self._is_drawn = False
        for number, reader in enumerate(readers):
            if self.field and reader.source.selection.count:
                self._measure(number, reader, self.field)

    def added_to(self, recipe: Recipe, selections: Sequence[Selection]) -> Recipe:
        """The recipe with the counts and the work of each lane's rows, which `selections` has."""
        lanes = list(recipe.lanes)
        for place, lane in enumerate(lanes):
            if lane.source in self._counts:
                lane = replace(lane, counts=self._counts[lane.source].of_lane(selections[place]))
            if lane.source in self._work:
                lane = replace(lane, work=self._work[lane.source].of_lane(selections[place]))
            lanes[place] = lane
        return replace(recipe, lanes=tuple(lanes))

    def of_draws(self, recipe: Recipe, draws: Draws, chunk: Chunk) -> Ints:
        """The count of each drawn row, as `chunk` has found it. A repeat that only keeps a rank in step has none."""
        if self._is_drawn:
            assert self._output is not None
            counts = _terms(chunk.cells(str(self.field)), str(self._output.dtype), self._limit)
        else:
            counts = measured([lane.counts for lane in recipe.lanes], draws)
        return counts * draws.valid

    def of_result(self, row: Any) -> int | None:
        """The count of what a per-row transform has made of a row. It is None if that does not show it."""
        if not self._counts_elements or not isinstance(row, Mapping) or self.field not in row:
            return None
        values = torch.as_tensor(row[self.field])
        is_counted = torch.ones_like(values, dtype=torch.bool)
        if str(values.dtype).removeprefix("torch.") in _SIGNED:
            is_counted = values != _IGNORED
        pad = self._output and self._output.pad
        if pad and isinstance(pad.length, int) and pad.value != _IGNORED:  # Any other is padded after the transform.
            mask = row.get(mask_name(str(self.field), pad))
            if mask is None or values.shape[pad.axis :][:1] != (len(mask),):
                return None
            return int(is_counted.movedim(pad.axis, 0)[torch.as_tensor(mask, dtype=torch.bool)].sum())
        if self._limit and -values.dim() <= self._limit[0] < values.dim():
            axis, length = self._limit
            is_counted = is_counted.movedim(axis, 0)[:length]
        return int(is_counted.sum())

    def _measure(self, number: int, reader: SourceReader, name: str) -> None:
        if reader.source.dataset is not None and name not in reader.source.table.fields:
            raise LatentsError(
                f"loss_weight needs the count of every row to be known before any row is fetched, but source "
                f"{reader.source.name!r} is a dataset of your own. Join a table with a column {name!r} to it, or use "
                "loss_weight='rows'."
            )
        scan = FieldScan(reader, name, "loss_weight")
        if scan.type.dtype is None:
            raise LatentsError(
                f"{scan.named_by} holds {scan.type} values. Name a field with a count or an array in each row, or use "
                "loss_weight='rows'."
            )
        if scan.is_array:
            self._counts_elements = True
            is_cropped = any(option.crop for option in options_of(scan.field))
            self._is_drawn |= self._training and (is_cropped or isinstance(scan.field, Choice))
            counts = self._table(scan, str(scan.type.dtype))
        else:
            counts = row_numbers(scan.source, f"counts {scan.key}", partial(_stored_counts, scan))
        self._counts[number] = counts
        counts.file.files.release()

        is_even = self._output is not None and scan.is_array and (self._output.stacked or self._output.pack)
        if self._training and not is_even:
            self._work[number] = self._table(scan, None) if scan.is_array else counts
            self._work[number].file.files.release()

    def _table(self, scan: FieldScan, dtype: str | None) -> RowNumbers:
        """With no `dtype`, values of -100 count too. In training, a `Choice` has the mean of its variants."""
        dtype = dtype if dtype in _SIGNED else None
        variants = slice(None if self._training or not isinstance(scan.field, Choice) else 1)

        def find() -> Iterator[Ints]:
            for _, found in scan.pieces():
                terms = [_terms(cast(Cells, cells), dtype, self._limit) for cells in found[variants]]
                yield -(-np.sum(terms, axis=0) // len(terms))

        return row_numbers(scan.source, f"terms {dtype} {self._limit} {variants.stop} {scan.key}", find)


def _limit(output: ValueType | None) -> tuple[int, int] | None:
    """The axis along which longer rows are cut, and the length that they are cut to."""
    if output and output.pack and output.pack.truncate:
        return output.pack.axis, output.pack.length
    if output and output.pad and output.pad.truncate and output.pad.length != "longest":
        return output.pad.axis, padded_length(output.pad, sys.maxsize)
    return None


def _terms(cells: Cells, dtype: str | None, limit: tuple[int, int] | None) -> Ints:
    """The elements of each row that reach a batch, less those that are -100."""
    assert cells.shapes is not None
    counts = element_counts(cells.shapes)
    owners = np.arange(len(counts))
    spans = cells.spans
    if limit and -cells.shapes.shape[1] <= limit[0] < cells.shapes.shape[1]:
        axis, length = limit
        lengths = cells.shapes[:, axis]
        kept = np.minimum(lengths, length)
        counts = counts // np.maximum(lengths, 1) * kept
        owners, spans = leading_runs(spans, cells.shapes[:, :axis].prod(axis=1), lengths, kept)
    if dtype not in _SIGNED:
        return counts

    values = spans.concatenated().view(dtype)
    stops = np.cumsum(spans.sizes)
    ignored = np.flatnonzero(values == _IGNORED) * values.itemsize
    in_runs = np.diff(np.searchsorted(ignored, stops), prepend=0)
    return counts - np.bincount(owners, in_runs, len(counts)).astype(np.int64)


def _stored_counts(scan: FieldScan) -> Iterator[Ints]:
    if isinstance(scan.field, Choice):
        raise LatentsError(
            f"{scan.named_by} is a Choice of single numbers. Name the field of arrays that they are the counts of."
        )
    for rows, (cells,) in scan.pieces():
        assert isinstance(cells, Cells)
        assert cells.shapes is not None
        is_array = (cells.shapes >= 0).any(axis=1)
        values = np.full(len(rows), np.nan) if is_array.any() else scan.numbers(cells)[:, 0].astype(np.float64)
        is_wrong = is_array if is_array.any() else (values != np.floor(values).clip(0, _LARGEST_COUNT))
        if is_wrong.any():
            place = int(is_wrong.argmax())
            found = "an array" if is_array.any() else f"{values[place]:g}"
            raise LatentsError(
                f"{scan.named_by} needs a whole number, 0 or more, in each row, but field {scan.name!r} of "
                f"{scan.source.describe(int(rows[place]))} is {found}. Mend it, or leave such rows out with where=."
            )
        yield values.astype(np.int64)
