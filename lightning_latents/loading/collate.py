"""Make a batch of the rows that a `transform` returned."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from lightning_latents.config import Pad
from lightning_latents.dataset.batch.padding import pad_rows
from lightning_latents.errors import LatentsError, examples

Path = tuple[str | int, ...]


def leaves(value: Any, path: Path = ()) -> dict[Path, Any]:
    """What a row holds, looking into mappings and tuples."""
    if isinstance(value, Mapping):
        return {key: leaf for name, item in value.items() for key, leaf in leaves(item, (*path, name)).items()}
    if isinstance(value, tuple):
        return {key: leaf for place, item in enumerate(value) for key, leaf in leaves(item, (*path, place)).items()}
    return {path: value}


def collate(
    rows: Sequence[Any],
    lists: Collection[Path],
    pads: Mapping[str, Pad],
    describe: Callable[[int], str],
    path: Path = (),
) -> Any:
    """Arrays and numbers are stacked, unless their path is in `lists`. Anything else stays a list."""
    first = rows[0]
    if path in lists:
        return [torch.as_tensor(row) if isinstance(row, np.ndarray) else row for row in rows]
    if isinstance(first, Mapping | tuple):
        keys = _keys(first)
        for place, row in enumerate(rows):
            if set(_keys(row)) != set(keys):
                raise LatentsError(
                    f"The transform gave {examples(_keys(row))} for {describe(place)}, but {examples(keys)} for "
                    f"{describe(0)}. It must give the same fields for every row."
                )
        batch: dict[Any, Any] = {}
        for key in keys:
            column = [row[key] for row in rows]
            if not path and key in pads:
                batch.update(pad_rows(key, [torch.as_tensor(row) for row in column], pads[key], describe))
            else:
                batch[key] = collate(column, lists, pads, describe, (*path, key))
        return batch if isinstance(first, Mapping) else tuple(batch.values())
    if isinstance(first, bool | int | float):
        return torch.from_numpy(np.array(rows))
    if not torch.is_tensor(first) and not (isinstance(first, np.ndarray | np.generic) and first.dtype.kind in "biufc"):
        return list(rows)

    tensors = [row if torch.is_tensor(row) else torch.from_numpy(np.array(row)) for row in rows]
    for place, tensor in enumerate(tensors):
        if tensor.shape != tensors[0].shape:
            raise LatentsError(
                f"After the transform, {'.'.join(map(str, path))!r} has shape {tuple(tensor.shape)} in "
                f"{describe(place)} but {tuple(tensors[0].shape)} in {describe(0)}. Declare the field with "
                'Field(uneven=True) or Field(pad="longest"), or give a collate_fn.'
            )
    return torch.stack(tensors)


def map_tensors(value: Any, function: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    if isinstance(value, torch.Tensor):
        return function(value)
    if type(value) is dict:
        return {key: map_tensors(item, function) for key, item in value.items()}
    if type(value) in (list, tuple) and not (value and isinstance(value[0], str | bytes) and type(value) is list):
        return type(value)(map_tensors(item, function) for item in value)
    return value


def _keys(row: Any) -> list[Any]:
    return list(row) if isinstance(row, Mapping) else list(range(len(row))) if isinstance(row, tuple) else []
