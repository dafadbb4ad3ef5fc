"""Look up and count millions of keys, a partition at a time.

One hash table of them all would miss the processor's caches at each key, and take several times their memory. So
equal keys are first brought together by a rough hash of their bytes.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lightning_latents.arrays import Ints

_KEYS_IN_PARTITION = 2**15
_HASHED_AT_ONCE = 2**14
_HASHED_BYTES = 128  # at the end of a key, where paths differ
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_FIRST_BYTES = np.array([2 ** (8 * count) - 1 for count in range(9)], np.uint64)  # masks of a word


def places_in(wanted: pa.Array, known: pa.Array) -> Ints:
    """The first place of each wanted key among the known ones, or -1. Both are arrays of `large_string`."""
    count = _partition_count(known)
    if count < 2:
        return _places_in(wanted, known)
    places = np.full(len(wanted), -1)
    for ours, theirs in zip(_partitions(wanted, count), _partitions(known, count), strict=True):
        found = _places_in(wanted.take(ours), known.take(theirs))
        places[ours] = np.append(theirs, -1)[found]
    return places


def count_distinct(keys: pa.Array) -> int:
    """Nulls do not count."""
    count = _partition_count(keys)
    parts = [keys] if count < 2 else map(keys.take, _partitions(keys, count))
    return sum(pc.count_distinct(part).as_py() for part in parts)


def _places_in(wanted: pa.Array, known: pa.Array) -> Ints:
    places: Ints = pc.index_in(wanted, known, skip_nulls=True).fill_null(-1).cast(pa.int64()).to_numpy()
    return places


def _partition_count(keys: pa.Array) -> int:
    return min(len(keys) // _KEYS_IN_PARTITION, 2**16)


def _partitions(keys: pa.Array, count: int) -> list[Ints]:
    """The rising places of the keys in each partition."""
    numbers = np.empty(len(keys), np.uint16)  # which NumPy sorts by radix
    sizes = np.zeros(count, np.int64)
    for start in range(0, len(keys), _HASHED_AT_ONCE):
        hashes = _rough_hashes(keys[start : start + _HASHED_AT_ONCE])
        numbers[start : start + len(hashes)] = (hashes >> np.uint64(32)) * np.uint64(count) >> np.uint64(32)
        sizes += np.bincount(numbers[start : start + len(hashes)], minlength=count)
    return np.split(np.argsort(numbers, kind="stable"), np.cumsum(sizes)[:-1])


def _rough_hashes(keys: pa.Array) -> np.ndarray[tuple[int], np.dtype[np.uint64]]:
    _, offsets, data = keys.cast(pa.large_string()).buffers()
    bounds = np.frombuffer(offsets, np.int64, len(keys) + 1, 8 * keys.offset)
    padded = np.append(np.frombuffer(data or b"", np.uint8)[bounds[0] : bounds[-1]], np.zeros(8, np.uint8))
    words = np.ndarray(len(padded) - 7, "<u8", padded, strides=(1,))  # one starts at every byte
    ends = bounds[1:] - bounds[0]
    lengths = np.minimum(np.diff(bounds), _HASHED_BYTES)
    hashes = np.zeros(len(keys), np.uint64)
    for done in range(0, lengths.max(), 8):
        left = np.maximum(lengths - done, 0)
        mixed = (hashes ^ (words[ends - left] & _FIRST_BYTES[np.minimum(left, 8)])) * _MULTIPLIER
        hashes = np.where(left > 0, (mixed ^ (mixed >> np.uint64(29))) * _MULTIPLIER, hashes)
    return hashes
