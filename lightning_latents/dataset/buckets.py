"""Sort a source's rows into buckets, by the shape of a field or the value of a scalar. It happens once per node."""

import json
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np

from lightning_latents.arrays import Ints
from lightning_latents.config import Choice, Field
from lightning_latents.dataset.batch.tensors import as_tensor, shape_of, torch_dtype
from lightning_latents.dataset.fields.declared import stored_names
from lightning_latents.dataset.fields.field import Values, ValueType, field_reader
from lightning_latents.dataset.fields.reader import SourceReader
from lightning_latents.dataset.select.downloads import announce_scan
from lightning_latents.dataset.select.row_lists import MOST_IN_MEMORY, MappedInts, MappedRows, in_pieces
from lightning_latents.dataset.select.scan import FIRST_ROWS, next_piece_rows
from lightning_latents.dataset.views import identity
from lightning_latents.dtypes import ITEM_SIZES
from lightning_latents.errors import LatentsError, suggest
from lightning_latents.formats.base import Cells
from lightning_latents.order.groups import groups
from lightning_latents.order.selection import ListedRows, Selection
from lightning_latents.storage.cache.cache import Cache
from lightning_latents.storage.files.fileset import FileSet

_VERSION = 1  # of the labels and of the cached file
_MOST_BUCKETS = 10_000


@dataclass(frozen=True)
class Buckets:
    rows: dict[str, Selection]  # by label, which checkpoints hold
    files: tuple[FileSet, ...] = ()


def find_buckets(reader: SourceReader, name: str) -> Buckets:
    """`name` is an output field or a stored one."""
    source = reader.source
    if name not in reader.types and name not in source.table.fields:
        known = dict.fromkeys([*reader.types, *source.table.fields])
        raise LatentsError(f"bucket_by names {name!r}, which source {source.name!r} lacks. {suggest(name, known)}")
    if not source.selection.count:
        return Buckets({})
    labeller = _Labeller(reader, name)
    if labeller.has_one_shape:
        return Buckets({labeller.label(reader.sample[:1])[0][0]: source.selection})

    key = f"{_VERSION} {source.fingerprint} {labeller.field!a} {identity(source.table, labeller.stored_names)}"
    file = Cache.of(source.config).entry("buckets", key, lambda stream: _write(labeller, stream))
    # The rows of one bucket after another, then JSON with the count of each, then the size of that JSON.
    mapped = MappedInts(file)
    counts: dict[str, int] = json.loads(file.read(file.size - 8 - mapped.summary, mapped.summary))
    starts = dict(zip(counts, np.cumsum([0, *counts.values()]).tolist(), strict=False))
    if source.selection.count > MOST_IN_MEMORY:
        return Buckets({label: MappedRows(mapped, starts[label], n) for label, n in counts.items()}, (mapped.files,))
    return Buckets({label: ListedRows(mapped.take(starts[label] + np.arange(n))) for label, n in counts.items()})


class _Labeller:
    def __init__(self, reader: SourceReader, name: str) -> None:
        self.source, self.name, self._reader = reader.source, name, reader
        self.field = self.source.fields.get(name, Field(name))
        self.stored_names = stored_names({name: self.field})
        self._stored = None if name in reader.types else field_reader(self.source, name, Field(), reader.sample)
        self._type = reader.types[name] if self._stored is None else self._stored.type

    @property
    def has_one_shape(self) -> bool:
        """Whether the format or the declaration gives all rows the same shape, so that none need be read."""
        if isinstance(self.field, Choice) or self._type.dtype is None:
            return False
        shape = self.field.shape or (self.field.shape is None and self.source.table.fields[self.stored_names[0]].shape)
        return bool(shape) and -1 not in (shape or ())

    def label(self, rows: Ints) -> tuple[list[str], Ints, int]:
        """The distinct labels, which of them each row has, and the bytes that the rows take."""
        first, *others = [self._stored.read(rows)] if self._stored else self._reader.variants(self.name, rows)
        labels, which = _labels(self.name, first, self._type)
        if isinstance(self.field, Choice) and not (_is_shaped(first) and all(_same_shapes(first, o) for o in others)):
            raise LatentsError(
                f"bucket_by={self.name!r} is a Choice of source {self.source.name!r} whose variants are single values "
                "or differ in shape, so a row's bucket would depend on the draw. Name a field that is not drawn."
            )
        return labels, which, int(first.spans.sizes.sum()) if isinstance(first, Cells) else 0


