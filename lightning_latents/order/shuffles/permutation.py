"""Keyed permutations of `range(size)` that can be evaluated anywhere, with no table."""

import numpy as np

from lightning_latents.arrays import Ints
from lightning_latents.lazy import cached_property
from lightning_latents.order.groups import each
from lightning_latents.order.hashing import Keys, hash_arrays

_ROUNDS = 8
# A Feistel network mixes tiny domains badly, and sorting them costs little.
_LARGEST_SORTED = 256
_SORTED_AT_ONCE = 128  # permutations
_AT_ONCE = 16384  # values, so that their arrays stay in the processor's cache

_HALF = np.uint64(32)
_FIRST_MULTIPLIER = np.uint64(0xBF58476D1CE4E5B9)
_SECOND_MULTIPLIER = np.uint64(0x94D049BB133111EB)


def permute(indices: Ints, size: int, key: int | Keys) -> Ints:
    """Where each of `indices` goes. An array of keys picks a permutation for each element."""
    keys, which = np.unique(np.asarray(key, np.uint64).reshape(-1), return_inverse=True)
    return Permutations(np.full(len(keys), size), keys).forward(np.broadcast_to(which, indices.shape), indices)


class Permutations:
    """A permutation for each size and key. In each method, `which` says which of them applies to each element."""

    def __init__(self, sizes: Ints, keys: Keys) -> None:
        self._is_sorted = sizes <= _LARGEST_SORTED
        self._sorted = _Sorted(sizes[self._is_sorted], keys[self._is_sorted])
        self._networks = _Networks(sizes[~self._is_sorted], keys[~self._is_sorted])

    def forward(self, which: Ints, indices: Ints) -> Ints:
        """Where each of `indices` goes."""
        return self._apply(which, indices, backwards=False)

    def backward(self, which: Ints, values: Ints) -> Ints:
        """The indices that `forward` sends to these values."""
        return self._apply(which, values, backwards=True)

    def _apply(self, which: Ints, values: Ints, *, backwards: bool) -> Ints:
        if not self._is_sorted.any():
            return self._networks.apply(which, values, backwards)
        results = np.empty_like(values)
        for kind, is_of_kind in ((self._sorted, self._is_sorted), (self._networks, ~self._is_sorted)):
            members = np.flatnonzero(is_of_kind[which])
            if len(members):
                among_kind = np.cumsum(is_of_kind) - 1
                results[members] = kind.apply(among_kind[which[members]], values[members], backwards)
        return results


class _Sorted:
    """Small permutations, each the order of its elements' hashes."""

    def __init__(self, sizes: Ints, keys: Keys) -> None:
        self._sizes = sizes
        self._keys = keys

    def apply(self, which: Ints, values: Ints, backwards: bool) -> Ints:
        orders = np.argsort(self._orders, axis=1) if backwards else self._orders
        results: Ints = orders[which, values].astype(np.int64)
        return results

    @cached_property
    def _orders(self) -> np.ndarray[tuple[int, int], np.dtype[np.uint8]]:
        """A line for each permutation. What lies beyond its size stays at the end."""
        width = int(self._sizes.max())
        orders = np.tile(np.arange(width, dtype=np.uint8), (len(self._sizes), 1))
        by_size = np.argsort(self._sizes)
        for start in range(0, len(by_size), _SORTED_AT_ONCE):
            lines = by_size[start : start + _SORTED_AT_ONCE]
            elements = np.arange(self._sizes[lines[-1]])
            hashes = hash_arrays(self._keys[lines, None], elements)  # no two are equal, so any sort will do
            hashes[elements >= self._sizes[lines, None]] = np.iinfo(np.uint64).max
            orders[lines, : len(elements)] = np.argsort(hashes, axis=1)
        return orders


class _Networks:
    """Feistel networks. A value is a cell of a near-square rectangle, and each coordinate shifts the other in turn."""

    def __init__(self, sizes: Ints, keys: Keys) -> None:
        widths = _whole_roots(sizes - 1) + 1
        self._sizes = sizes.astype(np.uint64)
        self._widths = widths.astype(np.uint64)
        self._heights = (-(-sizes // widths)).astype(np.uint64)
        self._round_keys = hash_arrays(keys, np.arange(_ROUNDS)[:, None])

    def apply(self, which: Ints, values: Ints, backwards: bool) -> Ints:
        network = self._backwards if backwards else self._forwards
        cells = values.astype(np.uint64)
        for start in range(0, len(cells), _AT_ONCE):
            some = slice(start, start + _AT_ONCE)
            cells[some] = network(which[some], cells[some])
        # The rectangle is slightly larger. Walking on until a value is in range keeps it a bijection.
        outside = np.flatnonzero(cells >= each(self._sizes, which))
        while outside.size:
            cells[outside] = network(which[outside], cells[outside])
            outside = outside[cells[outside] >= each(self._sizes, which[outside])]
        return cells.view(np.int64)

    def _forwards(self, which: Ints, cells: Keys) -> Keys:
        width = each(self._widths, which)
        height = each(self._heights, which)
        left = cells // width
        right = cells - left * width
        for keys in self._round_keys:
            mixed = _hash_below(right, each(keys, which), height)
            mixed += left
            left, right = right, np.minimum(mixed, mixed - height)  # modulo height, without a division
            width, height = height, width
        return np.asarray(left * width + right)

    def _backwards(self, which: Ints, cells: Keys) -> Keys:
        width = each(self._widths, which)
        height = each(self._heights, which)
        left, right = np.divmod(cells, width)
        for keys in self._round_keys[::-1]:
            width, height = height, width
            left, right = (right + height - _hash_below(left, each(keys, which), height)) % height, left
        return np.asarray(left * width + right)


def _whole_roots(values: Ints) -> Ints:
    """`math.isqrt` of each. A float's root is off by at most one."""
    roots: Ints = np.sqrt(values).astype(np.int64)
    roots -= roots * roots > values
    roots += values - roots * roots > 2 * roots
    return roots


def _hash_below(values: Keys, keys: Keys, bounds: Keys) -> Keys:
    """The top 32 bits of a hash, scaled to `[0, bound)` without a division."""
    mixed = values + keys
    mixed *= _FIRST_MULTIPLIER
    mixed ^= mixed >> _HALF
    mixed *= _SECOND_MULTIPLIER
    mixed >>= _HALF
    mixed *= bounds
    mixed >>= _HALF
    return mixed
