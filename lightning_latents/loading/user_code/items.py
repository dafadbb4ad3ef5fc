"""Fetch a batch's items from datasets of the user's own. That is the user's code, so no item is fetched ahead."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lightning_latents.dataset.batch.chunk import batch_rows
from lightning_latents.dataset.batch.form import Batch
from lightning_latents.dataset.lanes import Lanes
from lightning_latents.dataset.own import fetch_items
from lightning_latents.dataset.source import OpenSource
from lightning_latents.errors import LatentsError, SkipRow
from lightning_latents.loading.user_code.callables import seed_cpu_generators
from lightning_latents.order.hashing import hash_int, hash_text

_ITEM_STREAM = hash_text("item")  # so that a dataset and a transform do not draw the same numbers


@dataclass(frozen=True)
class WholeBatch:
    """What a `__getitems__` gave in place of a list of items. It stands in for each row, and goes to `collate_fn`."""

    value: Any


def skipper(lanes: Lanes) -> str:
    """Who may have raised `SkipRow`, for the start of a message."""
    return "The dataset or a transform" if lanes.datasets else "The transform"


class Items:
    """Gives a value for each row of a batch: a dataset's item, or the dict of a row that was copied from files."""

    def __init__(self, sources: Sequence[OpenSource], *, reseed: bool, has_transform: bool) -> None:
        self._sources = sources
        self._reseed = reseed
        self._takes_whole_batches = len(sources) == 1 and not reseed and not has_transform

    def __call__(self, stored: Batch, sources: list[int], rows: list[int], seeds: list[int]) -> list[Any]:
        """`stored` holds the rows that lie in files. A row that its dataset skips has the `SkipRow` as its value."""
        stored_rows = iter(batch_rows(stored))
        values = {}
        for number in dict.fromkeys(sources):
            source = self._sources[number]
            if source.dataset is None:
                values[number] = stored_rows
                continue
            places = np.flatnonzero(np.equal(sources, number)).tolist()
            values[number] = iter(self._fetch(source, [rows[at] for at in places], [seeds[at] for at in places]))
        return [next(values[number]) for number in sources]

    def _fetch(self, source: OpenSource, rows: list[int], seeds: list[int]) -> list[Any]:
        # With `reseed`, an item's draws must not depend on its neighbours, which differ between layouts.
        if getattr(source.dataset, "__getitems__", None) and not self._reseed:
            try:
                return self._call(source, rows, self._takes_whole_batches)
            except SkipRow:
                pass  # It does not say which row it means.
        return [self._fetch_one(source, row, seed) for row, seed in zip(rows, seeds, strict=True)]

    def _fetch_one(self, source: OpenSource, row: int, seed: int) -> Any:
        if self._reseed:
            seed_cpu_generators(hash_int(_ITEM_STREAM, seed))
        try:
            return self._call(source, [row], takes_whole_batch=False)[0]
        except SkipRow as skip:
            return skip

    def _call(self, source: OpenSource, rows: list[int], takes_whole_batch: bool) -> list[Any]:
        try:
            items = fetch_items(source.dataset, rows)
        except SkipRow:
            raise
        except Exception as error:
            which = "" if len(rows) == 1 else f"the {len(rows)} rows that start with "
            raise LatentsError(
                f"The dataset failed on {which}{source.describe(rows[0])}: {type(error).__name__}: {error}"
            ) from error
        if isinstance(items, list) and len(items) == len(rows):
            return items
        if takes_whole_batch:
            return [WholeBatch(items)] * len(rows)
        raise LatentsError(
            f"__getitems__ of source {source.name!r} gave a {type(items).__name__} that is not a list of {len(rows)} "
            "item(s). Mixtures, transform, reseed and SkipRow work on single rows, so let it return such a list."
        )
