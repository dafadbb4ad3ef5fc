"""Our own format: safetensors shards and a JSON manifest. Opening reads the manifest alone."""

import json
import math
import posixpath
from collections.abc import Iterable, Sequence
from functools import partial

import numpy as np

from lightning_latents.arrays import Ints
from lightning_latents.config import Source
from lightning_latents.errors import LatentsError, examples
from lightning_latents.formats.base import Cells, Checksum, FileSeries, StoredField, Table
from lightning_latents.formats.checksums import shard_checksums
from lightning_latents.formats.latents.manifest import (
    MANIFEST,
    OFFSETS,
    SHAPES,
    SHARD_SUFFIX,
    UNFINISHED,
    Fields,
    FieldSpec,
    Manifest,
    Shard,
    parse_manifest,
    shard_header,
)
from lightning_latents.storage.cache.shard import CachedShard
from lightning_latents.storage.files.base import File, Folder, LocalFolder
from lightning_latents.storage.files.fileset import FileSet
from lightning_latents.storage.files.location import Location
from lightning_latents.storage.memory.maps import Map
from lightning_latents.storage.memory.spans import out_of_range

# Room for millions of shards.
_LARGEST_MANIFEST = 2**30
_OWN_ENDINGS = (SHARD_SUFFIX, f"/{MANIFEST}", f"/{UNFINISHED}")


def is_own_file(name: str) -> bool:
    """Whether a file belongs to a dataset in this format, finished or not."""
    return name.endswith(_OWN_ENDINGS) or name in (MANIFEST, UNFINISHED)


def has_manifest(location: Location) -> bool:
    """True also where the manifest is yet to come or was lost, so that a part never opens as plain safetensors."""
    if location.names is not None:
        return any(map(is_own_file, location.names))
    return location.folder.find(MANIFEST) is not None or any(map(is_own_file, location.folder.children()[1]))


def open_manifest(location: Location, source: Source) -> Table:
    """A folder or its manifest gives all rows. A list or glob of its shards gives theirs, in that order."""
    folder = location.folder
    chosen = [name for name in location.names or () if name != MANIFEST]
    nested = sorted({posixpath.dirname(name) for name in chosen if "/" in name and is_own_file(name)})
    if nested:
        raise LatentsError(
            f"The files chosen in {folder.label} belong to separate datasets ({examples(nested)}). "
            "Give each folder as a source of its own."
        )
    manifest, manifest_file = _read_manifest(folder)
    shards: Sequence[Shard] = manifest.shards
    if chosen:
        listed = {shard.file: shard for shard in shards}
        strangers = [name for name in chosen if name not in listed]
        if strangers:
            raise LatentsError(
                f"{manifest_file.label} does not list {examples(strangers)}. Give the folder, or only its shards."
            )
        shards = [listed[name] for name in chosen]
    # A selection may leave out exactly the rows of a lost shard, so then a shard is missed only when it is read.
    if source.rows is None and source.exclude is None and source.skip_rows is None:
        _check_present(folder, shards)
    files = [_ShardFile(folder, shard, manifest.fields) for shard in shards]
    return ManifestTable(location.label if chosen else folder.label, manifest, shards, files)


def _read_manifest(folder: Folder) -> tuple[Manifest, File]:
    file = folder.find(MANIFEST)
    if file is None and folder.find(UNFINISHED) is not None:
        raise LatentsError(
            f"{folder.label} is unfinished: its writer is still running, or was stopped. Wait for it, or run it again."
        )
    if file is None:
        folder.raise_refusal()
        raise LatentsError(
            f"{folder.label} has no {MANIFEST}, which lists its shards and says how their bytes make rows. "
            "Copy the manifest too, or write the dataset again."
        )
    if file.size > _LARGEST_MANIFEST:
        raise LatentsError(f"{file.label} has {file.size:,} bytes, too many for a manifest. Restore it.")
    return parse_manifest(file.read_index(), file.label), file


def _check_present(folder: Folder, shards: Sequence[Shard]) -> None:
    """An object store is asked for one listing, and not about each shard."""
    if not folder.can_list():
        return
    listed = set() if isinstance(folder, LocalFolder) else set(folder.children()[1])
    for shard in shards:
        if shard.file not in listed:
            folder.file(shard.file, shard.size)


