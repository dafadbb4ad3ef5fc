"""The rows of several batches, located and checked together, then copied out batch by batch."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
import torch

from lightning_latents.arrays import Bytes, Ints
from lightning_latents.dataset.batch.padding import pad_cells
from lightning_latents.dataset.batch.tensors import as_tensor, convert_cells, shape_of, to_tensors, torch_dtype
from lightning_latents.dataset.batch.texts import Texts
from lightning_latents.dataset.fields.field import Values, merge_values
from lightning_latents.dataset.fields.reader import SourceReader
from lightning_latents.dataset.fields.schema import Output
from lightning_latents.errors import LatentsError
from lightning_latents.formats.base import Cells
from lightning_latents.order.groups import groups
from lightning_latents.storage.memory.spans import Rows

Batch = dict[str, Any]
# Gives so many bytes to gather into: recycled, pinned, or shared with the parent process. A batch keeps a tensor's
# storage, by which PyTorch tracks pinned memory.
Allocate = Callable[[int], Bytes | torch.Tensor]

_LARGEST_SMALL_ROW = 16


class _Stack:
    """Rows of one shape."""

    def __init__(self, cells: Cells, shape: tuple[int, ...], output: Output) -> None:
        self._shape = shape
        self._dtype, self._cast = torch_dtype(str(output.type.dtype)), torch_dtype(str(output.type.cast))
        self._size = math.prod(shape) * self._dtype.itemsize
        self._rows: Rows = cells.spans.rows(self._size)
        # For labels and the like, a gather in each batch would cost more than the bytes do.
        self._small = self._rows.copy(slice(None)) if self._size <= _LARGEST_SMALL_ROW else None

    def take(self, start: int, stop: int, allocate: Allocate | None) -> torch.Tensor:
        count, size = stop - start, self._size
        if allocate and size and self._cast is self._dtype:
            memory = allocate(count * size)
            target = np.asarray(memory).reshape(count, size)
            if self._small is None:
                self._rows.copy(slice(start, stop), target)
            else:
                target[:] = self._small[start:stop]
            return as_tensor(memory, self._dtype, (count, *self._shape))
        if self._small is None:
            raw = self._rows.copy(slice(start, stop))
        else:
            raw = np.frombuffer(bytearray(self._small[start:stop].data), np.uint8)  # NumPy's copy lets go of the GIL
        stacked = as_tensor(raw, self._dtype, (count, *self._shape))
        return stacked if self._cast is self._dtype else stacked.to(self._cast)


class Chunk:
    """`seeds` drive each `Choice`. With none, as in evaluation, it takes the first variant."""

    def __init__(
        self,
        readers: Sequence[SourceReader],
        outputs: Mapping[str, Output],
        sources: Ints,
        rows: Ints,
        seeds: Ints | None,
    ) -> None:
        self._readers, self._outputs, self._sources, self._rows = readers, outputs, sources, rows
        present = [(readers[source], members) for source, members in groups(sources)]
        # Strings are made batch by batch: thousands at once would keep the GIL from the training loop.
        texts = set(outputs).intersection(*(reader.plain_texts for reader, _ in present))
        parts = [
            (members, reader, reader.read(rows[members], None if seeds is None else seeds[members], texts))
            for reader, members in present
        ]
        self._values: dict[str, Values] = {
            name: merge_values(
                len(rows), [(at, read[name], reader.types[name]) for at, reader, read in parts], output.type
            )
            for name, output in outputs.items()
            if name not in texts
        }
        self._texts: dict[str, Texts] = {}
        for name in texts:
            located: list[tuple[Ints | slice, Any]] = [(at, read[name]) for at, _, read in parts]
            self._texts[name] = Texts(Cells.merge(len(rows), located).spans)
        # Fields whose shape is known in advance are checked here, once for all batches.
        self._fixed: dict[str, _Stack] = {}
        for name, output in outputs.items():
            cells = self._values.get(name)
            if isinstance(cells, Cells) and output.stacked and output.shape is not None and None not in output.shape:
                shape = tuple(size or 0 for size in output.shape)
                self._check_shapes(name, 0, len(rows), shape, "the rows sampled at opening have")
                self._fixed[name] = _Stack(cells, shape, output)

    def describe(self, place: int) -> str:
        return self._readers[int(self._sources[place])].source.describe(int(self._rows[place]))

    def batch(self, start: int, stop: int, allocate: Allocate | None = None, *, pad_longest: bool = True) -> Batch:
        batch: Batch = {}
        for name, output in self._outputs.items():
            if stack := self._fixed.get(name):
                batch[name] = stack.take(start, stop, allocate)
                continue
            if texts := self._texts.get(name):
                batch[name] = texts.take(start, stop) or self._refuse_text(name, start, stop)
                continue
            values = self._values[name]
            if not isinstance(values, Cells):
                batch[name] = values[start:stop].tolist()
                continue
            dtype, cast = torch_dtype(str(output.type.dtype)), torch_dtype(str(output.type.cast))
            if output.stacked:
                assert values.shapes is not None
                shape = shape_of(values.shapes[start])
                self._check_shapes(name, start, stop, shape, f"in the same bucket {self.describe(start)} has")
                batch[name] = _Stack(values[start:stop], shape, output).take(0, stop - start, allocate)
            elif output.pad and (pad_longest or output.pad.length != "longest"):
                batch |= pad_cells(
                    name, values[start:stop], dtype, cast, output.pad, lambda place: self.describe(start + place)
                )
            else:
                batch[name] = to_tensors(convert_cells(values[start:stop], dtype, cast), cast)
        return batch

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
        shapes = cells.shapes[start : start + 1 if cells.shapes.strides[0] == 0 else stop]
        expected = np.array(shape + (-1,) * (shapes.shape[1] - len(shape)), np.int64)
        if len(expected) == shapes.shape[1] and (shapes == expected).all():
            return
        place = start + next(place for place, line in enumerate(shapes) if shape_of(line) != shape)
        raise LatentsError(
            f"Field {name!r} of {self.describe(place)} has shape {shape_of(cells.shapes[place])}, but {others} "
            f'{shape}. Declare it with Field(uneven=True) for a list or Field(pad="longest"), or use bucket_by.'
        )


def batch_rows(batch: Batch) -> list[Batch]:
    """A dict for each row. Tensors become views of the batch."""
    columns = [value.unbind() if isinstance(value, torch.Tensor) else value for value in batch.values()]
    return [dict(zip(batch, row, strict=True)) for row in zip(*columns, strict=True)]
