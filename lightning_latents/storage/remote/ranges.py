"""Read a few rows of remote files by range, so that opening a source downloads no shard."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

import numpy as np

from lightning_latents.arrays import Ints
from lightning_latents.storage.cache.fetched import FetchedFile
from lightning_latents.storage.files.base import File
from lightning_latents.storage.memory.spans import Spans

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

    def find(file: File, start: int, stop: int) -> bytes | None:
        pieces = (piece for piece in known.get(file, ()) if piece[0] <= start and stop <= piece[0] + len(piece[1]))
        return next((content[start - at : stop - at] for at, content in pieces), None if start < stop else b"")

    wanted = list(zip(files, offsets.tolist(), np.add(offsets, sizes).tolist(), strict=True))
    requests: list[tuple[File, int, int]] = []
    for file, start, stop in sorted(wanted, key=lambda item: (id(item[0]), item[1])):
        if find(file, start, stop) is not None:
            continue
        if requests and requests[-1][0] is file and start <= requests[-1][2] + _LARGEST_GAP:
            requests[-1] = file, requests[-1][1], max(stop, requests[-1][2])
        else:
            requests.append((file, start, stop))
    contents = in_parallel(lambda request: request[0].read(request[1], request[2] - request[1]), requests)
    for (file, start, _), content in zip(requests, contents, strict=True):
        known.setdefault(file, []).append((start, content))
    return Spans.of_values([find(*item) or b"" for item in wanted])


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
    if len(items) < 2:
        return [request(item) for item in items]
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE, "lightning-latents-request") as pool:
        return list(pool.map(request, items))
