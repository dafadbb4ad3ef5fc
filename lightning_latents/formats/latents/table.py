"""The table of our own format: safetensors shards and a JSON manifest."""

import json
import math
from collections.abc import Iterable, Sequence
from functools import partial

import numpy as np

from lightning_latents.arrays import Ints
from lightning_latents.errors import LatentsError
from lightning_latents.formats.base import Cells, Checksum, FileSeries, StoredField, Table
from lightning_latents.formats.checksums import shard_checksums
from lightning_latents.formats.latents.array_lists import ArrayLists
from lightning_latents.formats.latents.manifest import (
    MANIFEST,
    OFFSETS,
    SHAPES,
    Fields,
    FieldSpec,
    Manifest,
    Shard,
    shard_header,
)
from lightning_latents.storage.cache.shard import CachedShard
from lightning_latents.storage.files.base import File, Folder
from lightning_latents.storage.files.fileset import FileSet
from lightning_latents.storage.memory.maps import Map
from lightning_latents.storage.memory.spans import Spans, out_of_range

INPUT = "_input"  # the field that numbers the rows as the writer's input did, where some were skipped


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
    can_grow = True

    def __init__(self, label: str, folder: Folder, manifest: Manifest, shards: Sequence[Shard], skipped: Ints) -> None:
        self.label = label
        self.provenance = manifest.provenance
        self.files = FileSet([_ShardFile(folder, shard, manifest.fields) for shard in shards])
        self.skipped_inputs = skipped
        fields = {name: _stored_field(spec) for name, spec in manifest.fields.items()}
        if len(skipped):
            fields.setdefault(INPUT, StoredField("array", "int64", (), by_default=False))
        self.fields = fields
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
            field = self._specs.get(name)
            if field is None:
                cells[name] = Cells(Spans.of_rows(self._input_numbers(rows)))
            elif field.fixed_shape is None:
                cells[name] = self._locate_uneven(name, rows, shards, places)
            else:
                stride = math.prod(field.fixed_shape) * field.item_size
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

    def _input_numbers(self, rows: Ints) -> Ints:
        """With the inputs 1 and 2 skipped, row 1 is input 3."""
        rows_before = self.skipped_inputs - np.arange(len(self.skipped_inputs))
        return rows + np.searchsorted(rows_before, rows, side="right")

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
    if spec.kind == "arrays":
        return StoredField("object", decode=ArrayLists(str(spec.dtype), spec.axes), type_name="lists of arrays")
    return StoredField(spec.kind, spec.dtype, spec.fixed_shape)
