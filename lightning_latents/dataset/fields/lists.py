"""The variants of a `Choice` that are stored as a list of arrays of different shapes in each row."""

from dataclasses import replace

import numpy as np

from lightning_latents.arrays import Ints
from lightning_latents.config import Field
from lightning_latents.dataset.fields.field import FieldReader, Values
from lightning_latents.dataset.source import OpenSource
from lightning_latents.dataset.views import View
from lightning_latents.errors import BadRow, LatentsError
from lightning_latents.formats.base import Cells, StoredField
from lightning_latents.formats.latents.array_lists import ArrayLists


class ListReader(FieldReader):
    """Reads one array of each row's list, as if the field held nothing else."""

    def __init__(self, source: OpenSource, field: Field, sample: Ints, lists: ArrayLists) -> None:
        name = str(field.name)
        table = View(source.table)
        table.fields = {**table.fields, name: StoredField("array", lists.dtype)}
        super().__init__(replace(source, table=table), name, field, sample)
        self._lists = lists

    def split(self, rows: Ints) -> tuple[Ints, Cells]:
        """How many arrays each row has, and where they lie."""
        cells = self._source.table.locate(rows, self.stored_names)[self._name]
        try:
            return self._lists.split(cells.spans)
        except BadRow as bad:
            where = self._source.describe(int(rows[bad.row]))
            raise LatentsError(f"Field {self._name!r} of {where} {bad.problem}. Restore the file.") from None

    def take(self, rows: Ints, counts: Ints, arrays: Cells, picks: Ints) -> Values:
        return self.convert(rows, {self._name: arrays[np.cumsum(counts) - counts + picks]})


def list_reader(source: OpenSource, field: Field, sample: Ints) -> ListReader | None:
    """None if the field holds no such lists, or is to be read as something other than numbers."""
    stored = source.table.fields.get(str(field.name))
    if stored is None or not isinstance(stored.decode, ArrayLists):
        return None
    if field.load or field.classes or isinstance(field.shape, str):
        return None
    return ListReader(source, field, sample, stored.decode)
