"""Collect rows in memory, and store them a shard at a time while the caller goes on.

A safetensors header gives every tensor's size and comes first in the checksum, so a shard is held whole until it is
written.
"""

import hashlib
import json
from collections import deque
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from lightning_latents.arrays import Bytes, Ints
from lightning_latents.dtypes import ITEM_SIZES
from lightning_latents.errors import LatentsError
from lightning_latents.formats.latents.manifest import (
    OFFSETS,
    SHAPES,
    SHARD_SUFFIX,
    Fields,
    Shard,
    shard_header,
    tensor_types,
)
from lightning_latents.writing.columns import FieldRows, to_columns
from lightning_latents.writing.folder import OutputFolder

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

    def __init__(self, folder: OutputFolder, fields: Fields | None, shard_size: int, allow_nonfinite: bool) -> None:
        self.fields = fields
        self._folder = folder
        self._shard_size = shard_size
        self._allow_nonfinite = allow_nonfinite
        self._buffer = _Buffer()
        self._first_row = 0  # of the buffer
        self._in_flight: deque[Future[_Buffer]] = deque()
        self._storing = ThreadPoolExecutor(_SHARDS_IN_FLIGHT, "latents-store")
        self._hashing = ThreadPoolExecutor(_SHARDS_IN_FLIGHT, "latents-hash")

    def write(self, batch: object, first_row: int, expected_rows: int | None = None) -> int:
        """Copy a batch, and return its row count. A batch that fits in a shard is never split."""
        if self._in_flight and self._in_flight[0].done():
            self._in_flight[0].result()
        columns = to_columns(batch, self.fields, first_row, self._allow_nonfinite)
        rows = max((column.rows for column in columns.values()), default=0)
        if expected_rows not in (None, rows):
            raise LatentsError(
                f"The batch at row {first_row} has {expected_rows} rows as input, but {rows} as output. Return one row "
                "for each input row, with variants such as flips along a further axis."
            )
        if not rows:
            return 0
        self.fields = self.fields or {name: column.spec for name, column in columns.items()}
        bounds = _stored_bounds(list(columns.values()))
        follows_buffer = first_row == self._first_row + self._buffer.rows
        fits_buffer = self._buffer.size + bounds[-1] <= self._shard_size
        if not (follows_buffer and fits_buffer):
            self.cut()
        start = 0
        while start < rows:
            last_that_fits = int(np.searchsorted(bounds, bounds[start] + self._shard_size, side="right")) - 1
            stop = max(last_that_fits, start + 1)  # a row that is larger than a shard gets one of its own
            if start:
                self.cut()
            if not self._buffer.rows:
                self._first_row = first_row + start
            self._buffer.append(columns, start, stop, self._shard_size)
            start = stop
        return rows

    def cut(self) -> None:
        """Start to store the rows in memory as a shard."""
        if not self._buffer.rows:
            return
        spare = self._wait_for_oldest() if len(self._in_flight) == _SHARDS_IN_FLIGHT else _Buffer()
        full = self._buffer
        self._buffer = spare
        self._in_flight.append(self._storing.submit(self._store, full, self._first_row))

    def close(self) -> None:
        """Store all rows, and end the threads."""
        try:
            self.cut()
            while self._in_flight:
                self._wait_for_oldest()
        finally:
            self._storing.shutdown()
            self._hashing.shutdown()

    def _wait_for_oldest(self) -> _Buffer:
        buffer = self._in_flight[0].result()  # a failure stays first in line
        self._in_flight.popleft()
        buffer.clear()
        return buffer

    def _store(self, buffer: _Buffer, first_row: int) -> _Buffer:
        assert self.fields is not None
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
        file = f"{first_row:012d}{SHARD_SUFFIX}"
        self._folder.put_shard(file, pieces)

        data_start = 8 + len(header)
        size = data_start + bounds[-1]
        shard = Shard(file, first_row, buffer.rows, size, checksum.result(), tag, data_start, ranges)
        self._folder.record(shard, self.fields)
        return buffer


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
