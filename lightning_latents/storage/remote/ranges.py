"""Read a few rows of remote files by range, so that opening a source downloads no shard."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from typing import NamedTuple, TypeVar

import numpy as np

from lightning_latents.arrays import Ints
from lightning_latents.storage.cache.fetched import FetchedFile
from lightning_latents.storage.files.base import File
from lightning_latents.storage.memory.spans import Spans
from lightning_latents.storage.remote.connection.retries import abandoned

Item = TypeVar("Item")
Result = TypeVar("Result")

_MOST_PROBED_ROWS = 512  # more is a scan, for which whole shards are cheaper
_LARGEST_GAP = 16 * 1024
_REQUESTS_AT_ONCE = 16

# Each file's ranges that were read so far, since formats look at the same bytes several times.
_probed: ContextVar[dict[File, list[tuple[int, bytes]]] | None] = ContextVar("probed", default=None)


@contextmanager
def probing() -> Iterator[None]:
    """Within this block, a few rows of files that would first be fetched are read where they lie."""
    token = _probed.set({})
    try:
        yield
    finally:
        _probed.reset(token)


def is_probe(rows: int) -> bool:
    return rows <= _MOST_PROBED_ROWS and _probed.get() is not None


def probe(files: Sequence[File], offsets: Ints, sizes: Ints) -> Spans:
    """One range of each of `files`, which lies within it."""
    known = _probed.get()
    assert known is not None

    def find(wanted: _Range) -> bytes | None:
        for start, content in known.get(wanted.file, ()):
            if start <= wanted.start and wanted.stop <= start + len(content):
                return content[wanted.start - start : wanted.stop - start]
        return None

    ranges = list(map(_Range, files, offsets.tolist(), np.add(offsets, sizes).tolist()))
    requests = _merged([each for each in ranges if each.start < each.stop and find(each) is None])
    for request, content in zip(requests, in_parallel(_Range.read, requests), strict=True):
        known.setdefault(request.file, []).append((request.start, content))
    return Spans.of_values([find(each) or b"" for each in ranges])


class _Range(NamedTuple):
    """The bytes of a file from `start` up to `stop`."""

    file: File
    start: int
    stop: int

    def read(self) -> bytes:
        return self.file.read(self.start, self.stop - self.start)


def _merged(ranges: Sequence[_Range]) -> list[_Range]:
    """Ranges that lie close together become one, since a request costs more than the bytes between them."""
    merged: list[_Range] = []
    for each in sorted(ranges, key=lambda each: (id(each.file), each.start)):
        last = merged[-1] if merged else None
        if last and last.file is each.file and each.start <= last.stop + _LARGEST_GAP:
            merged[-1] = last._replace(stop=max(last.stop, each.stop))
        else:
            merged.append(each)
    return merged


def takes_requests(file: File) -> bool:
    """Whether a read is a request for those bytes alone. Many are then best made together; inflating is not."""
    return isinstance(file, FetchedFile)


def read_ranges(ranges: Sequence[tuple[File, int, int]]) -> list[bytes]:
    """Each is a file, an offset and a size."""
    if all(takes_requests(file) for file, _, _ in ranges):
        return in_parallel(lambda item: item[0].read(item[1], item[2]), ranges)
    return [file.read(offset, size) for file, offset, size in ranges]


def read_sample(ranges: Sequence[tuple[File, int, int]]) -> list[bytes]:
    """As `read_ranges`, for ranges within their files. While probing, none is requested twice."""
    if not ranges or not is_probe(len(ranges)) or not all(takes_requests(file) for file, _, _ in ranges):
        return read_ranges(ranges)
    files, offsets, sizes = zip(*ranges, strict=True)
    return probe(files, np.array(offsets), np.array(sizes)).to_bytes()


def in_parallel(request: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Make the requests side by side, as part of the caller's opening if it is in one."""
    if len(items) < 2:
        return [request(item) for item in items]
    is_over = threading.Event()
    context = copy_context()
    context.run(abandoned.set, is_over)
    context.run(_probed.set, None)  # a probe's ranges belong to the thread that began it
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE, "lightning-latents-request") as pool:
        try:
            return list(pool.map(lambda item: context.copy().run(request, item), items))
        finally:
            is_over.set()  # or else Ctrl-C would wait for a rate limit to pass
