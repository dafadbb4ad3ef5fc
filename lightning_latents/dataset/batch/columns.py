"""The fields of a chunk that need no filling: stacked arrays, and lists of arrays, strings or other objects."""

from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from lightning_latents.arrays import Bytes, Ints, unrepeated
from lightning_latents.dataset.batch.form import Batch, BatchForm, LocatedField
from lightning_latents.dataset.batch.tensors import Allocate, as_tensor, raw_bytes, shape_of
from lightning_latents.dataset.batch.texts import Texts
from lightning_latents.errors import LatentsError
from lightning_latents.order.groups import groups
from lightning_latents.storage.memory.even import EvenSpans
from lightning_latents.storage.memory.spans import Spans

# For labels and the like, a gather in each batch would cost more than the bytes do. So a chunk copies them at once.
LARGEST_SMALL_ROW = 256


class Stacked:
    """A field whose rows have one shape in each batch. `shape` is that of all batches, if it is known in advance."""

    def __init__(self, field: LocatedField, form: BatchForm, shape: tuple[int, ...] | None) -> None:
        self._field = field
        self._bounds = form.bounds
        self._shape = shape
        spans = field.cells.spans
        if shape is None:
            _check_batches(field, form)
            by_size = list(groups(spans.sizes))
        else:
            _check_all(field, shape)
            by_size = [(int(spans.sizes[0]), slice(None))]

        self._rows: dict[int, EvenSpans | Bytes] = {}  # by their size
        firsts = form.starts.copy()  # each batch's first row, among those of its size
        sizes = spans.sizes[firsts]
        for size, members in by_size:
            own = spans[members]
            self._rows[size] = own.gather(size) if size <= LARGEST_SMALL_ROW else own.rows(size)
            if not isinstance(members, slice):
                firsts[sizes == size] = np.searchsorted(members, form.starts[sizes == size])
        self._sizes = sizes.tolist()
        self._firsts = firsts.tolist()

    def take(self, index: int, allocate: Allocate | None) -> Batch:
        field = self._field
        start = self._bounds[index]
        count = self._bounds[index + 1] - start
        size = self._sizes[index]
        rows = self._rows[size]
        which = slice(self._firsts[index], self._firsts[index] + count)
        if allocate and size and field.cast is field.dtype:
            memory = allocate(count * size)
            target = np.asarray(memory).reshape(count, size)
            if isinstance(rows, EvenSpans):
                rows.copy(which, target)
            else:
                target[:] = rows[which]
        else:
            memory = rows.copy(which) if isinstance(rows, EvenSpans) else rows[which]
        shape = shape_of(field.shapes[start]) if self._shape is None else self._shape
        return {field.name: field.converted(as_tensor(memory, field.dtype, (count, *shape)))}


class Listed:
    """A tensor for each row, in its own shape. Each has a storage of its own, so saving one does not save them all."""

    def __init__(self, field: LocatedField, form: BatchForm) -> None:
        self._field = field
        self._bounds = form.bounds
        self._spans = field.cells.spans.uneven()
        self._sizes = field.cells.spans.sizes // field.dtype.itemsize * field.cast.itemsize
        self._have_one_rank = (field.shapes >= 0).all()

    def take(self, index: int, allocate: Allocate | None) -> Batch:
        field = self._field
        start, stop = self._bounds[index : index + 2]
        memory = self._spans.copy(start, stop)
        if field.cast is not field.dtype:
            memory = raw_bytes(field.converted(as_tensor(memory, field.dtype, [len(memory) // field.dtype.itemsize])))
        lines = field.shapes[start:stop]
        shapes = lines.tolist() if self._have_one_rank else map(shape_of, lines)
        tensors = []
        offset = 0
        for size, shape in zip(self._sizes[start:stop].tolist(), shapes, strict=True):
            tensors.append(as_tensor(memory[offset : offset + size], field.cast, shape))
            offset += size
        return {field.name: tensors}


class Strings:
    """A field of text, decoded batch by batch. `refuse` raises the error for rows that are not UTF-8."""

    def __init__(self, name: str, spans: Spans, form: BatchForm, refuse: Callable[[str, slice], NoReturn]) -> None:
        self._name = name
        self._bounds = form.bounds
        self._texts = Texts(spans)
        self._refuse = refuse

    def take(self, index: int, allocate: Allocate | None) -> Batch:
        start, stop = self._bounds[index : index + 2]
        return {self._name: self._texts.take(start, stop) or self._refuse(self._name, slice(start, stop))}


class Objects:
    """A field whose values were decoded as they were located."""

    def __init__(self, name: str, values: np.ndarray[Any, Any], form: BatchForm) -> None:
        self._name = name
        self._bounds = form.bounds
        self._values = values

    def take(self, index: int, allocate: Allocate | None) -> Batch:
        return {self._name: self._values[self._bounds[index] : self._bounds[index + 1]].tolist()}


def _check_all(field: LocatedField, shape: tuple[int, ...]) -> None:
    shapes = unrepeated(field.shapes)
    expected = np.array(shape + (-1,) * (shapes.shape[1] - len(shape)), np.int64)
    if len(expected) != shapes.shape[1] or (shapes != expected).any():
        place = next(place for place, line in enumerate(shapes) if shape_of(line) != shape)
        _refuse_shape(field, place, f"the rows sampled at opening have {shape}")


def _check_batches(field: LocatedField, form: BatchForm) -> None:
    firsts: Ints = form.starts[form.batch_numbers]
    differs = field.shapes != field.shapes.take(firsts, axis=0)
    if differs.any():
        place = int(differs.any(axis=1).argmax())
        first = int(firsts[place])
        _refuse_shape(field, place, f"in the same bucket {field.describe(first)} has {shape_of(field.shapes[first])}")


def _refuse_shape(field: LocatedField, place: int, others: str) -> NoReturn:
    raise LatentsError(
        f"Field {field.name!r} of {field.describe(place)} has shape {shape_of(field.shapes[place])}, but {others}. "
        'Declare it with Field(uneven=True) for a list or Field(pad="longest"), or use bucket_by.'
    )
