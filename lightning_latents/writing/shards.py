"""Collect rows in memory, and store them a shard at a time while the caller goes on.

A safetensors header gives every tensor's size and comes first in the checksum, so a shard is held whole until it is
written.
"""

import hashlib
import json
from bisect import bisect_left
from collections import deque
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from lightning_latents.arrays import Bytes, Ints
from lightning_latents.dtypes import ITEM_SIZES
from lightning_latents.formats.latents.manifest import (
    OFFSETS,
    SHAPES,
    Fields,
    Shard,
    shard_header,
    tensor_types,
)
from lightning_latents.writing.columns import Columns, FieldRows, fields_of
from lightning_latents.writing.folder import OutputFolder
from lightning_latents.writing.records import Stretch

DEFAULT_SHARD_SIZE = "128MB"

# One SHA-256 stream is slower than a good disk.
_SHARDS_IN_FLIGHT = 2
_ALIGNMENT = 64
_TAG_BYTES = 16384
_LARGEST_RESERVE = 2**30


class _Filled(NamedTuple):
    """How much of a buffer is in use. It is replaced as a whole, so that an interrupt cannot leave half a batch."""

    rows: int
    sizes: dict[str, int]  # the bytes of each tensor


class _Buffer:
    """The tensors of one shard. It is reused, because fresh memory costs more than the copy into it."""

    def __init__(self) -> None:
        self._memory: dict[str, Bytes] = {}
        self.clear()

    def clear(self) -> None:
        self._filled = _Filled(0, {})
        self.start = 0  # the number of its first row, which may be a skipped one
        self.skipped: dict[int, str] = {}

    @property
    def stop(self) -> int:
        return self.start + self.rows + len(self.skipped)

    @property
    def is_empty(self) -> bool:
        return self.stop == self.start

    @property
    def rows(self) -> int:
        return self._filled.rows

    @property
    def size(self) -> int:
        return sum(self._filled.sizes.values())

    def tensors(self) -> dict[str, Bytes]:
        return {name: self._memory[name][:size] for name, size in self._filled.sizes.items()}

    def append(self, columns: Mapping[str, FieldRows], start: int, stop: int, shard_size: int) -> None:
        """Copy in the rows from `start` to `stop` of a batch."""
        parts = self._parts(columns, start, stop)
        total = max(sum(map(len, parts.values())), 1)
        sizes = dict(self._filled.sizes)
        for name, part in parts.items():
            used = sizes.get(name, 0)
            sizes[name] = used + len(part)
            memory = self._memory.get(name, part[:0])
            if name not in self._memory or sizes[name] > len(memory):
                share_of_shard = min(shard_size, _LARGEST_RESERVE) * len(part) // total
                grown = np.empty(max(share_of_shard, sizes[name] * 3 // 2), np.uint8)
                grown[:used] = memory[:used]
                self._memory[name] = grown
            self._memory[name][used : sizes[name]] = part
        self._filled = _Filled(self.rows + stop - start, sizes)

    def _parts(self, columns: Mapping[str, FieldRows], start: int, stop: int) -> dict[str, Bytes]:
        """The bytes that these rows add to each tensor."""
        parts: dict[str, Bytes] = {}
        for name, column in columns.items():
            bounds = column.bounds[start : stop + 1]
            parts[name] = column.data[bounds[0] : bounds[-1]]
            if column.spec.fixed_shape is None:
                used = self._filled.sizes.get(name, 0)
                offsets = (bounds - bounds[0] + used) // column.spec.item_size
                parts[name + OFFSETS] = _raw(offsets[1:] if self.rows else offsets)
            if column.shapes is not None:
                parts[name + SHAPES] = _raw(column.shapes[start:stop])
        return parts


class ShardWriter:
    """Stores runs of rows that the caller numbers. Once storing has failed, every later call fails too."""

    def __init__(self, folder: OutputFolder, fields: Fields | None, shard_size: int) -> None:
        self.fields = fields
        self._folder = folder
        self._shard_size = shard_size
        self._buffer = _Buffer()
        self._in_flight: deque[Future[_Buffer]] = deque()
        self._storing = ThreadPoolExecutor(_SHARDS_IN_FLIGHT, "latents-store")
        self._hashing = ThreadPoolExecutor(_SHARDS_IN_FLIGHT, "latents-hash")

    def add(self, columns: Columns, rows: Sequence[int], skipped: Mapping[int, str]) -> None:
        """Copy a batch whose rows have these numbers, but for those in `skipped`, which may list more.

        Together the numbers are consecutive. A batch that skips nothing and fits in a shard is never split.
        """
        if self._in_flight and self._in_flight[0].done():
            self._in_flight[0].result()
        self.fields = self.fields or fields_of(columns)
        if not skipped:
            if rows:
                self._copy(columns, 0, len(rows), rows[0])
            return
        for is_skipped, group in groupby(sorted({*rows, *skipped}), skipped.__contains__):
            run = list(group)
            if is_skipped:
                self._buffer_for(run[0]).skipped |= {row: skipped[row] for row in run}
            else:
                start = bisect_left(rows, run[0])
                self._copy(columns, start, start + len(run), run[0])

    def cut(self) -> None:
        """Start to store the rows in memory as a shard."""
        if self._buffer.is_empty:
            return
        spare = self._wait_for_oldest() if len(self._in_flight) == _SHARDS_IN_FLIGHT else _Buffer()
        full = self._buffer
        self._buffer = spare
        self._in_flight.append(self._storing.submit(self._store, full))

    def close(self) -> None:
        """Store all rows, and end the threads."""
        try:
            self.cut()
            while self._in_flight:
                self._wait_for_oldest()
        finally:
            self._buffer = _Buffer()  # so that closing again stores nothing
            self._storing.shutdown()
            self._hashing.shutdown()

    def _copy(self, columns: Columns, start: int, end: int, first_row: int) -> None:
        """Copy the rows from `start` to `end` of a batch, which are numbered from `first_row` on."""
        bounds = _stored_bounds(list(columns.values()))[: end + 1]
        if self._buffer.rows and self._buffer.size + bounds[end] - bounds[start] > self._shard_size:
            self.cut()
        while start < end:
            last_that_fits = int(np.searchsorted(bounds, bounds[start] + self._shard_size, side="right")) - 1
            stop = max(last_that_fits, start + 1)  # a row that is larger than a shard gets one of its own
            self._buffer_for(first_row).append(columns, start, stop, self._shard_size)
            first_row += stop - start
            start = stop
            if start < end:
                self.cut()

    def _buffer_for(self, row: int) -> _Buffer:
        """A buffer whose next row is this one."""
        if row != self._buffer.stop:
            self.cut()
        if self._buffer.is_empty:
            self._buffer.start = row
        return self._buffer

    def _wait_for_oldest(self) -> _Buffer:
        buffer = self._in_flight[0].result()  # a failure stays first in line
        self._in_flight.popleft()
        buffer.clear()
        return buffer

    def _store(self, buffer: _Buffer) -> _Buffer:
        shard = self._put_shard(buffer) if buffer.rows else None
        self._folder.record(Stretch(shard, buffer.skipped), self.fields)
        return buffer

    def _put_shard(self, buffer: _Buffer) -> Shard:
        assert self.fields is not None
        first_row = next(row for row in range(buffer.start, buffer.stop) if row not in buffer.skipped)
        types = tensor_types(self.fields, buffer.rows)
        tensors = buffer.tensors()
        # safetensors allows no gaps. With the widest elements first, every tensor is aligned all the same.
        names = sorted(types, key=lambda name: -ITEM_SIZES[types[name][0]])
        bounds = np.cumsum([0, *(len(tensors[name]) for name in names)]).tolist()
        ranges = {name: (bounds[place], bounds[place + 1]) for place, name in enumerate(names)}
        contents = [tensors[name] for name in names]
        tag = _tag(contents)

        header = json.dumps(shard_header(self.fields, first_row, buffer.rows, tag, ranges)).encode()
        header += b" " * (-(8 + len(header)) % _ALIGNMENT)
        pieces = [len(header).to_bytes(8, "little"), header, *contents]
        checksum = self._hashing.submit(_sha256, pieces)
        file = self._folder.target.shard_name(first_row, tag)
        self._folder.target.put(file, pieces)

        data_start = 8 + len(header)
        size = data_start + bounds[-1]
        return Shard(file, first_row, buffer.rows, size, checksum.result(), tag, data_start, ranges)


def _stored_bounds(columns: Sequence[FieldRows]) -> Ints:
    """The bytes that the first so many rows take in a shard, with their offsets and shapes."""
    uneven = [column.spec for column in columns if column.spec.fixed_shape is None]
    numbers = sum(1 + len(spec.shape or ()) for spec in uneven)
    bounds: Ints = np.arange(columns[0].rows + 1) * 8 * numbers + sum(column.bounds for column in columns)
    return bounds


def _raw(numbers: Ints) -> Bytes:
    return np.ascontiguousarray(numbers, "<i8").reshape(-1).view(np.uint8)


def _tag(tensors: Sequence[Bytes]) -> str:
    """A short digest of both ends of each tensor."""
    ends = []
    for tensor in tensors:
        ends += [tensor[:_TAG_BYTES], tensor[-_TAG_BYTES:]]
    return _sha256(ends)[:16]


def _sha256(pieces: Sequence[Any]) -> str:
    digest = hashlib.sha256()
    for piece in pieces:
        digest.update(piece)
    return digest.hexdigest()
