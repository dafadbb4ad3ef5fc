"""Sort a source's rows into buckets, by the shape of a field or the value of a scalar. It happens once per node."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from lightning_latents.arrays import Ints
from lightning_latents.config import Choice, Field
from lightning_latents.dataset.batch.tensors import as_tensor, shape_of, torch_dtype
from lightning_latents.dataset.fields.declared import known_shape, stored_names
from lightning_latents.dataset.fields.factory import field_reader
from lightning_latents.dataset.fields.field import Values
from lightning_latents.dataset.fields.reader import SourceReader
from lightning_latents.dataset.select.downloads import announce_scan
from lightning_latents.dataset.select.pieces import Pieces
from lightning_latents.dataset.select.row_lists import MOST_IN_MEMORY, ROW_COLUMN, MappedRows
from lightning_latents.dataset.select.scan import SCAN_BYTES, Array
from lightning_latents.dataset.views import identity
from lightning_latents.dtypes import ITEM_SIZES
from lightning_latents.errors import LatentsError, suggest
from lightning_latents.formats.base import Cells
from lightning_latents.formats.derived import ColumnWriter, derive
from lightning_latents.order.hashing import digest
from lightning_latents.order.selection import ListedRows, Selection
from lightning_latents.storage.cache.cache import Cache
from lightning_latents.storage.files.fileset import FileSet

_VERSION = 1  # of the labels and of the cached file
_MOST_BUCKETS = 10_000
_ROWS_SORTED_AT_ONCE = 2**22
_LONGEST_LIST_OF_SIZES = 6  # SDXL's: the original size, the corner of the crop and the target size

_BucketNumbers = npt.NDArray[np.uint16]


@dataclass(frozen=True)
class SourceBuckets:
    """The rows of one source in each of its buckets."""

    rows: dict[str, Selection]  # by label, which checkpoints hold
    digest: str | None = None  # of which row is in which bucket, where there are several
    files: tuple[FileSet, ...] = ()  # where the lists lie, if they are mapped


def find_buckets(reader: SourceReader, name: str) -> SourceBuckets:
    """`name` is an output field or a stored one."""
    source = reader.source
    if name not in reader.types and name not in source.table.fields:
        known = dict.fromkeys([*reader.types, *source.table.fields])
        raise LatentsError(f"bucket_by names {name!r}, which source {source.name!r} lacks. {suggest(name, known)}")
    if not source.selection.count:
        return SourceBuckets({})
    labeller = _Labeller(reader, name)
    if labeller.has_one_shape:
        labels, _ = labeller.label(labeller.read(reader.sample[:1]))
        return SourceBuckets({labels[0]: source.selection})

    key = f"{_VERSION} {source.fingerprint} {labeller.field!a} {identity(source.table, labeller.stored_names)}"
    file = derive(Cache.of(source.config), "buckets", key, lambda writer: _write_buckets(labeller, writer))
    is_mapped = source.selection.count > MOST_IN_MEMORY
    rows: dict[str, Selection] = {}
    start = 0
    for label, count in file.metadata["counts"].items():
        mapped = MappedRows(file, start, count)
        rows[label] = mapped if is_mapped else ListedRows(mapped.rows(np.arange(count)))
        start += count
    return SourceBuckets(rows, file.metadata["digest"], (file.files,) if is_mapped else ())


def holds_sizes(reader: SourceReader, name: str) -> bool:
    """Whether a field that has one shape looks like a few sizes for each row, such as `[height, width]`."""
    labeller = _Labeller(reader, name)
    first = labeller.read(reader.sample[:1])
    if not _is_shaped(first):
        return False
    assert isinstance(first, Cells)
    numbers = labeller.numbers(first)
    if not 0 < numbers.size <= _LONGEST_LIST_OF_SIZES:
        return False
    return bool(numbers.max() > 1 and numbers.min() >= 0 and (numbers % 1 == 0).all())


class _Labeller:
    """Reads the field that `bucket_by` names, and gives each row the label of its bucket."""

    def __init__(self, reader: SourceReader, name: str) -> None:
        self.source = reader.source
        self.name = name
        self.field = self.source.fields.get(name, Field(name))
        self.stored_names = stored_names({name: self.field})
        self._reader = reader
        if name in reader.types:
            self._own_reader = None
            self._type = reader.types[name]
        else:
            self._own_reader = field_reader(self.source, name, Field(), reader.sample)
            self._type = self._own_reader.type

    @property
    def has_one_shape(self) -> bool:
        """Whether the format or the declaration gives all rows the same shape, so that none need be read."""
        if isinstance(self.field, Choice) or self._type.dtype is None:
            return False
        shape = known_shape(self.source.table, self.field)
        return shape is not None and len(shape) > 0 and -1 not in shape

    def read(self, rows: Ints) -> Values:
        if self._own_reader is not None:
            return self._own_reader.read(rows)
        first, *others = self._reader.variants(self.name, rows)
        if isinstance(self.field, Choice) and not _have_same_shapes(first, others):
            raise LatentsError(
                f"bucket_by={self.name!r} is a Choice of source {self.source.name!r} whose variants are single values "
                "or differ in shape, so a row's bucket would depend on the draw. Name a field that is not drawn."
            )
        return first

    def label(self, values: Values) -> tuple[list[str], Ints]:
        """The distinct labels, and which of them each row has."""
        if not isinstance(values, Cells):
            if self._type.kind != "text":
                raise LatentsError(
                    f"bucket_by={self.name!r} holds {self._type} values, which have no shape. Declare the field in "
                    "fields=: raw bytes with Field(dtype=), and other values with Field(cast=)."
                )
            texts, which = np.unique(values, return_inverse=True)
            return texts.tolist(), which
        assert values.shapes is not None
        if _is_shaped(values):
            return _shape_labels(values.shapes)
        numbers, which = np.unique(self.numbers(values)[:, 0], return_inverse=True)
        # 3 and 3.0 are one bucket, whatever dtype each source stores.
        return [str(int(number) if number % 1 == 0 else number) for number in numbers.tolist()], which

    def numbers(self, cells: Cells) -> Array:
        """A line of values for each row. All rows are as long as the first."""
        dtype = str(self._type.dtype)
        size = int(cells.spans.sizes[0])
        shape = (len(cells.spans), size // ITEM_SIZES[dtype])
        stored = as_tensor(cells.spans.gather(size), torch_dtype(dtype), shape)
        cast = stored.to(torch_dtype(str(self._type.cast)))
        return (cast.double() if cast.is_floating_point() else cast).numpy()


def _write_buckets(labeller: _Labeller, writer: ColumnWriter) -> None:
    """The rows of one bucket after another, in the order of the labels."""
    labels, buckets = _label_all_rows(labeller)
    counts = np.zeros(len(labels), np.int64)
    for _, part in _in_parts(buckets):
        counts += np.bincount(part, minlength=len(labels))
    for indices in _sorted_by_bucket(buckets, counts):
        writer.append({ROW_COLUMN: labeller.source.selection.rows(indices)})
    writer.metadata["counts"] = dict(zip(labels, counts.tolist(), strict=True))
    parts = (part.astype("<u2").tobytes() for _, part in _in_parts(buckets))
    writer.metadata["digest"] = digest(parts) if len(labels) > 1 else None


def _label_all_rows(labeller: _Labeller) -> tuple[list[str], _BucketNumbers]:
    """The sorted labels, and for each selected row the place of its label among them."""
    source = labeller.source
    announce_scan(f"bucket_by={labeller.name!r}", source.config, source.table, labeller.stored_names, source.selection)
    numbers: dict[str, int] = {}  # in the order in which the labels are met
    buckets = np.empty(source.selection.count, np.uint16)
    start = 0
    pieces = Pieces(source.selection, SCAN_BYTES, first_rows=32)
    for rows in pieces:
        values = labeller.read(rows)
        size = int(values.spans.sizes.sum()) if isinstance(values, Cells) else 0
        pieces.saw(max(size, 1))
        labels, which = labeller.label(values)
        found = np.array([numbers.setdefault(label, len(numbers)) for label in labels])
        if len(numbers) > _MOST_BUCKETS:
            raise LatentsError(
                f"bucket_by={labeller.name!r} gives source {source.name!r} over {_MOST_BUCKETS:,} buckets. "
                "Name a field with few distinct shapes or values."
            )
        buckets[start : start + len(rows)] = found[which]
        start += len(rows)
    _renumber_by_label(buckets, numbers)
    return sorted(numbers), buckets


def _renumber_by_label(buckets: _BucketNumbers, numbers: Mapping[str, int]) -> None:
    new_numbers = np.argsort([numbers[label] for label in sorted(numbers)])
    for _, part in _in_parts(buckets):
        part[:] = new_numbers[part]


def _sorted_by_bucket(buckets: _BucketNumbers, counts: Ints) -> Iterator[Ints]:
    """A stable `argsort` in bounded memory. A piece is a few small buckets, or a part of a large one."""
    ends = np.cumsum(counts)
    first = 0
    while first < len(counts):
        furthest = ends[first] - counts[first] + _ROWS_SORTED_AT_ONCE
        stop = max(int(np.searchsorted(ends, furthest, side="right")), first + 1)
        parts = _members(buckets, first, stop)
        if stop == first + 1:
            yield from parts
        else:
            indices = np.concatenate(list(parts))
            yield indices[np.argsort(buckets[indices], kind="stable")]
        first = stop


def _members(buckets: _BucketNumbers, first: int, stop: int) -> Iterator[Ints]:
    """The indices of the rows in the buckets `first..stop`."""
    for start, part in _in_parts(buckets):
        yield start + np.flatnonzero((part >= first) & (part < stop))


def _in_parts(buckets: _BucketNumbers) -> Iterator[tuple[int, _BucketNumbers]]:
    for start in range(0, len(buckets), _ROWS_SORTED_AT_ONCE):
        yield start, buckets[start : start + _ROWS_SORTED_AT_ONCE]


def _shape_labels(shapes: Ints) -> tuple[list[str], Ints]:
    # As single values, lines sort many times faster than with `axis=0`.
    lines = np.ascontiguousarray(shapes).view(f"V{8 * shapes.shape[1]}")[:, 0]
    _, firsts, which = np.unique(lines, return_index=True, return_inverse=True)
    return ["x".join(map(str, shape_of(shape))) for shape in shapes[firsts]], which


def _is_shaped(values: Values) -> bool:
    """Whether the values are arrays with at least one axis."""
    return isinstance(values, Cells) and values.shapes is not None and values.shapes.shape[1] > 0


def _have_same_shapes(first: Values, others: list[Values]) -> bool:
    if not _is_shaped(first):
        return False
    shapes = [values.shapes if isinstance(values, Cells) else None for values in [first, *others]]
    return all(np.array_equal(np.asarray(shapes[0]), np.asarray(other)) for other in shapes)
