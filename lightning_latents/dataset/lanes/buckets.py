"""Cut all sources into buckets, as `bucket_by` says."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import cast

import numpy as np

from lightning_latents.config import Buckets
from lightning_latents.config.uneven import BY_SOURCE, number_name
from lightning_latents.dataset.fields.field import ValueType
from lightning_latents.dataset.fields.reader import SourceReader
from lightning_latents.dataset.lanes.arrangement import Arrangement, FirstChoices
from lightning_latents.dataset.lanes.index import SourceBuckets, find_buckets, one_bucket
from lightning_latents.dataset.lanes.labels import FieldLabels, JoinedLabels, Labeller, RangeLabels, joined
from lightning_latents.dataset.lanes.measures import RowNumbers
from lightning_latents.dataset.lanes.ranges import measure, settle_edges
from lightning_latents.dataset.lanes.scan import FieldScan
from lightning_latents.errors import LatentsError
from lightning_latents.order.recipe import Recipe
from lightning_latents.order.saving.changes import match_sources
from lightning_latents.order.saving.state import State


class Bucketing:
    """The buckets of all sources. A bucket's name has a part for each entry of `by`."""

    def __init__(
        self, readers: Sequence[SourceReader], outputs: Mapping[str, ValueType], arrangement: Arrangement
    ) -> None:
        given = arrangement.bucket_by
        self.given = given if isinstance(given, Buckets) else Buckets(str(given))
        self._by = cast(tuple[str, ...], self.given.by)
        self._readers = [reader for reader in readers if reader.source.selection.count]
        self.fields = [name for name in self._by if name != BY_SOURCE]

        first = arrangement.first_choices
        self.ranged = None if self.given.edges is None else self.fields[-1]  # the field that `edges` apply to
        self.edges = None
        self._numbers: dict[SourceReader, RowNumbers] = {}
        if self.ranged is not None:
            self._numbers = {reader: measure(reader, self.ranged, self.given.axis) for reader in self._readers}
            self.edges = settle_edges(self._numbers, self.given, self.ranged, outputs.get(self.ranged), first.edges)
        todays_names = _source_names(readers) if BY_SOURCE in self._by else None
        self.first_choices = FirstChoices(self.edges, first.source_names or todays_names)

        self.parts: dict[str, dict[str, str]] = {}  # each bucket's name, in parts by the entries of `by`
        self._kept_names: dict[str, str] = {}  # by the names that today's sources would give, which `sizes` uses
        self.sources = [self._cut(reader, number) for number, reader in enumerate(readers)]
        for numbers in self._numbers.values():
            numbers.file.files.release()

    def added_to(self, recipe: Recipe) -> Recipe:
        """The recipe with all that the order must know of the buckets."""
        settings = replace(recipe.settings, bucket_by=self._words, edges=self.edges)
        sizes = self.given.sizes
        renamed = sizes and {self._kept_names.get(str(name), name): rows for name, rows in sizes.items()}
        return replace(recipe, settings=settings, buckets=replace(self.given, sizes=renamed), costs=self._costs())

    def first_choices_in(self, saved: State, recipe: Recipe) -> FirstChoices:
        """What the run that saved this state has chosen, for today's sources."""
        if saved.settings.bucket_by != self._words:
            return self.first_choices
        edges = saved.settings.edges if isinstance(self.given.edges, int) else self.edges
        names = tuple(self._saved_names(saved, recipe)) if BY_SOURCE in self._by else None
        return FirstChoices(edges, names)

    @property
    def _words(self) -> str:
        """What a state says of `bucket_by`. For one field without edges, it is the field's name."""
        words = ", ".join(self._by)
        if self.given.edges is None:
            return words
        count = f"{self.given.edges} " if isinstance(self.given.edges, int) else ""
        axis = f" along axis {self.given.axis}" if self.given.axis else ""
        return f"{words} in {count}ranges{axis}"

    def _costs(self) -> dict[str, float]:
        """What a row of each bucket takes of the budget."""
        if self.given.budget is None:
            return {}
        if self.ranged is not None:
            bounds = {number_name(edge): edge for edge in self.edges or ()}
            return {name: bounds[parts[self.ranged]] for name, parts in self.parts.items()}
        arrays = [name for name in self.fields if self._is_array(name)]
        if not arrays:
            raise LatentsError(
                f"Buckets(budget=) counts a row's elements, but by={list(self._by)} names no array, so they may differ "
                "within a bucket. Add the array's name to by=, or give sizes= in place of the budget."
            )
        return {name: sum(_elements(parts[field]) for field in arrays) for name, parts in self.parts.items()}

    def _is_array(self, name: str) -> bool:
        return all(FieldScan(reader, name, "bucket_by").is_array for reader in self._readers)

    def _saved_names(self, saved: State, recipe: Recipe) -> Iterator[str]:
        """A renamed source keeps its buckets' names, since its shuffles are keyed on them. Others get free names."""
        by_key = {lane.source: _split(lane.bucket, self._by)[BY_SOURCE] for lane in saved.lanes}
        kept = {now: by_key[saved.keys[then]] for now, then in match_sources(saved.sources, recipe.sources).items()}
        taken = set(kept.values())
        for now, source in enumerate(recipe.sources):
            name = source.name
            while now not in kept and name in taken:
                name += "+"
            taken.add(kept.get(now, name))
            yield kept.get(now, name)

    def _cut(self, reader: SourceReader, number: int) -> SourceBuckets:
        source = reader.source
        labellers = [self._labeller(reader, name) for name in self.fields if source.selection.count]
        if labellers:
            found = find_buckets(source, labellers[0] if len(labellers) == 1 else JoinedLabels(source, labellers))
        else:
            found = one_bucket(source)
        names = self.first_choices.source_names
        rows = {}
        for label, selection in found.rows.items():
            parts = _split(label, self.fields) | {BY_SOURCE: names[number] if names else ""}
            name = self._name(parts)
            rows[name] = selection
            self.parts[name] = parts
            typed = {entry: _as_typed(part) for entry, part in parts.items()}
            self._kept_names.setdefault(self._name(typed | {BY_SOURCE: source.name}), name)
            self._kept_names[self._name(parts | {BY_SOURCE: source.name})] = name
        return replace(found, rows=rows)

    def _labeller(self, reader: SourceReader, name: str) -> Labeller:
        if self.edges and name == self.ranged:
            return RangeLabels(self._numbers[reader], self.edges)
        return FieldLabels(FieldScan(reader, name, "bucket_by"))

    def _name(self, parts: Mapping[str, str]) -> str:
        return parts[self._by[0]] if len(self._by) == 1 else joined(parts[entry] for entry in self._by)


def _split(name: str, by: Sequence[str]) -> dict[str, str]:
    if len(by) < 2:
        return dict.fromkeys(by, name)
    return {entry: part.replace("%2F", "/") for entry, part in zip(by, name.split("/"), strict=True)}


def _as_typed(part: str) -> str:
    """A float32 as a user writes it: the bucket of 1.78 is named 1.7799999713897705."""
    is_float32 = re.fullmatch(r"-?\d{1,7}\.\d{8,}", part) and float(np.float32(part)) == float(part)
    return str(np.float32(part)) if is_float32 else part


def _elements(shape: str) -> int:
    return math.prod(int(size) for size in shape.split("x") if size)


def _source_names(readers: Sequence[SourceReader]) -> tuple[str, ...]:
    names = tuple(reader.source.name for reader in readers)
    name, count = Counter(names).most_common(1)[0]
    if count > 1:
        raise LatentsError(
            f"bucket_by={BY_SOURCE!r} names buckets after their sources, but {count} sources are called {name!r}. "
            "Give each a name of its own with Source(name=)."
        )
    return names
