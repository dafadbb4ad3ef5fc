import numpy as np
import pytest

from lightning_latents.order.hashing import hash_arrays, hash_int
from lightning_latents.order.shuffles.permutation import permute

SIZES = sorted({1, 2, 5, *(2**k + offset for k in range(1, 18) for offset in (-1, 0, 1))})


def test_it_is_a_bijection_at_awkward_sizes():
    for size in SIZES:
        for key in (0, hash_int(size)):
            assert np.array_equal(np.sort(permute(np.arange(size), size, key)), np.arange(size)), size


@pytest.mark.parametrize("size", [10**9, 2**40 + 1, 2**62])
def test_a_huge_size_needs_no_table(size):
    values = permute(np.arange(size - 50_000, size), size, 7)
    assert len(np.unique(values)) == 50_000
    assert values.min() >= 0 and values.max() < size
    assert np.mean(values / size) == pytest.approx(0.5, abs=0.01)


@pytest.mark.parametrize("size", [5, 256, 257, 1000])
def test_an_array_of_keys_picks_a_permutation_for_each_element(size):
    indices, keys = np.arange(40) % size, hash_arrays(np.arange(40) % 3)
    expected = [permute(np.array([index]), size, int(key))[0] for index, key in zip(indices, keys, strict=True)]
    assert permute(indices, size, keys).tolist() == expected


def chi_square_score(counts):
    """In standard deviations from what equal chances give."""
    counts = np.asarray(counts, float).ravel()
    freedom = len(counts) - 1
    return (((counts - counts.mean()) ** 2).sum() / counts.mean() - freedom) / np.sqrt(2 * freedom)


def scores(orders):
    """How far many permutations are from uniform: where the ends go, the gap between neighbours, and pairs of bins."""
    size = orders.shape[1]
    gaps = (np.diff(orders, axis=1) % size).ravel()
    bins = min(size, 16)
    whole = orders[:, :2] if size > 256 else None
    results = [np.bincount(orders[:, place], minlength=size) for place in (0, -1)] + [
        np.bincount(gaps, minlength=size)[1:]
    ]
    if whole is not None:
        first, second = (whole[(whole < size - size % bins).all(axis=1)] % bins).T
        results.append(np.bincount(first * bins + second, minlength=bins**2))
    return np.array([chi_square_score(counts) for counts in results])


@pytest.mark.parametrize("size", [5, 17, 257, 513, 1024])
def test_its_distribution_cannot_be_told_from_numpys(size):
    trials = 2000
    keys = np.repeat(hash_arrays(np.arange(trials)), size)
    ours = permute(np.tile(np.arange(size), trials), size, keys).reshape(trials, size)
    numpys = np.random.default_rng(0).permuted(np.tile(np.arange(size), (trials, 1)), axis=1)
    shifted = (np.arange(size) + numpys[:, :1]) % size  # a bijection that mixes nothing
    assert np.abs(scores(numpys)).max() < 4.5
    assert np.abs(scores(ours)).max() < 4.5
    assert np.abs(scores(shifted)).max() > 50


def test_all_orders_of_a_tiny_source_are_equally_likely():
    orders = permute(np.tile(np.arange(4), 12_000), 4, np.repeat(hash_arrays(np.arange(12_000)), 4)).reshape(-1, 4)
    counts = np.unique(orders, axis=0, return_counts=True)[1]
    assert len(counts) == 24
    assert abs(chi_square_score(counts)) < 4


def test_batches_of_class_sorted_rows_are_as_mixed_as_numpys():
    def classes_per_batch(order):
        return np.mean([len(set(batch)) for batch in (order // 100).reshape(-1, 250).tolist()])

    numpys = classes_per_batch(np.random.default_rng(0).permutation(100_000))
    assert classes_per_batch(permute(np.arange(100_000), 100_000, 3)) == pytest.approx(numpys, rel=0.005)
