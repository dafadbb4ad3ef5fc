"""Pack the rows that a `transform` returned, or that go to a `collate_fn`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from lightning_latents.arrays import Ints
from lightning_latents.config import Pack
from lightning_latents.config.fields import field_names
from lightning_latents.dataset.batch.form import Batch, BatchForm, Describe, LocatedField
from lightning_latents.dataset.batch.packing import Packed
from lightning_latents.dataset.batch.segments import SEGMENT_FIELDS
from lightning_latents.dataset.batch.tensors import to_cells
from lightning_latents.errors import LatentsError, examples


class PackedRows:
    """The rows of one batch, of which `packs` gives the pack among `count`. Their packed fields are joined at once."""

    def __init__(self, pack: Pack, rows: Sequence[Any], packs: Ints, count: int, describe: Describe) -> None:
        self._names = field_names("pack", pack.fields)
        for place, row in enumerate(rows):
            self._check_fields(row, place, describe)
        columns = {name: [torch.as_tensor(row[name]) for row in rows] for name in self._names}
        fields = []
        for name, column in columns.items():
            dtype = _common_dtype(name, column, describe)
            fields.append(LocatedField(name, to_cells(column), dtype, dtype, describe))
        packed = Packed(pack, fields, BatchForm([0, len(rows)], packs=packs), np.array([count]))
        self._packed = packed.take(0, None)
        self._segments = packed.segments.take(0, None)
        self._others = [{name: value for name, value in row.items() if name not in self._names} for row in rows]
        self._bounds = np.searchsorted(packs, np.arange(count + 1)).tolist()

    def batch(self, collate: Callable[[list[Batch]], Batch]) -> Batch:
        """`collate` gets the rows without their packed fields."""
        return self._packed | collate(self._others) | self._segments

    def by_pack(self) -> list[Batch]:
        """A dict for each pack: its line of each packed field and of the ids, and a list for each other field."""
        lines = self._packed | {name: self._segments[name] for name in ("segment_ids", "position_ids")}
        packs = []
        for number, (start, stop) in enumerate(zip(self._bounds, self._bounds[1:], strict=False)):
            lists = {name: [row[name] for row in self._others[start:stop]] for name in self._others[0]}
            packs.append({name: values[number] for name, values in lines.items()} | lists)
        return packs

    def _check_fields(self, row: Any, place: int, describe: Describe) -> None:
        if not isinstance(row, Mapping) or not all(name in row for name in self._names):
            given = examples(row) if isinstance(row, Mapping) else f"a {type(row).__name__}"
            raise LatentsError(
                f"The transform gave {given} for {describe(place)}. Rows are packed after it, so it must give a dict "
                f"with {examples(self._names)}. For tuples, use as_tuple."
            )
        taken = [name for name in SEGMENT_FIELDS if name in row]
        if taken:
            raise LatentsError(f"pack adds {examples(taken)}, which the transform also gave. Give it another name.")


def _common_dtype(name: str, column: Sequence[torch.Tensor], describe: Describe) -> torch.dtype:
    """An empty list has none of its own."""
    places = [place for place, row in enumerate(column) if row.numel()] or [0]
    dtype = column[places[0]].dtype
    for place in places:
        if column[place].dtype != dtype:
            raise LatentsError(
                f"After the transform, {name!r} is {column[place].dtype} in {describe(place)} but {dtype} in "
                f"{describe(places[0])}. It must give one dtype for a packed field."
            )
    return dtype
