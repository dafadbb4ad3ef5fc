"""The rows of several batches, located and checked together, then copied out batch by batch."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn, cast

import numpy as np
import torch

from lightning_latents.arrays import Bytes, Ints
from lightning_latents.config import Pack
from lightning_latents.dataset.batch.packing import Packer
from lightning_latents.dataset.batch.padding import is_elastic, pad_cells
from lightning_latents.dataset.batch.tensors import (
    Allocate,
    as_tensor,
    convert_cells,
    shape_of,
    to_tensors,
    torch_dtype,
)
from lightning_latents.dataset.batch.texts import Texts
from lightning_latents.dataset.fields.field import Values, ValueType, merge_values
from lightning_latents.dataset.fields.reader import SourceReader
from lightning_latents.errors import LatentsError
from lightning_latents.formats.base import Cells
from lightning_latents.order.groups import groups

Batch = dict[str, Any]

_LARGEST_SMALL_ROW = 16


class _Stack:
    """Rows of one shape, any run of which can be copied out as one tensor."""

    def __init__(self, cells: Cells, shape: tuple[int, ...], output: ValueType) -> None:
        self._shape = shape
        self._dtype, self._cast = _torch_dtypes(output)
        self._row_bytes = math.prod(shape) * self._dtype.itemsize
        self._rows = cells.spans.rows(self._row_bytes)
        # For labels and the like, a gather in each batch would cost more than the bytes do.
        self._small = self._rows.copy(slice(None)) if self._row_bytes <= _LARGEST_SMALL_ROW else None

    def take(self, start: int, stop: int, allocate: Allocate | None) -> torch.Tensor:
        count = stop - start
        is_cast = self._cast is not self._dtype
        if allocate and self._row_bytes and not is_cast:
            memory = allocate(count * self._row_bytes)
            self._copy_into(np.asarray(memory).reshape(count, self._row_bytes), start, stop)
        else:
            memory = self._copy(start, stop)
        stacked = as_tensor(memory, self._dtype, (count, *self._shape))
        return stacked.to(self._cast) if is_cast else stacked

    def _copy_into(self, target: Bytes, start: int, stop: int) -> None:
        if self._small is None:
            self._rows.copy(slice(start, stop), target)
        else:
            target[:] = self._small[start:stop]

    def _copy(self, start: int, stop: int) -> Bytes:
        if self._small is None:
            return self._rows.copy(slice(start, stop))
        return np.frombuffer(bytearray(self._small[start:stop].data), np.uint8)  # NumPy's copy lets go of the GIL.


class Chunk:
    """The rows of several batches, each given by the number of its source and its row there.

    Building a chunk locates and checks the rows, and `batch` copies a run of them. `seeds` drive each `Choice`. With
    none, as in evaluation, it takes the first variant.
    """

    def __init__(
        self,
        readers: Sequence[SourceReader],
        outputs: Mapping[str, ValueType],
        sources: Ints,
        rows: Ints,
        seeds: Ints | None,
    ) -> None:
        self._readers = readers
        self._outputs = outputs
        self._sources = sources
        self._rows = rows
        self._values: dict[str, Values] = {}
        self._texts: dict[str, Texts] = {}
        self._fixed: dict[str, _Stack] = {}
        self._locate(seeds)
        self._check_fixed_shapes()

    def describe(self, place: int) -> str:
        source = self._readers[int(self._sources[place])].source
        return source.describe(int(self._rows[place]))

    def batch(self, start: int, stop: int, allocate: Allocate | None = None, *, pad_longest: bool = True) -> Batch:
        batch: Batch = {}
        for name in self._outputs:
            batch |= self._take(name, start, stop, allocate, pad_longest)
        return batch

    def packed_batch(self, start: int, stop: int, pack: Pack, packs: Ints, allocate: Allocate | None) -> Batch:
        """The same with the packed fields end to end. `packs` gives each row's pack."""
        cells = {name: self.cells(name)[start:stop] for name, output in self._outputs.items() if output.pack}
        packer = Packer(pack, cells, packs, int(packs[-1]) + 1, lambda place: self.describe(start + place))
        batch: Batch = {}
        for name, output in self._outputs.items():
            if output.pack:
                batch[name] = packer.field(name, *_torch_dtypes(output), allocate)
            else:
                batch |= self._take(name, start, stop, allocate, pad_longest=True)
        return batch | packer.segments()

    def cells(self, name: str) -> Cells:
        """Where the rows of a field of arrays lie."""
        return cast(Cells, self._values[name])

    def _take(self, name: str, start: int, stop: int, allocate: Allocate | None, pad_longest: bool) -> Batch:
        if name in self._fixed:
            return {name: self._fixed[name].take(start, stop, allocate)}
        if name in self._texts:
            return {name: self._texts[name].take(start, stop) or self._refuse_text(name, start, stop)}
        return self._take_uneven(name, start, stop, allocate, pad_longest)

    def _locate(self, seeds: Ints | None) -> None:
        """Ask each source for its rows, and put the answers in the chunk's order."""
        count = len(self._rows)
        present = [(self._readers[source], places) for source, places in groups(self._sources)]
        # Strings are made batch by batch: thousands at once would keep the GIL from the training loop.
        texts = set(self._outputs).intersection(*(reader.plain_texts for reader, _ in present))
        parts: dict[str, list[tuple[Ints | slice, Any, ValueType]]] = {name: [] for name in self._outputs}
        for reader, places in present:
            own_seeds = None if seeds is None else seeds[places]
            values = reader.read(self._rows[places], own_seeds, texts)
            for name in self._outputs:
                parts[name].append((places, values[name], reader.types[name]))

        for name, output in self._outputs.items():
            if name in texts:
                cells = Cells.merge(count, [(places, cells) for places, cells, _ in parts[name]])
                self._texts[name] = Texts(cells.spans)
            else:
                self._values[name] = merge_values(count, parts[name], output)

    def _check_fixed_shapes(self) -> None:
        """Fields whose shape is known in advance are checked once for all batches."""
        for name, cells in self._values.items():
            output = self._outputs[name]
            if not isinstance(cells, Cells) or not output.stacked or output.shape is None or None in output.shape:
                continue
            shape = cast(tuple[int, ...], output.shape)
            self._check_shapes(name, 0, len(self._rows), shape, "the rows sampled at opening have")
            self._fixed[name] = _Stack(cells, shape, output)

    def _take_uneven(self, name: str, start: int, stop: int, allocate: Allocate | None, pad_longest: bool) -> Batch:
        """A field of objects, or of arrays whose shape differs between rows or between buckets."""
        output = self._outputs[name]
        values = self._values[name][start:stop]
        if not isinstance(values, Cells):
            return {name: values.tolist()}
        if output.stacked:
            assert values.shapes is not None
            shape = shape_of(values.shapes[0])
            self._check_shapes(name, start, stop, shape, f"in the same bucket {self.describe(start)} has")
            return {name: _Stack(values, shape, output).take(0, stop - start, allocate)}
        dtype, batch_dtype = _torch_dtypes(output)
        if output.pad and (pad_longest or not is_elastic(output.pad)):
            return pad_cells(name, values, dtype, batch_dtype, output.pad, lambda place: self.describe(start + place))
        return {name: to_tensors(convert_cells(values, dtype, batch_dtype), batch_dtype)}

    def _refuse_text(self, name: str, start: int, stop: int) -> NoReturn:
        """Each source's own reader can name the row."""
        for source, members in groups(self._sources[start:stop]):
            self._readers[source].variants(name, self._rows[start:stop][members])
        raise LatentsError(f"Field {name!r} near {self.describe(start)} changed while it was read. Restore the file.")

    def _check_shapes(self, name: str, start: int, stop: int, shape: tuple[int, ...], others: str) -> None:
        cells = self._values[name]
        assert isinstance(cells, Cells)
        assert cells.shapes is not None
        # A shape that the format fixes is one line, broadcast to all rows.
        is_broadcast = cells.shapes.strides[0] == 0
        shapes = cells.shapes[start : start + 1] if is_broadcast else cells.shapes[start:stop]
        filling = (-1,) * (shapes.shape[1] - len(shape))
        expected = np.array(shape + filling, np.int64)
        if len(expected) == shapes.shape[1] and (shapes == expected).all():
            return
        place = start + next(place for place, line in enumerate(shapes) if shape_of(line) != shape)
        raise LatentsError(
            f"Field {name!r} of {self.describe(place)} has shape {shape_of(cells.shapes[place])}, but {others} "
            f'{shape}. Declare it with Field(uneven=True) for a list or Field(pad="longest"), or use bucket_by.'
        )


def _torch_dtypes(output: ValueType) -> tuple[torch.dtype, torch.dtype]:
    """That of the located bytes, and that of the batch."""
    return torch_dtype(str(output.dtype)), torch_dtype(str(output.cast))


def batch_rows(batch: Batch) -> list[Batch]:
    """A dict for each row. Tensors become views of the batch."""
    columns = [value.unbind() if isinstance(value, torch.Tensor) else value for value in batch.values()]
    return [dict(zip(batch, row, strict=True)) for row in zip(*columns, strict=True)]