class _ShardFile(File):
    """A shard that is looked up when it is first needed, and checked against the manifest when it is mapped."""

    def __init__(self, folder: Folder, shard: Shard, fields: Fields) -> None:
        self.label = f"{folder.label.rstrip('/')}/{shard.file}"
        self.identity = f"{self.label}:{shard.sha256}"
        self._folder = folder
        self._shard = shard
        self._fields = fields
        self._found: File | None = None
        self.is_remote = folder.is_remote
        self.is_cached = folder.is_cached

    @property
    def size(self) -> int:
        return self._shard.size

    def read(self, offset: int, size: int) -> bytes:
        return self._file().read(offset, size)

    def map(self) -> Map:
        file_map = self._file().map()
        self._check_header()
        return file_map

    def cached_shard(self) -> CachedShard | None:
        return self._file().cached_shard()

    def _file(self) -> File:
        if self._found is None:
            name = self._shard.file
            file = self._folder.defer(name, partial(self._folder.file, name, self.size), self.size)
            file.expect(("sha256", self._shard.sha256))
            self._found = file
        return self._found

    def _check_header(self) -> None:
        shard = self._shard
        content = self.read(0, shard.data_start)
        try:
            header = json.loads(content[8:])
        except (ValueError, RecursionError):
            header = None
        expected = shard_header(self._fields, shard.first_row, shard.rows, shard.tag, shard.tensors)
        if not isinstance(header, dict) or int.from_bytes(content[:8], "little") != shard.data_start - 8:
            problem = f"it has no valid header of {shard.data_start:,} bytes"
        elif header != expected:
            key = next(key for key in expected | header if key not in expected or header.get(key) != expected[key])
            problem = f"its header gives {key!r} as {header.get(key)!r:.200}, not {expected.get(key)!r:.200}"
        else:
            return
        raise LatentsError(
            f"{self.label} is not the shard that {MANIFEST} describes: {problem}. "
            "One of them was damaged or replaced: restore it, or write the dataset again."
        )


class ManifestTable(Table):
    """The rows of a dataset in our own format. The manifest says where each tensor of each shard lies."""

    format = "latents"

    def __init__(self, label: str, manifest: Manifest, shards: Sequence[Shard], files: Sequence[File]) -> None:
        self.label = label
        self.provenance = manifest.provenance
        self.files = FileSet(files)
        self.fields = {name: _stored_field(spec) for name, spec in manifest.fields.items()}
        self.shard_rows = np.array([shard.rows for shard in shards], np.int64)
        self._specs = manifest.fields
        self._digests = {number: ("sha256", shard.sha256) for number, shard in enumerate(shards)}
        self._starts: dict[str, Ints] = {}  # per tensor: where it starts in each shard
        self._sizes: dict[str, Ints] = {}
        data_starts = np.array([shard.data_start for shard in shards], np.int64)
        for name in shards[0].tensors if shards else ():
            starts, stops = np.array([shard.tensors[name] for shard in shards], np.int64).T
            self._starts[name] = data_starts + starts
            self._sizes[name] = stops - starts

    def locate(self, rows: Ints, names: Sequence[str]) -> dict[str, Cells]:
        shards, places = self.split(rows)
        cells = {}
        for name in names:
            field = self._specs[name]
            shape = field.fixed_shape
            if shape is None:
                cells[name] = self._locate_uneven(name, rows, shards, places)
            else:
                stride = math.prod(shape) * field.item_size
                offsets = self._starts[name][shards] + places * stride
                cells[name] = Cells(self.files.spans(shards, offsets, stride))
        return cells

    def checksums(self, rows: Ints) -> Iterable[Checksum]:
        return shard_checksums(self, rows, self._digests)

    def sample(self) -> Iterable[bytes]:
        """The checksums stand for all of the content, and cost no read."""
        return (bytes.fromhex(digest) for _, digest in self._digests.values())

    def file_series(self, names: Sequence[str]) -> list[FileSeries]:
        return [FileSeries(names, self.files.files, (), self.sample(), "all")]

    def _locate_uneven(self, name: str, rows: Ints, shards: Ints, places: Ints) -> Cells:
        field = self._specs[name]
        offsets_at = self._starts[name + OFFSETS][shards] + places * 8
        starts, stops = self.files.numbers(shards, offsets_at, "<i8", 2).T
        counts = stops - starts
        shapes = None
        damaged = out_of_range(starts, counts, self._sizes[name][shards] // field.item_size)
        if field.shape is not None:
            rank = len(field.shape)
            shapes_at = self._starts[name + SHAPES][shards] + places * 8 * rank
            shapes = self.files.numbers(shards, shapes_at, "<i8", rank)
            # Summed as logarithms, because a product of damaged sizes can overflow to the right count.
            is_huge = np.log2(np.maximum(shapes, 1)).sum(axis=1) > 50
            damaged |= is_huge | (shapes < 0).any(axis=1) | (shapes.prod(axis=1) != counts)
        if damaged.any():
            first = int(damaged.argmax())
            shape = "" if shapes is None else f" with the shape {tuple(shapes[first].tolist())}"
            raise LatentsError(
                f"{self.files.files[shards[first]].label} is damaged: it puts {name!r} of row {rows[first]} at "
                f"elements {starts[first]:,} to {stops[first]:,}{shape}. Restore it, or write it again."
            )
        offsets = self._starts[name][shards] + starts * field.item_size
        return Cells(self.files.spans(shards, offsets, counts * field.item_size), shapes)


def _stored_field(spec: FieldSpec) -> StoredField:
    if spec.kind == "json":
        return StoredField("object", decode=json.loads)
    return StoredField(spec.kind, spec.dtype, spec.fixed_shape)
