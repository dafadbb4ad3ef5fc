"""A hash of each row's value, by which equal values are found. `split_by` stores its results: none may change."""

from typing import TYPE_CHECKING, Any

import numpy as np

from lightning_latents.arrays import Bytes, Ints
from lightning_latents.order.hashing import Keys, hash_arrays
from lightning_latents.storage.memory.spans import Spans

if TYPE_CHECKING:
    import pyarrow as pa

_BYTES_AT_ONCE = 2**18


def hash_spans(spans: Spans) -> Keys:
    """Of texts in UTF-8, or of any bytes, where they lie."""
    return _hash_strings(spans.concatenated(), np.cumsum(spans.sizes))


def hash_scalars(values: np.ndarray[Any, Any]) -> Keys:
    """Of whole numbers as their decimal digits, so that 7 in any dtype is "7". Objects count as their text."""
    import pyarrow as pa

    if values.dtype == object:
        return hash_texts(pa.array(list(map(str, values))))
    return hash_texts(pa.array(values.astype(np.uint8) if values.dtype == bool else values))


def hash_texts(values: "pa.Array") -> Keys:
    """Of the values as texts. There must be no null."""
    import pyarrow as pa

    texts = values.cast(pa.large_string())
    _, offset_buffer, data_buffer = texts.buffers()
    offsets = np.frombuffer(offset_buffer, np.int64, len(texts) + 1, 8 * texts.offset)
    return _hash_strings(np.frombuffer(data_buffer, np.uint8)[offsets[0] :], offsets[1:] - offsets[0])


def _hash_strings(data: Bytes, ends: Ints) -> Keys:
    """For strings that lie end to end, the sum of `hash(256 * place + byte)` over each one's bytes, modulo 2**64."""
    starts = np.append(0, ends[:-1])
    sums = np.zeros(len(ends), np.uint64)
    first = 0
    while first < len(ends):
        stop = max(int(np.searchsorted(ends, starts[first] + _BYTES_AT_ONCE, side="right")), first + 1)
        own_starts = starts[first:stop] - starts[first]
        own_ends = ends[first:stop] - starts[first]
        places = np.arange(own_ends[-1]) - np.repeat(own_starts, own_ends - own_starts)
        hashes = hash_arrays(256 * places + data[starts[first] : ends[stop - 1]])
        running = np.append(np.uint64(0), np.cumsum(hashes))
        sums[first:stop] = running[own_ends] - running[own_starts]
        first = stop
    return sums
