"""Open an MDS dataset from its index."""

import hashlib
import json
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np

from lightning_latents.arrays import Ints
from lightning_latents.config import Source
from lightning_latents.errors import LatentsError, examples
from lightning_latents.formats.base import Checksum, FileSeries, Table, origin_of, sample_files, spread
from lightning_latents.formats.checksums import shard_checksums
from lightning_latents.formats.indexed.compression import CODECS
from lightning_latents.formats.indexed.index import LARGEST_SHARD, Index, refuse_other_format, refuse_repeats
from lightning_latents.formats.indexed.parts import dataset_label, read_indexes
from lightning_latents.formats.indexed.rows import Column, RowTable
from lightning_latents.formats.indexed.shards import damaged, header_size, order_of_names
from lightning_latents.formats.mds.encodings import column_of
from lightning_latents.formats.mds.inflated import InflatedShard
from lightning_latents.storage.cache.cache import Cache
from lightning_latents.storage.files.base import File
from lightning_latents.storage.files.location import Location

LARGEST_SCHEMA = 2**24

_SCHEMA_KEYS = ("column_names", "column_encodings", "column_sizes")
_SAMPLED_SHARDS = 4
_SAMPLED_ENTRIES = 64
_ALGORITHMS = sorted(
    (name for name in hashlib.algorithms_guaranteed if not name.startswith("shake")),
    key=lambda name: (name != "sha256", name != "sha1", name),  # processors have instructions for these two
)


@dataclass(frozen=True)
class _Shard:
    """A shard as the index describes it. The file of a compressed one is its inflated copy."""

    file: File
    rows: int
    checksum: tuple[str, str] | None
    # Stands for a compressed shard's content, whichever of its two files exist: its sizes and hashes in the index.
    summary: bytes | None


class MdsTable(RowTable):
    """The rows of an MDS dataset."""

    format = "mds"

    def __init__(self, label: str, shards: Sequence[_Shard], columns: Mapping[str, Column], schema: list[Any]) -> None:
        self._schema = schema
        self._checksums = {number: shard.checksum for number, shard in enumerate(shards) if shard.checksum}
        self._marks = [shard.summary or f"{shard.file.size} {shard.checksum}".encode() for shard in shards]
        self._has_checksums = all(shard.checksum for shard in shards)
        self._summaries = [shards[number].summary or b"" for number in spread(len(shards), _SAMPLED_ENTRIES)]
        some = [shards[number] for number in spread(len(shards), _SAMPLED_SHARDS)]
        self._sampled = [shard.file for shard in some if not shard.summary]
        # Opening inflates the first and the last shard anyway, to settle shapes.
        first_and_last = [shards[number] for number in spread(len(shards), 2)]
        self._sampled += [shard.file for shard in first_and_last if shard.summary]
        super().__init__(label, [shard.file for shard in shards], [shard.rows for shard in shards], columns)

    def checksums(self, rows: Ints) -> Iterator[Checksum]:
        return shard_checksums(self, rows, self._checksums)

    def sample(self) -> Iterator[bytes]:
        yield from self._summaries
        yield from sample_files(self._sampled)

    def file_series(self, names: Sequence[str]) -> list[FileSeries]:
        files = [origin_of(file) for file in self.files.files]
        sample = chain(self.sample(), [order_of_names(files)])
        return [FileSeries(names, files, sample, self._marks, "all" if self._has_checksums else "sizes")]

    def _check_layout(self, shards: Ints, header_ends: Ints, starts: Ints, ends: Ints) -> None:
        """A copy of the schema lies between the offsets and the rows."""
        plausible = np.clip(starts, header_ends, header_ends + LARGEST_SCHEMA)
        self._expect(shards, starts, plausible, "its rows start at byte {:,}, too far from its header (byte {:,})")
        copies = self.files.spans(shards, header_ends, starts - header_ends).to_bytes()
        distinct_copies = dict(zip(copies, shards.tolist(), strict=True))
        for copy, shard in distinct_copies.items():
            try:
                found = _schema_of(json.loads(copy))
            except (ValueError, RecursionError):
                found = _schema_of(None)
            if found != self._schema:
                raise damaged(self.files.files[shard], _difference(found, self._schema, "the index"))
        if not self._size_count:
            needed = self._counts[shards] * self._fixed_bytes
            self._expect(shards, ends - starts, needed, "its rows take {:,} bytes, but their columns need {:,}")


