"""Make a batch of the rows that a `transform` returned."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from lightning_latents.config import Pad
from lightning_latents.dataset.batch.form import Describe
from lightning_latents.dataset.batch.padding import pad_rows
from lightning_latents.errors import LatentsError, examples

Path = tuple[str | int, ...]  # the keys that lead to a part of a row, through mappings and tuples


def leaves(value: Any, path: Path = ()) -> dict[Path, Any]:
    """What a row holds, looking into mappings and tuples."""
    if not isinstance(value, Mapping | tuple):
        return {path: value}
    found: dict[Path, Any] = {}
    for key in _keys(value):
        found |= leaves(value[key], (*path, key))
    return found


def collate(
    rows: Sequence[Any], list_paths: Collection[Path], pads: Mapping[str, Pad], describe: Describe, path: Path = ()
) -> Any:
    """Arrays and numbers are stacked, unless their path is in `list_paths`. Anything else stays a list."""
    first = rows[0]
    if path in list_paths:
        return [torch.as_tensor(row) if isinstance(row, np.ndarray) else row for row in rows]
    if isinstance(first, Mapping | tuple):
        _check_same_keys(rows, describe)
        batch: dict[Any, Any] = {}
        for key in _keys(first):
            column = [row[key] for row in rows]
            if not path and key in pads:
                batch.update(pad_rows(key, [torch.as_tensor(row) for row in column], pads[key], describe))
            else:
                batch[key] = collate(column, list_paths, pads, describe, (*path, key))
        return batch if isinstance(first, Mapping) else tuple(batch.values())
    if isinstance(first, bool | int | float):
        return torch.from_numpy(np.array(rows))
    is_numeric_array = isinstance(first, np.ndarray | np.generic) and first.dtype.kind in "biufc"
    if torch.is_tensor(first) or is_numeric_array:
        return _stack(rows, describe, path)
    return list(rows)


def _check_same_keys(rows: Sequence[Any], describe: Describe) -> None:
    keys = _keys(rows[0])
    for place, row in enumerate(rows):
        if set(_keys(row)) != set(keys):
            raise LatentsError(
                f"The transform gave {examples(_keys(row))} for {describe(place)}, but {examples(keys)} for "
                f"{describe(0)}. It must give the same fields for every row."
            )


def _stack(rows: Sequence[Any], describe: Describe, path: Path) -> torch.Tensor:
    tensors = [row if torch.is_tensor(row) else torch.from_numpy(np.array(row)) for row in rows]
    for place, tensor in enumerate(tensors):
        if tensor.shape != tensors[0].shape:
            raise LatentsError(
                f"After the transform, {'.'.join(map(str, path))!r} has shape {tuple(tensor.shape)} in "
                f"{describe(place)} but {tuple(tensors[0].shape)} in {describe(0)}. Declare the field with "
                'Field(uneven=True) or Field(pad="longest"), or give a collate_fn.'
            )
    return torch.stack(tensors)


def _keys(row: Any) -> list[Any]:
    if isinstance(row, Mapping):
        return list(row)
    if isinstance(row, tuple):
        return list(range(len(row)))
    return []
