"""The protocol that every format implements."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from lightning_latents.arrays import Ints, Mask
from lightning_latents.errors import LatentsError
from lightning_latents.lazy import cached_property
from lightning_latents.storage.cache.cache import DerivedFile
from lightning_latents.storage.files.base import File
from lightning_latents.storage.files.fileset import FileSet, map_limit
from lightning_latents.storage.memory.spans import Spans
from lightning_latents.storage.remote.ranges import read_sample

if TYPE_CHECKING:
    import pyarrow as pa

    from lightning_latents.formats.chosen import ChosenFiles

FileLayout = Literal["stacked", "samples", "groups"]

_SAMPLED_FILES = 4
_SAMPLES_PER_FILE = 4
_SAMPLE_BYTES = 4096


@dataclass(frozen=True)
class StoredField:
    """What a field's bytes mean.

    - "array": little-endian elements of `dtype` in C order. `shape` is a row's shape where the format fixes it (`()`
      for a scalar). Otherwise it is None, and `Cells.shapes` gives each row's, or the row is flat.
    - "text": UTF-8.
    - "bytes": unknown, until the user declares a dtype.
    - "object": whatever the picklable `decode` makes of a row's bytes. Numbers, arrays and tensors become tensors.
    """

    kind: Literal["array", "text", "bytes", "object"]
    dtype: str | None = None
    shape: tuple[int, ...] | None = None
    decode: Callable[[bytes], Any] | None = None
    pickled: bool = False  # `decode` can run code, so it is called only with allow_pickle
    by_default: bool = True  # read when `fields` is not given
    is_loose: bool = False  # it only may belong to the rows, so it gives way to a joined field of its name
    is_unseen: bool = False  # it has a default and no file that opening looked into has it, but others may
    unknown_serializer: str | None = None  # a user's own, or damage: the bytes are read only if `fields` asks
    has_missing: bool = False  # some rows are known to have no value, and it is cheap to look for them at opening
    doubt: str | None = None  # a warning for whoever reads the field
    type_name: str | None = None  # the format's own name for a type that is decoded into objects


@dataclass(frozen=True)
class Cells:
    """One field of several rows: where its bytes lie.

    `shapes` has a line for each row, filled up with -1 where ranks differ. `missing` is true for a row that has no
    value, such as a null or an absent member. Such a row has no bytes, or those of a NaN. None means that all have one.
    """

    spans: Spans
    shapes: Ints | None = None
    missing: Mask | None = None

    def __getitem__(self, which: Ints | slice) -> "Cells":
        shapes = None if self.shapes is None else self.shapes[which]
        missing = None if self.missing is None else self.missing[which]
        return Cells(self.spans[which], shapes, missing)

    @classmethod
    def merge(cls, count: int, parts: Sequence[tuple[Ints | slice, "Cells"]]) -> "Cells":
        """Put each part's rows at the given places among `count`."""
        if len(parts) == 1 and isinstance(parts[0][0], slice):
            return parts[0][1]
        spans = Spans.merge(count, [(places, part.spans) for places, part in parts])
        return cls(spans, _merge_shapes(count, parts), _merge_missing(count, parts))


def _merge_shapes(count: int, parts: Sequence[tuple[Ints | slice, Cells]]) -> Ints | None:
    shaped = [(places, part.shapes) for places, part in parts if part.shapes is not None]
    if not shaped:
        return None
    # Where formats fix a shape, it is one line that is broadcast to all rows.
    all_fixed = len(shaped) == len(parts) and all(len(part) and part.strides[0] == 0 for _, part in shaped)
    if all_fixed and len({part[:1].tobytes() for _, part in shaped}) == 1:
        line = shaped[0][1][0]
        return np.broadcast_to(line, (count, len(line)))
    shapes = np.full((count, max(part.shape[1] for _, part in shaped)), -1)
    for places, part in shaped:
        shapes[places, : part.shape[1]] = part
    return shapes


def _merge_missing(count: int, parts: Sequence[tuple[Ints | slice, Cells]]) -> Mask | None:
    masks = [(places, part.missing) for places, part in parts if part.missing is not None]
    if not masks:
        return None
    missing = np.zeros(count, bool)
    for places, mask in masks:
        missing[places] = mask
    return missing


@dataclass(frozen=True)
class Checksum:
    """A checksum that is stored with the data, for `verify` to compare."""

    name: str  # unique in its table
    rows: range  # the rows that it covers
    compare: Callable[[], None]  # reads the bytes, and raises a `LatentsError` that names the file if they differ


@dataclass(frozen=True)
class FileSeries:
    """The user's files that hold some of a table's fields, one for each shard, and what shows that they have changed.

    Saved states hold digests of `sample` and `marks`, so neither may change between releases, or hold a path or a time.
    A mark tells a shard from the others by what opening reads anyway: it must not cost a request. `marks_cover` says
    whether the marks stand for the shards' sizes alone, for a part of their content or, as checksums do, for all of it.
    """

    fields: Sequence[str]
    files: Sequence[File]
    sample: Iterable[bytes]  # a bounded sample of the content
    marks: Iterable[bytes]
    marks_cover: Literal["sizes", "part", "all"] = "sizes"


