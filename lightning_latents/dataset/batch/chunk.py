"""The rows of several batches, located, checked and laid out together, then copied out batch by batch."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NoReturn, cast

import numpy as np
import torch

from lightning_latents.arrays import Ints
from lightning_latents.dataset.batch.columns import Listed, Objects, Stacked, Strings
from lightning_latents.dataset.batch.form import Batch, BatchForm, Column, LocatedField
from lightning_latents.dataset.batch.packing import Packed
from lightning_latents.dataset.batch.padding import Padded, is_elastic
from lightning_latents.dataset.batch.tensors import Allocate, torch_dtype
from lightning_latents.dataset.fields.field import Values, ValueType, merge_values
from lightning_latents.dataset.fields.reader import SourceReader
from lightning_latents.errors import LatentsError
from lightning_latents.formats.base import Cells
from lightning_latents.order.groups import groups


class Chunk:
    """The rows of several batches, each given by the number of its source and its row there.

    Building a chunk does all the work that can be done for many batches at once, so that `batch` has little to do but
    copy. `seeds` drive each `Choice`. With none, as in evaluation, it takes the first variant.
    """

    def __init__(
        self,
        readers: Sequence[SourceReader],
        outputs: Mapping[str, ValueType],
        sources: Ints,
        rows: Ints,
        seeds: Ints | None,
        form: BatchForm,
    ) -> None:
        self._rows = _Rows(readers, sources, rows)
        self._values, texts = self._rows.locate(outputs, seeds)
        self._columns = list(self._lay_out(outputs, texts, form))

    def batch(self, index: int, allocate: Allocate | None = None) -> Batch:
        batch: Batch = {}
        for column in self._columns:
            batch |= column.take(index, allocate)
        return batch

    def cells(self, name: str) -> Cells:
        """Where the rows of a field of arrays lie."""
        return cast(Cells, self._values[name])

    def _lay_out(self, outputs: Mapping[str, ValueType], texts: set[str], form: BatchForm) -> Iterator[Column]:
        packed = self._packed(outputs, form)
        if packed:
            yield packed
        for name, output in outputs.items():
            values = self._values[name]
            if not isinstance(values, Cells):
                yield Objects(name, values, form)
            elif name in texts:
                yield Strings(name, values.spans, form, self._rows.refuse_text)
            elif not (packed and output.pack):
                yield _array_column(self._field(name, output), output, form)
        if packed:
            yield packed.segments

    def _packed(self, outputs: Mapping[str, ValueType], form: BatchForm) -> Packed | None:
        if form.packs is None:
            return None
        pack = next(output.pack for output in outputs.values() if output.pack)
        fields = [self._field(name, output) for name, output in outputs.items() if output.pack]
        return Packed(pack, fields, form, np.maximum.reduceat(form.packs, form.starts) + 1)

    def _field(self, name: str, output: ValueType) -> LocatedField:
        dtype = torch_dtype(str(output.dtype))
        return LocatedField(name, self.cells(name), dtype, torch_dtype(str(output.cast)), self._rows.describe)


class _Rows:
    """Rows of several sources. Columns refer to this and not to their chunk, which is then freed without delay."""

    def __init__(self, readers: Sequence[SourceReader], sources: Ints, rows: Ints) -> None:
        self._readers = readers
        self._sources = sources
        self._rows = rows

    def describe(self, place: int) -> str:
        return self._readers[int(self._sources[place])].source.describe(int(self._rows[place]))

    def locate(self, outputs: Mapping[str, ValueType], seeds: Ints | None) -> tuple[dict[str, Values], set[str]]:
        """Each field's values in the order of the rows, and the names of the texts that are still to be decoded."""
        present = [(self._readers[source], places) for source, places in groups(self._sources)]
        # Strings are made batch by batch: thousands at once would keep the GIL from the training loop.
        texts = set(outputs).intersection(*(reader.plain_texts for reader, _ in present))
        parts: dict[str, list[tuple[Ints | slice, Any, ValueType]]] = {name: [] for name in outputs}
        for reader, places in present:
            own = reader.read(self._rows[places], None if seeds is None else seeds[places], texts)
            for name in outputs:
                parts[name].append((places, own[name], reader.types[name]))
        return {name: merge_values(len(self._rows), parts[name], outputs[name]) for name in outputs}, texts

    def refuse_text(self, name: str, places: slice) -> NoReturn:
        """Each source's own reader can name the row."""
        for source, members in groups(self._sources[places]):
            self._readers[source].variants(name, self._rows[places][members])
        raise LatentsError(
            f"Field {name!r} near {self.describe(places.start)} changed while it was read. Restore the file."
        )


def _array_column(field: LocatedField, output: ValueType, form: BatchForm) -> Column:
    if output.stacked:
        is_fixed = output.shape is not None and None not in output.shape
        return Stacked(field, form, cast(tuple[int, ...], output.shape) if is_fixed else None)
    if output.pad and (form.pad_longest or not is_elastic(output.pad)):
        return Padded(field, output.pad, form)
    return Listed(field, form)


def batch_rows(batch: Batch) -> list[Batch]:
    """A dict for each row. Tensors become views of the batch."""
    columns = [value.unbind() if isinstance(value, torch.Tensor) else value for value in batch.values()]
    return [dict(zip(batch, row, strict=True)) for row in zip(*columns, strict=True)]
