"""What `docs/loader.md` says of mixtures, with and without buckets."""

import numpy as np
import pytest

from lightning_latents import LatentDataset, LatentLoader, Source
from tests.dataset.helpers import stacked


def mixture(folder, buckets, weights):
    """A source for each list of bucket numbers."""
    paths = [stacked(folder / str(number), bucket=own) for number, own in enumerate(buckets)]
    return LatentDataset([Source(path, weight=weight) for path, weight in zip(paths, weights, strict=True)])


def steps_of(dataset, epochs, **settings):
    loader = LatentLoader(dataset, batch_size=16, metadata=True, **settings)
    return [batch for _ in range(epochs) for batch in loader]


def largest_lead(steps, source, rows):
    """By how many turns one row of a source is ever ahead of another."""
    turns = np.zeros(rows, int)
    lead = 0
    for step in steps:
        np.add.at(turns, step["_row"][step["_source"] == source].numpy(), 1)
        lead = max(lead, np.ptp(turns))
    return lead


@pytest.mark.parametrize("weights", [[3, 1], [5, 2, 9], [1, 7, 2, 2, 9, 4, 3, 8]])
def test_each_source_gets_its_share_of_every_step_and_epoch_to_within_two_rows(tmp_path, weights):
    steps = steps_of(mixture(tmp_path, [np.zeros(30)] * len(weights), weights), 4, epoch_size=160)
    counts = np.array([np.bincount(step["_source"], minlength=len(weights)) for step in steps])
    shares = np.array(weights) / sum(weights)
    assert abs(counts - 16 * shares).max() < 2
    assert abs(counts.reshape(4, 10, -1).sum(axis=1) - 160 * shares).max() < 2


@pytest.mark.parametrize(
    ("settings", "is_whole"), [({}, False), ({"drop_last": False}, True), ({"epoch_size": 96}, True)]
)
def test_a_source_is_seen_whole_before_a_row_repeats_unless_drop_last_drops_rows(tmp_path, settings, is_whole):
    steps = steps_of(mixture(tmp_path, [np.zeros(50), np.zeros(53)], [3, 1]), 8, **settings)
    assert (largest_lead(steps, 0, 50) == 1) == is_whole


def test_with_buckets_shares_hold_over_many_steps_and_not_within_one(tmp_path):
    dataset = mixture(tmp_path, [[0] * 60 + [1] * 20, [0] * 5 + [1] * 35], [1, 1])
    steps = steps_of(dataset, 20, bucket_by="bucket", epoch_size=160)
    from_first = np.array([int((step["_source"] == 0).sum()) for step in steps])
    assert set(from_first) == {3, 4, 13, 14}
    assert from_first.mean() == pytest.approx(8, abs=0.1)
    assert largest_lead(steps, 1, 40) > 1


@pytest.mark.parametrize(("drop_last", "steps"), [(True, 9), (False, 10)])
def test_with_buckets_an_epoch_of_a_given_size_is_rounded_to_full_steps(tmp_path, drop_last, steps):
    dataset = mixture(tmp_path, [[0] * 60 + [1] * 20], [None])
    batches = steps_of(dataset, 1, bucket_by="bucket", epoch_size=150, drop_last=drop_last)
    assert [len(batch["bucket"]) for batch in batches] == [16] * steps