class Table(ABC):
    """The rows of one source, as stored. It is picklable, and keeps nothing per row in Python objects."""

    format: str
    label: str  # the path, for messages
    fields: Mapping[str, StoredField]
    shard_rows: Ints  # the row count of each shard, in order; a shard may be empty
    files: FileSet
    provenance: Mapping[str, Any] | None = None
    layout: FileLayout | None = None  # None where the format has no choice
    layout_doubt: str | None = None  # a warning that the layout is a guess
    files_doubt: str | None = None  # a warning that the files may not be the data
    is_parsed_whole = False  # opening reads every value, so a pass over a column costs less than opening did
    is_token_stream = False  # its rows are cut from flat files, which need not say their dtype
    has_blocks = False  # its rows are the blocks that `block_size` asks for
    can_grow = False  # its writer can append shards
    index_columns: Sequence[str] = ()  # the fields that hold a pandas index
    missing_word = "absent"  # what messages call a value that `Cells.missing` marks
    skipped_inputs: Ints = np.empty(0, np.int64)  # the places, in its writer's input, that got no row; ascending

    @abstractmethod
    def locate(self, rows: Ints, names: Sequence[str]) -> dict[str, Cells]:
        """Find these fields of these rows: thousands at a time, in any order, with repeats, and never none.

        Damage raises a `LatentsError` that names the file. Other fields are not decoded.
        """

    @property
    def locate_is_slow(self) -> bool:
        """Whether `locate` reads or requests each row. It is then given fewer rows at a time."""
        return any(files.request_rows or len(files.files) > map_limit() for files in self.file_sets())

    def is_small_part(self, names: Collection[str]) -> bool:
        """Whether these fields lie far apart from row to row, so that the pages around them hold nothing of use."""
        return False

    @cached_property
    def shard_ends(self) -> Ints:
        return np.cumsum(self.shard_rows, dtype=np.int64)

    @property
    def rows(self) -> int:
        return int(self.shard_ends[-1]) if len(self.shard_ends) else 0

    def split(self, rows: Ints) -> tuple[Ints, Ints]:
        """Each row's shard, and its place in that shard."""
        if len(self.shard_rows) == 1:
            return np.zeros_like(rows), rows
        shards = np.searchsorted(self.shard_ends, rows, side="right")
        return shards, rows - (self.shard_ends - self.shard_rows)[shards]

    def shard_range(self, shard: int) -> range:
        """The rows of a shard."""
        end = int(self.shard_ends[shard])
        return range(end - int(self.shard_rows[shard]), end)

    def shard_files(self, shard: int) -> Sequence[int]:
        """The numbers, in `files`, of those that hold a shard."""
        return [shard]

    def file_of(self, row: int) -> str:
        """Where a row lies, for messages."""
        numbers = self.shard_files(int(self.split(np.array([row]))[0][0]))
        return self.files.files[numbers[0]].label if len(numbers) == 1 else self.label

    def segment_lengths(self, rows: Ints) -> Ints:
        """For blocks of tokens: the lengths of the parts of documents that they are made of, in order."""
        raise LatentsError(f"The documents of {self.label} are not known. Set documents to the id that ends one.")

    def keys(self) -> "pa.Array | None":
        """A unique string for each row, in formats where rows have names."""
        return None

    def sample(self) -> Iterable[bytes]:
        """A bounded sample of the stored content, with no path or time in it. Saved fingerprints depend on it."""
        return sample_files(self.files.files)

    def file_series(self, names: Sequence[str]) -> Sequence[FileSeries]:
        """The files that hold these fields. Fields that lie in files of their own have a series of their own."""
        files = list({file.label: origin_of(file) for file in self.files.files}.values())
        return [FileSeries(names, files, self.sample(), size_marks(files))]

    def user_files(self) -> Iterable[File] | None:
        """The user's own files, some perhaps twice. None with a file for each row: finding each would take a call."""
        return (origin_of(file) for files in self.file_sets() for file in files.files)

    def row_paths(self, rows: Ints) -> list[str] | None:
        """The path of each row's file, in formats that have a file for each row."""
        return None

    def checksums(self, rows: Ints) -> Iterable[Checksum]:
        """Each stored checksum that covers any of these rows, which ascend. Many formats store none."""
        return ()

    def remember(self, files: "ChosenFiles") -> None:  # noqa: B027
        """Leave a note for one of the registry's `REOPENERS`, where choosing the files again would be slow."""

    def file_sets(self) -> Sequence[FileSet]:
        """Every file set that `locate` reads. A table built on others lists theirs."""
        return [self.files]


def spread(count: int, most: int) -> list[int]:
    """Up to `most` of `range(count)`, evenly spaced, with the first and the last."""
    return sorted({place * (count - 1) // (most - 1) for place in range(most)}) if count else []


def origin_of(file: File) -> File:
    """The user's own file behind any conversions."""
    return origin_of(file.origin) if isinstance(file, DerivedFile) else file


def size_marks(files: Sequence[File]) -> Iterator[bytes]:
    return (b"%d" % file.size for file in files)


def sample_files(files: Sequence[File]) -> Iterator[bytes]:
    chosen = [files[number] for number in spread(len(files), _SAMPLED_FILES)]
    ranges = [_sampled_ranges(file.size) for file in chosen]
    contents = iter(read_sample([(file, *each) for file, own in zip(chosen, ranges, strict=True) for each in own]))
    for file, own in zip(chosen, ranges, strict=True):
        yield file.size.to_bytes(8, "little")
        yield from islice(contents, len(own))


def _sampled_ranges(size: int) -> list[tuple[int, int]]:
    if size <= _SAMPLES_PER_FILE * _SAMPLE_BYTES:
        return [(0, size)]
    return [(at, _SAMPLE_BYTES) for at in spread(size - _SAMPLE_BYTES + 1, _SAMPLES_PER_FILE)]
