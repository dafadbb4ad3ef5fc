"""A keyed permutation of `range(size)` that can be evaluated anywhere, with no table."""

import math
from functools import lru_cache

import numpy as np

from lightning_latents.arrays import Ints
from lightning_latents.order.hashing import Keys, hash_arrays, hash_int

_ROUNDS = 8
# A Feistel network mixes tiny domains badly, and sorting them costs little.
_LARGEST_SORTED = 256

_HALF = np.uint64(32)
_FIRST_MULTIPLIER = np.uint64(0xBF58476D1CE4E5B9)
_SECOND_MULTIPLIER = np.uint64(0x94D049BB133111EB)


def permute(indices: Ints, size: int, key: int | Keys) -> Ints:
    """Where each of `indices` goes. An array of keys picks a permutation for each element."""
    if size <= _LARGEST_SORTED:
        keys, which = np.unique(np.asarray(key, np.uint64).reshape(-1), return_inverse=True)
        orders = np.argsort(hash_arrays(keys[:, None], np.arange(size)), axis=1, kind="stable")
        return orders[which, indices].astype(np.int64, copy=False)

    values = _feistel(indices.astype(np.uint64), size, key)
    # The network permutes a slightly larger rectangle. Walking on until a value is in range keeps it a bijection.
    outside = np.flatnonzero(values >= np.uint64(size))
    while outside.size:
        their_key = key if isinstance(key, int) else key[outside]
        values[outside] = _feistel(values[outside], size, their_key)
        outside = outside[values[outside] >= np.uint64(size)]
    return values.view(np.int64)


def unpermute(values: Ints, size: int, key: int) -> Ints:
    """The indices that `permute` sends to these values."""
    if size <= _LARGEST_SORTED:
        return np.argsort(permute(np.arange(size), size, key))[values]

    indices = values.astype(np.uint64)
    outside = np.arange(len(values))
    while outside.size:
        indices[outside] = _feistel_backwards(indices[outside], size, key)
        outside = outside[indices[outside] >= np.uint64(size)]
    return indices.view(np.int64)


@lru_cache(maxsize=256)
def _round_keys(key: int) -> tuple[np.uint64, ...]:
    return tuple(np.uint64(hash_int(key, round_number)) for round_number in range(_ROUNDS))


def _feistel(values: Keys, size: int, key: int | Keys) -> Keys:
    """Treat a value as a cell of a near-square rectangle, and add a hash of each coordinate to the other in turn."""
    width, height = _rectangle(size)
    left = values // width
    right = values - left * width
    for round_number in range(_ROUNDS):
        round_key = _round_keys(key)[round_number] if isinstance(key, int) else hash_arrays(key, round_number)
        mixed = _hash_below(right, round_key, height)
        mixed += left
        left, right = right, np.minimum(mixed, mixed - height)  # modulo height, without a division
        width, height = height, width
    return left * width + right


def _feistel_backwards(values: Keys, size: int, key: int) -> Keys:
    width, height = _rectangle(size)
    left, right = np.divmod(values, width)
    for round_key in reversed(_round_keys(key)):
        width, height = height, width
        left, right = (right + height - _hash_below(left, round_key, height)) % height, left
    return np.asarray(left * width + right)


def _rectangle(size: int) -> tuple[np.uint64, np.uint64]:
    """Its width and its height."""
    side = math.isqrt(size - 1) + 1
    return np.uint64(side), np.uint64(-(-size // side))


def _hash_below(values: Keys, key: np.uint64 | Keys, bound: np.uint64) -> Keys:
    """The top 32 bits of a hash, scaled to `[0, bound)` without a division."""
    mixed = values + key
    mixed *= _FIRST_MULTIPLIER
    mixed ^= mixed >> _HALF
    mixed *= _SECOND_MULTIPLIER
    mixed >>= _HALF
    mixed *= bound
    mixed >>= _HALF
    return mixed