def open_mds(location: Location, source: Source) -> Table:
    label = dataset_label(location)
    entries = [(index, entry) for index in read_indexes(location) for entry in _entries(index)]
    if not entries:
        raise LatentsError(f"The index of {label} lists no shards. Write the dataset again, or correct the path.")
    first_index, first = entries[0]
    columns = _columns(first_index, first)
    schema = _schema_of(first)
    shards = []
    for number, (index, entry) in enumerate(entries):
        shard = _open_shard(index, entry, location.cache, (number, len(entries)))
        shard.file.expect(shard.checksum)
        shards.append(shard)
        if _schema_of(entry) != schema:
            difference = _difference(_schema_of(entry), schema, shards[0].file.label)
            raise LatentsError(
                f"{shard.file.label} belongs to another dataset: {difference}. Open them as separate sources."
            )
    refuse_repeats(label, (shard.file for shard in shards))
    return MdsTable(label, shards, columns, schema)


def _entries(index: Index) -> list[Any]:
    refuse_other_format(index, "shards")
    entries = index.get(index.content, "shards", list)
    for entry in entries:
        kind = index.get(entry, "format", str)
        version = index.get(entry, "version", int)
        if (kind, version) != ("mds", 2):
            raise LatentsError(
                f"{index.label} lists shards in the format {reprlib.repr(kind)}, version {version}, but only 'mds', "
                "version 2, can be read. Write the dataset with MDSWriter."
            )
    return entries


def _schema_of(entry: Any) -> list[Any]:
    return [entry.get(key) if isinstance(entry, dict) else None for key in _SCHEMA_KEYS]


def _difference(found: list[Any], expected: list[Any], other: str) -> str:
    compared = zip(_SCHEMA_KEYS, found, expected, strict=True)
    key, own, theirs = next((key, own, theirs) for key, own, theirs in compared if own != theirs)
    listed = examples(own, 30) if isinstance(own, list) else "unreadable"
    return f"its {key} are {listed}, but {other} has {examples(theirs, 30)}"


def _columns(index: Index, entry: Any) -> dict[str, Column]:
    names = index.strings(entry, "column_names")
    encodings = index.strings(entry, "column_encodings")
    sizes = index.get(entry, "column_sizes", list)
    if not 0 < len(set(names)) == len(names) == len(encodings) == len(sizes):
        raise index.damaged(f"it has the columns {examples(names)}, {len(encodings)} encodings and {len(sizes)} sizes")
    fixed_sizes = [size for size in sizes if size is not None]
    are_counts = all(type(size) is int and size > 0 for size in fixed_sizes)
    if not are_counts or sum(fixed_sizes) > LARGEST_SHARD // 2:
        raise index.damaged(f"its column_sizes are {reprlib.repr(sizes)}")
    described = zip(names, encodings, sizes, strict=True)
    return {name: column_of(index, name, encoding, size) for name, encoding, size in described}


def _open_shard(index: Index, entry: Any, cache: Cache, place: tuple[int, int]) -> _Shard:
    rows = index.count(entry, "samples")
    raw = index.get(entry, "raw_data", dict)
    name = index.get(raw, "basename", str)
    size = index.count(raw, "bytes")
    if header_size(rows) > size:
        raise index.damaged(f"it gives {name!r} {rows:,} rows, too many for its {size:,} bytes")
    if not entry.get("compression"):
        return _Shard(index.file(name, size), rows, _checksum(raw), None)

    codec = index.get(entry, "compression", str).partition(":")[0]
    packed = index.get(entry, "zip_data", dict)
    packed_size = index.count(packed, "bytes")
    summary = json.dumps([rows, size, packed_size, _checksum(raw)]).encode()
    # Mosaic's reader inflates a shard next to the original, which it may then delete.
    inflated = index.find_inflated(name)
    if inflated and inflated.size == size:
        return _Shard(inflated, rows, _checksum(raw), summary)
    if codec not in CODECS:
        raise LatentsError(
            f"{index.label} names the compression {reprlib.repr(codec)}, but only {examples(CODECS)} can be read. "
            "Write the dataset with one of those."
        )
    origin = index.file(index.get(packed, "basename", str), packed_size)
    copy = None
    if not index.folder.can_list():
        copy = index.file(name, size)
        copy.expect(_checksum(raw))
    file = InflatedShard(origin, copy, cache, codec, size, place)
    return _Shard(file, rows, _checksum(packed), summary)


def _checksum(description: Mapping[str, Any]) -> tuple[str, str] | None:
    hashes = description.get("hashes")
    if isinstance(hashes, dict):
        for algorithm in _ALGORITHMS:
            if isinstance(hashes.get(algorithm), str):
                return algorithm, hashes[algorithm]
    return None
