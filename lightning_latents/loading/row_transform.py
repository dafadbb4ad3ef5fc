"""Run a per-row `transform`, and deal with the rows that it skips."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from lightning_latents.dataset.batch.chunk import Batch, batch_rows
from lightning_latents.errors import LatentsError, SkipRow
from lightning_latents.loading.callables import generators_restored, names_argument, seed_cpu_generators
from lightning_latents.loading.collate import Path, leaves
from lightning_latents.loading.options import Function
from lightning_latents.loading.reading import BatchReader, RawBatch
from lightning_latents.order.hashing import hash_int
from lightning_latents.order.plan import Plan

_MOST_ATTEMPTS = 100
_PROBED_ROWS = 32


@dataclass(frozen=True)
class Row:
    value: Any
    source: int
    row: int
    seed: int
    valid: bool

    @property
    def metadata(self) -> dict[str, int]:
        return {"_source": self.source, "_row": self.row, "_seed": self.seed, "_valid": self.valid}


class RowTransform:
    def __init__(self, reader: BatchReader, function: Function | None, metadata: bool, reseed: bool) -> None:
        self._reader, self._function, self._metadata, self._reseed = reader, function, metadata, reseed
        self._wants_rng = function is not None and names_argument(function, "rng")

    def __call__(self, plan: Plan, raw: RawBatch) -> tuple[list[Row], list[str]]:
        """The batch's rows, never none, and a note on each row that was skipped."""
        located = raw.located
        columns = (located.sources, located.rows, located.seeds, located.draws.valid)
        given = list(map(Row, batch_rows(raw.values), *(column[raw.places].tolist() for column in columns)))
        kept, skipped = [], []
        for place, row in enumerate(given, raw.places.start):
            try:
                kept.append(self._apply(row))
            except SkipRow as skip:
                if row.valid:
                    skipped.append(
                        self._reader.lanes.describe(row.source, row.row) + (f": {skip}" if skip.args else "")
                    )
                if self._reader.training:
                    kept.append(self._substitute(plan, raw, place, row))
        return kept or [self._substitute(plan, raw, raw.places.start, replace(given[0], valid=False))], skipped

    @cached_property
    def lists(self) -> set[Path]:
        """The results that stay lists. Where stored shapes differ, only trying the transform can tell if its do."""
        lanes = self._reader.lanes
        paths: set[Path] = {(name,) for name, output in lanes.outputs.items() if output.declared_uneven}
        uneven = [name for name, output in lanes.outputs.items() if output.type.cast and not output.stacked]
        if not uneven:
            return paths
        shapes: dict[Path, set[object]] = {}
        tried: set[object] = set()
        with generators_restored():
            for source, reader in enumerate(lanes.readers):
                for row in reader.sample.tolist():
                    value = batch_rows(self._reader.read_one(source, row, row))[0]
                    signature = tuple(tuple(value[name].shape) for name in uneven)
                    if signature in tried:
                        continue
                    seed_cpu_generators(row)
                    with suppress(SkipRow):
                        for path, leaf in leaves(self._apply(Row(value, source, row, row, True)).value).items():
                            shapes.setdefault(path, set()).add(tuple(getattr(leaf, "shape", ())))
                        tried.add(signature)
                    if len(tried) >= _PROBED_ROWS:
                        break
        if lanes.recipe.settings.bucket_by is not None:
            return paths | {(name,) for name in uneven if len(shapes.get((name,), ())) > 1}
        return paths | {path for path, seen in shapes.items() if len(seen) > 1}

    def _apply(self, row: Row) -> Row:
        value: Batch = row.value | row.metadata if self._metadata else row.value
        if self._function is None:
            return replace(row, value=value)
        if self._reseed:
            seed_cpu_generators(hash_int(row.seed))
        try:
            result = (
                self._function(value, rng=np.random.default_rng(row.seed)) if self._wants_rng else self._function(value)
            )
            if result is None:
                raise TypeError("it returned None; return the row, or raise SkipRow to pass over it")
        except SkipRow:
            raise
        except Exception as error:
            where = self._reader.lanes.describe(row.source, row.row)
            raise LatentsError(f"The transform failed on {where}: {type(error).__name__}: {error}") from error
        return replace(row, value=result | row.metadata if self._metadata and isinstance(result, dict) else result)

    def _substitute(self, plan: Plan, raw: RawBatch, place: int, skipped: Row) -> Row:
        lanes, items = raw.located.draws.lanes[place : place + 1], raw.located.draws.items[place : place + 1]
        for attempt in range(_MOST_ATTEMPTS):
            index = plan.substitute(int(lanes[0]), int(items[0]), hash_int(skipped.seed, attempt))
            rows = self._reader.lanes.stored_rows(lanes, np.array([index]))[1]
            row, seed = int(rows[0]), int(plan.row_seeds(lanes, items, rows)[0])
            value = batch_rows(self._reader.read_one(skipped.source, row, seed))[0]
            with suppress(SkipRow):
                return self._apply(replace(skipped, value=value, row=row, seed=seed))
        raise LatentsError(
            f"The transform skipped {self._reader.lanes.describe(skipped.source, skipped.row)} and {_MOST_ATTEMPTS} "
            "substitutes for it. Mend the transform, or leave such rows out with where= or exclude=."
        )
