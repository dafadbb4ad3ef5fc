"""`Field(classes=)`: labels as their places in a list."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import repeat
from typing import cast

import numpy as np

from lightning_latents.arrays import Ints
from lightning_latents.config import Field, Source
from lightning_latents.dataset.fields.declared import Fields, SettledField, map_options, names_of
from lightning_latents.dataset.select.downloads import announce_scan
from lightning_latents.dataset.select.scan import read_scalars, scan
from lightning_latents.dataset.views import identity, origin
from lightning_latents.errors import BadRow, LatentsError, suggest
from lightning_latents.formats.base import Cells, Table
from lightning_latents.formats.derived import ColumnWriter, derive
from lightning_latents.order.selection import AllRows
from lightning_latents.storage.cache.cache import Cache
from lightning_latents.storage.memory.spans import Spans

_MOST_CLASSES = 1_000_000


class Numberer:
    """Turns each label into its number. Labels are compared as text, so 7 is "7"."""

    def __init__(self, source: Source, table: Table, name: str, field: Field) -> None:
        self._table = table
        self._name = name
        self._allow_pickle = source.allow_pickle
        self._numbers = {label: number for number, label in enumerate(cast(Sequence[str], field.classes))}
        self.stored = replace(table.fields[name], kind="array", dtype="int64", shape=(), decode=None)

    def unpack(self, rows: Ints, cells: Cells) -> Cells:
        scalars = read_scalars(self._table, self._name, rows, cells, self._allow_pickle)
        labels = list(map(str, scalars.values.tolist()))
        numbers = np.fromiter(map(self._numbers.get, labels, repeat(-1)), np.int64, len(labels))
        is_unknown = scalars.missing | (numbers < 0)
        if is_unknown.any():
            place = int(is_unknown.argmax())
            label = labels[place]
            if scalars.missing[place] or not label:
                raise BadRow(place, "has no label, and no default=")
            raise BadRow(place, f"is {label!r:.80}, which classes= lacks. {suggest(label, self._numbers)[:-1]}")
        return Cells(Spans.of_rows(numbers), np.empty((len(rows), 0), np.int64))


def find_classes(source: Source, table: Table, fields: Fields) -> Fields:
    """The fields, with the sorted labels in place of each `classes=True`."""

    def change(field: Field) -> Field:
        if field.classes is not True or not names_of(field):
            return field
        labels = _sorted_labels(source, *origin(table, str(field.name)))
        return replace(SettledField.of(field), classes=labels, has_found_classes=True)

    return {output: map_options(field, change) for output, field in fields.items()}


def _sorted_labels(source: Source, table: Table, name: str) -> list[str]:
    """Those of all stored rows, so that no filter or split changes a number. One process a node looks."""

    def fill(writer: ColumnWriter) -> None:
        announce_scan("classes=True", source, table, [name], AllRows(table.rows))
        labels: set[str | float] = set()
        for rows, located in scan(table, [name], AllRows(table.rows)):
            scalars = read_scalars(table, name, rows, located[name], source.allow_pickle)
            labels.update(scalars.values[~scalars.missing].tolist())
            if len(labels) > _MOST_CLASSES:
                break
        labels.discard("")
        if not 0 < len(labels) <= _MOST_CLASSES:
            raise LatentsError(
                f"{name!r} of {table.label} has {len(labels):,} different values, but classes=True takes 1 to "
                f"{_MOST_CLASSES:,}. Name a field of labels."
            )
        in_order = sorted(labels, key=lambda label: (isinstance(label, str), label))
        writer.metadata["labels"] = list(map(str, in_order))

    found: list[str] = derive(Cache.of(source), "classes", identity(table, [name]), fill).metadata["labels"]
    return found
