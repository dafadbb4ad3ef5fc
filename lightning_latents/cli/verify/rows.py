"""Read rows as training would, and pin each failure to its rows."""

from collections.abc import Callable, Iterator
from contextlib import suppress

import numpy as np

from lightning_latents.arrays import Ints
from lightning_latents.cli.pieces import object_bytes
from lightning_latents.cli.verify.findings import Findings
from lightning_latents.config import Field
from lightning_latents.dataset.batch.chunk import Chunk
from lightning_latents.dataset.batch.form import BatchForm
from lightning_latents.dataset.batch.tensors import as_tensor, raw_bytes, torch_dtype
from lightning_latents.dataset.fields.declared import options_of
from lightning_latents.dataset.fields.factory import AnyFieldReader, field_reader
from lightning_latents.dataset.fields.field import Values, ValueType
from lightning_latents.dataset.fields.reader import SourceReader
from lightning_latents.dataset.fields.schema import settle_outputs
from lightning_latents.dataset.source import OpenSource
from lightning_latents.dtypes import ITEM_SIZES
from lightning_latents.errors import LatentsError
from lightning_latents.formats.base import Cells, spread
from lightning_latents.writing.finite import nonfinite_rows

_TRIED_ROWS = 16


class RowChecker:
    """Reads every field of the rows that it is given, with every variant of a `Choice`.

    `saw` is told how many bytes each field took.
    """

    def __init__(
        self, source: OpenSource, findings: Findings, saw: Callable[[int], None], *, allow_nonfinite: bool
    ) -> None:
        self._source = source
        self._findings = findings
        self._saw = saw
        self._allow_nonfinite = allow_nonfinite
        self._batch_reader: SourceReader | None = None
        self._outputs: dict[str, ValueType] = {}
        # Why no batch can be made: a wrong declaration, or a bad row among those that show the shapes.
        self.batch_error: LatentsError | None = None
        try:
            batch_reader = SourceReader(source)
            self._outputs = settle_outputs([batch_reader])
            self._batch_reader = batch_reader
        except LatentsError as error:
            self.batch_error = error

        self._field_readers = []
        for name, declared in source.fields.items():
            for option in options_of(declared):
                reader = self._field_reader(name, option)
                if reader:
                    self._field_readers.append((name, reader))

    def check(self, rows: Ints) -> None:
        """Add the problems of these rows to the findings. Rows that fail together are halved."""
        problem = self._problem(rows) if len(rows) else None
        if problem is None:
            return
        # A message that names no row is about the file, or the part of it, that holds both ends.
        if len(rows) == 1 or problem == self._problem(rows[:1]) == self._problem(rows[-1:]):
            self._findings.add("row", problem, rows)
        else:
            middle = len(rows) // 2
            self.check(rows[:middle])
            self.check(rows[middle:])

    def _field_reader(self, name: str, option: Field) -> AnyFieldReader | None:
        if self._batch_reader:
            return field_reader(self._source, name, option, self._batch_reader.sample)
        # A field of objects takes its type from a row, which must not be a bad one.
        selection = self._source.selection
        for place in spread(selection.count, _TRIED_ROWS):
            with suppress(LatentsError):
                return field_reader(self._source, name, option, selection.rows(np.array([place])))
        return None

    def _problem(self, rows: Ints) -> str | None:
        """Why these rows cannot be read. If they can, their values are checked."""
        try:
            for files in self._source.table.file_sets():
                files.check_some()
            fields = [(name, reader.type, reader.read(rows)) for name, reader in self._field_readers]
            self._make_batch(rows)
        except LatentsError as error:
            return str(error)
        for name, value_type, values in fields:
            self._check_values(name, value_type, values, rows)
        return None

    def _make_batch(self, rows: Ints) -> None:
        """A chunk checks shapes and lengths as it is made."""
        if self._batch_reader is not None:
            form = BatchForm.single(len(rows), pad_longest=False)
            Chunk([self._batch_reader], self._outputs, np.zeros_like(rows), rows, None, form)

    def _check_values(self, name: str, value_type: ValueType, values: Values, rows: Ints) -> None:
        if not isinstance(values, Cells):
            self._saw(object_bytes(values))
            return
        self._saw(int(values.spans.sizes.sum()))
        if self._allow_nonfinite:
            return
        for dtype, places in _nonfinite(values, value_type):
            if len(places):
                self._findings.add("nonfinite", f"Field {name!r} holds NaN or infinity as {dtype}.", rows[places])


def _nonfinite(cells: Cells, value_type: ValueType) -> Iterator[tuple[str, Ints]]:
    """The places that are not finite as stored; then those that overflow only in `cast`. Each with its dtype."""
    stored = str(value_type.dtype)
    cast = str(value_type.cast)
    if not any("float" in dtype or "complex" in dtype for dtype in (stored, cast)):
        return
    sizes = cells.spans.sizes
    raw = cells.spans.concatenated()
    ends = np.cumsum(sizes)
    as_stored = nonfinite_rows(raw, stored, ends)
    yield stored, as_stored

    if cast != stored:
        count = len(raw) // ITEM_SIZES[stored]
        converted = as_tensor(raw, torch_dtype(stored), (count,)).to(torch_dtype(cast))
        as_cast = nonfinite_rows(raw_bytes(converted), cast, ends // ITEM_SIZES[stored] * ITEM_SIZES[cast])
        yield cast, np.setdiff1d(as_cast, as_stored)