def _write(labeller: _Labeller, stream: BinaryIO) -> None:
    source, selection = labeller.source, labeller.source.selection
    announce_scan(f"bucket_by={labeller.name!r}", source.config, source.table, labeller.stored_names, selection)
    numbers: dict[str, int] = {}
    buckets, counts = np.empty(selection.count, np.uint16), np.zeros(_MOST_BUCKETS, np.int64)
    start, count = 0, FIRST_ROWS
    while start < selection.count:
        rows = selection.rows(np.arange(start, min(start + count, selection.count)))
        labels, which, size = labeller.label(rows)
        found = np.array([numbers.setdefault(label, len(numbers)) for label in labels])[which]
        if len(numbers) > _MOST_BUCKETS:
            raise LatentsError(
                f"bucket_by={labeller.name!r} gives source {source.name!r} over {_MOST_BUCKETS:,} buckets. "
                "Name a field with few distinct shapes or values."
            )
        buckets[start : start + len(rows)] = found
        counts += np.bincount(found, minlength=_MOST_BUCKETS)
        start, count = start + len(rows), next_piece_rows(len(rows), size)

    order = [numbers[label] for label in sorted(numbers)]
    places = dict(zip(order, np.cumsum([0, *counts[order]]).tolist(), strict=False))
    start = 0
    for rows in in_pieces(selection, 2**20):
        for number, members in groups(buckets[start : start + len(rows)].astype(np.int64)):
            stream.seek(8 * places[number])
            places[number] += stream.write(rows[members].astype("<i8").tobytes()) // 8
        start += len(rows)
    footer = json.dumps({label: int(counts[numbers[label]]) for label in sorted(numbers)}).encode()
    stream.seek(8 * selection.count)
    stream.write(footer + len(footer).to_bytes(8, "little"))


def _is_shaped(values: Values) -> bool:
    return isinstance(values, Cells) and values.shapes is not None and bool(values.shapes.shape[1])


def _same_shapes(one: Values, other: Values) -> bool:
    return isinstance(one, Cells) and isinstance(other, Cells) and np.array_equal(one.shapes, other.shapes)  # type: ignore[arg-type]


def _labels(name: str, values: Values, value_type: ValueType) -> tuple[list[str], Ints]:
    if not isinstance(values, Cells):
        if value_type.kind != "text":
            raise LatentsError(f"bucket_by={name!r} holds {value_type} values. Declare its dtype= and shape= or cast=.")
        texts, which = np.unique(values, return_inverse=True)
        return texts.tolist(), which
    assert values.shapes is not None
    if values.shapes.shape[1]:
        # As single values, lines sort many times faster than with `axis=0`.
        lines = np.ascontiguousarray(values.shapes).view(f"V{8 * values.shapes.shape[1]}")[:, 0]
        _, firsts, which = np.unique(lines, return_index=True, return_inverse=True)
        return ["x".join(map(str, shape_of(shape))) for shape in values.shapes[firsts]], which
    dtype = str(value_type.dtype)
    column = as_tensor(values.spans.gather(ITEM_SIZES[dtype]), torch_dtype(dtype), (len(values.spans),))
    column = column.to(torch_dtype(str(value_type.cast)))
    numbers, which = np.unique((column.double() if column.is_floating_point() else column).numpy(), return_inverse=True)
    # 3 and 3.0 are one bucket, whatever dtype each source stores.
    return [str(int(number) if number % 1 == 0 else number) for number in numbers.tolist()], which
