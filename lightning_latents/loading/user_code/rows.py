"""Run a per-row `transform`, and deal with the rows that it skips."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from lightning_latents.dataset.batch.form import Batch
from lightning_latents.errors import LatentsError, SkipRow
from lightning_latents.lazy import cached_property
from lightning_latents.loading.locating import Located, Locator
from lightning_latents.loading.options import Options
from lightning_latents.loading.user_code.callables import generators_restored, names_argument, seed_cpu_generators
from lightning_latents.loading.user_code.collate import Path, leaves
from lightning_latents.loading.user_code.items import Items, skipper
from lightning_latents.order.hashing import hash_int

_MOST_SUBSTITUTES = 100
_MOST_TRIED_SHAPES = 32


@dataclass(frozen=True)
class Row:
    """One row of a batch, before or after the transform."""

    value: Any
    source: int
    row: int
    seed: int
    valid: bool
    place: int = 0  # in its chunk, where a substitute has that of the skipped row
    index: int = 0  # in its lane

    @property
    def metadata(self) -> dict[str, int]:
        return {"_source": self.source, "_row": self.row, "_seed": self.seed, "_valid": self.valid}


@dataclass(frozen=True)
class Skip:
    """A row that raised `SkipRow`."""

    place: int  # in its batch
    row: str  # in words
    reason: str

    def __str__(self) -> str:
        return f"{self.row}: {self.reason}" if self.reason else self.row


class RowTransform:
    """Splits a batch into rows, and calls the transform, if there is one, on each."""

    def __init__(self, locator: Locator, options: Options) -> None:
        self._locator = locator
        self._lanes = locator.lanes
        self._options = options
        self._function = options.row_transform(locator.training)
        self._added_fields = options.added_fields(locator.training)
        self._wants_rng = self._function is not None and names_argument(self._function, "rng")
        self._items = Items(self._lanes.sources, reseed=options.reseed, has_transform=self._function is not None)

    def __call__(self, located: Located, index: int, batch: Batch) -> tuple[list[Row], list[Skip]]:
        """The batch's rows, of which there is at least one, and a note on each row that was skipped."""
        places = located.places(index)
        columns = (located.sources, located.rows, located.seeds, located.draws.valid, located.draws.indices)
        sources, rows, seeds, valid, indices = (column[places].tolist() for column in columns)
        values = self._items(batch, sources, rows, seeds)
        given = list(map(Row, values, sources, rows, seeds, valid, range(places.start, places.stop), indices))
        is_packed = self._options.pack is not None

        kept = []
        skipped = []
        for row in given:
            try:
                kept.append(self._apply(row))
            except SkipRow as skip:
                if row.valid:
                    skipped.append(Skip(row.place - places.start, self._describe(row), str(skip)))
                if self._locator.training and not is_packed:
                    kept.append(self._substitute(located, row))
        if self._locator.training and is_packed:
            kept = self._without_empty_packs(located, given, kept)
        if not kept:
            kept.append(self._substitute(located, replace(given[0], valid=False)))
        if self._options.pads(self._locator.training) and not is_packed:
            kept += [self._as_filling(kept[-1])] * (len(given) - len(kept))
        return kept, skipped

    @cached_property
    def list_paths(self) -> set[Path]:
        """The parts of the transform's result that stay lists in a batch, because their shapes differ."""
        outputs = self._lanes.outputs
        declared: set[Path] = {(name,) for name, output in outputs.items() if output.declared_uneven}
        uneven = [name for name, output in outputs.items() if output.cast and not output.stacked]
        if not uneven:
            return declared
        with generators_restored():
            shapes = self._try_shapes(uneven)
        varying = {path for path, seen in shapes.items() if len(seen) > 1}
        settings = self._lanes.recipe.settings
        if settings.edges is not None:  # what the transform makes of a range's rows is uneven too
            varying -= {(name,) for name in outputs if name not in uneven}
        elif settings.bucket_by is not None:  # the other fields have one shape within a bucket
            varying &= {(name,) for name in uneven}
        return declared | varying

    def _try_shapes(self, uneven: list[str]) -> dict[Path, set[object]]:
        """The shapes that the transform makes of sampled rows, whose `uneven` fields have different shapes."""
        shapes: dict[Path, set[object]] = {}
        tried: set[object] = set()
        for source, reader in enumerate(self._lanes.readers):
            for row in reader.sample.tolist():
                value = self._read(source, row, seed=row)
                stored_shapes = tuple(tuple(value[name].shape) for name in uneven)
                if stored_shapes in tried:
                    continue
                seed_cpu_generators(row)
                with suppress(SkipRow):
                    result = self._apply(Row(value, source, row, seed=row, valid=True))
                    for path, leaf in leaves(result.value).items():
                        shapes.setdefault(path, set()).add(tuple(getattr(leaf, "shape", ())))
                    tried.add(stored_shapes)
                if len(tried) >= _MOST_TRIED_SHAPES:
                    break
        return shapes

    def _apply(self, row: Row) -> Row:
        if isinstance(row.value, SkipRow):  # from a dataset of the user's own
            raise row.value
        value = self._with_metadata(row.value, row)
        if self._function is None:
            return replace(row, value=value)
        if self._options.reseed:
            seed_cpu_generators(hash_int(row.seed))
        arguments = {"rng": np.random.default_rng(row.seed)} if self._wants_rng else {}
        try:
            result = self._function(value, **arguments)
            if result is None:
                raise TypeError("it returned None; return the row, or raise SkipRow to pass over it")
        except SkipRow:
            raise
        except Exception as error:
            where = self._describe(row)
            raise LatentsError(f"The transform failed on {where}: {type(error).__name__}: {error}") from error
        return replace(row, value=self._with_metadata(result, row))

    def _with_metadata(self, value: Any, row: Row) -> Any:
        if not self._added_fields or not isinstance(value, dict):
            return value
        metadata = row.metadata
        return value | {name: metadata[name] for name in self._added_fields}

    def _as_filling(self, row: Row) -> Row:
        """A transformed row once more, in the place of a skipped one. The transform may have moved `_valid`."""
        return self._apply(replace(row, value=self._read(row.source, row.row, row.seed), valid=False))

    def _without_empty_packs(self, located: Located, given: list[Row], kept: list[Row]) -> list[Row]:
        """A skipped row is left out of its pack, since another might not fit. Only an empty pack gets a substitute."""
        packs = located.draws.packs
        assert packs is not None
        firsts = {packs[row.place]: row for row in reversed(given)}
        emptied = firsts.keys() - {packs[row.place] for row in kept}
        substitutes = [self._substitute(located, firsts[pack]) for pack in sorted(emptied)]
        return sorted(kept + substitutes, key=lambda row: row.place)

    def _substitute(self, located: Located, skipped: Row) -> Row:
        """Another row of the same lane, which the transform accepts. It is the same one on any layout."""
        plan = located.plan
        place = skipped.place
        lanes = located.draws.lanes[place : place + 1]
        items = located.draws.items[place : place + 1]
        for attempt in range(_MOST_SUBSTITUTES):
            index = plan.substitute(int(lanes[0]), int(items[0]), hash_int(skipped.seed, attempt))
            _, rows = self._lanes.stored_rows(lanes, np.array([index]))
            row = int(rows[0])
            seed = int(plan.row_seeds(lanes, items, rows)[0])
            value = self._read(skipped.source, row, seed)
            with suppress(SkipRow):
                return self._apply(replace(skipped, value=value, row=row, seed=seed, index=index))
        raise LatentsError(
            f"{skipper(self._lanes)} skipped {self._describe(skipped)} and {_MOST_SUBSTITUTES} substitutes for it. "
            "Mend it, or leave such rows out with where= or exclude=, or in a run under way with skip_rows=."
        )

    def _read(self, source: int, row: int, seed: int) -> Any:
        return self._items(self._locator.read_row(source, row, seed), [source], [row], [seed])[0]

    def _describe(self, row: Row) -> str:
        return self._lanes.describe(row.source, row.row)
