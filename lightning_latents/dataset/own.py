"""A user's own map-style dataset as a source. It stores no fields: its items are fetched where the user's code runs."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset
from torch.utils.data._utils.collate import collate, default_collate_fn_map

from lightning_latents.arrays import Ints
from lightning_latents.errors import LatentsError
from lightning_latents.formats.base import Cells, Table
from lightning_latents.storage.files.fileset import FileSet


class DatasetTable(Table):
    """The rows of a dataset, for filters and joins. It knows only a name and a length, and fetches no item."""

    format = "dataset"

    def __init__(self, dataset: Any, name: str | None) -> None:
        self.label = type(dataset).__name__
        if isinstance(dataset, IterableDataset):
            raise LatentsError(
                f"{self.label} is an IterableDataset, so its rows cannot be put in an order. Give a "
                "map-style dataset. For a StreamingDataset of LitData or Mosaic, give the path of its folder."
            )
        self._name = name or self.label
        self.fields = {}
        self.shard_rows = np.array([len(dataset)], np.int64)
        self.files = FileSet([])

    def locate(self, rows: Ints, names: Sequence[str]) -> dict[str, Cells]:
        return {}

    def file_of(self, row: int) -> str:
        return f"{self.label}[{row}]"

    def sample(self) -> Iterable[bytes]:
        return [ascii(self._name).encode()]


def fetch_items(dataset: Any, rows: list[int]) -> Any:
    """What a `DataLoader` would pass to its `collate_fn`. That is a list of items, unless `__getitems__` collates."""
    if getattr(dataset, "__getitems__", None):
        return dataset.__getitems__(rows)
    return [dataset[row] for row in rows]


def collate_items(items: Any) -> Any:
    """PyTorch's `default_collate`, but for stacking in /dev/shm, which it does in workers and which is often small."""
    return collate(items, collate_fn_map=default_collate_fn_map | {torch.Tensor: _stack})


def _stack(values: Sequence[Any], **_: object) -> torch.Tensor:
    # In a mixture, files give a tensor where a dataset may give a number or an array.
    return torch.stack(list(map(torch.as_tensor, values)))
