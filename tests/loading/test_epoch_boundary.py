"""The next epoch's first batch is read before this epoch ends. It is served only if it is still the right one."""

import os
import pickle
import weakref

import numpy as np
import pytest
import torch

from lightning_latents import BlockShuffle, LatentDataset, LatentLoader, LatentsError, Source
from lightning_latents.loading import threads
from lightning_latents.loading.locating import Located, Locator
from tests.support.data import flat, ids, numbered
from tests.support.waiting import wait_until


@pytest.fixture(autouse=True)
def as_beside_a_step(monkeypatch):
    """The copier would leave such small batches to a caller that only reads."""
    monkeypatch.setattr(threads, "_SHORTEST_STEP", 0)


def slow_epoch(loader, copies):
    """As under a slow step, the reader is beyond the last batch before that is asked for."""
    goal, batches = max(len(copies), 1) + len(loader), iter(loader)
    taken = [next(batches) for _ in range(len(loader) - 1)]
    wait_until(lambda: len(copies) == goal, 10)
    return [*taken, next(batches)]


@pytest.fixture
def copies(monkeypatch):
    """The key of every batch that is copied, and a weak reference to its tensor."""
    made, copy = [], Located.copy

    def noting(located, index, allocate):
        batch = copy(located, index, allocate)
        made.append((located.keys[index], weakref.ref(batch["x"])))
        return batch

    monkeypatch.setattr(Located, "copy", noting)
    return made


@pytest.mark.parametrize(
    "options", [{}, {"epoch_size": 14}, {"drop_last": False}, {"shuffle": BlockShuffle(block_rows=3)}], ids=str
)
@pytest.mark.parametrize("weights", [(None, None), (3, 1)])
def test_no_batch_is_read_twice_and_each_epoch_is_what_a_resume_gives(tmp_path, copies, options, weights):
    sources = [Source(numbered(tmp_path / str(n), 11 + n, 100 * n), weight=weight) for n, weight in enumerate(weights)]
    loader, fresh = (LatentLoader(LatentDataset(sources), batch_size=4, metadata=True, **options) for _ in range(2))
    states, epochs = zip(*((loader.state_dict(), slow_epoch(loader, copies)) for _ in range(3)), strict=True)
    assert len(copies) == len({key for key, _ in copies}) == 3 * len(loader) + 1
    for state, epoch in zip(states, epochs, strict=True):
        fresh.close()
        fresh.load_state_dict(state)
        torch.testing.assert_close(epoch, list(fresh), rtol=0, atol=0)


@pytest.mark.parametrize("depth", [1, 2, 40])
def test_long_epochs_follow_the_order_however_much_was_read_ahead(tmp_path, copies, depth):
    loader = LatentLoader(LatentDataset(numbered(tmp_path, 400)), batch_size=2, prefetch_factor=depth)
    for _ in range(6):
        expected = list(loader.sampler)
        assert flat(ids(loader)) == expected
    assert len(copies) == len({key for key, _ in copies})


@pytest.mark.parametrize("shard", [0, 13, 39])
def test_a_file_that_is_cut_short_between_epochs_is_an_error_and_not_a_signal(tmp_path, shard):
    for number in range(40):
        np.save(tmp_path / f"shard_{number}.npy", np.zeros((50, 256), np.float32))
    loader = LatentLoader(LatentDataset(tmp_path), batch_size=10)
    list(loader)
    os.truncate(tmp_path / f"shard_{shard}.npy", 200)
    with pytest.raises(LatentsError, match=rf"shard_{shard}\.npy has 200 bytes"):
        list(loader)


@pytest.mark.parametrize("move", ["back", "ahead", "within", "another rank"])
def test_a_loader_that_was_moved_serves_its_new_place(dataset, copies, monkeypatch, move):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "0")
    loader, other = (LatentLoader(dataset, batch_size=2) for _ in range(2))
    slow_epoch(loader, copies)
    if move == "within":
        other.set_epoch(1)
        next(iter(other))
        loader.load_state_dict(other.state_dict())
    elif move == "another rank":
        monkeypatch.setenv("RANK", "1")
    else:
        loader.set_epoch({"back": 0, "ahead": 5}[move])
    expected = list(loader.sampler)
    assert flat(ids(loader)) == expected


def test_it_is_left_out_of_a_pickle_and_freed_by_close(dataset, copies):
    loader = LatentLoader(dataset, batch_size=4)
    slow_epoch(loader, copies)
    assert sum(tensor() is not None for _, tensor in copies) == 1
    pickled = pickle.dumps(loader)
    loader.close()
    assert all(tensor() is None for _, tensor in copies)
    assert len(pickle.dumps(loader)) == len(pickled)


def test_evaluation_reads_no_further_than_its_end(dataset, copies):
    loader = LatentLoader(dataset, batch_size=4, mode="eval")
    assert len(list(loader)) == len(copies)


def test_an_error_in_it_waits_for_its_own_epoch(dataset, monkeypatch):
    locate, failed = Locator.locate, []

    def failing(locator, plan, batches):
        if plan.state.epoch:
            failed.append(batches)
            raise LatentsError("damaged")
        return locate(locator, plan, batches)

    monkeypatch.setattr(Locator, "locate", failing)
    loader = LatentLoader(dataset, batch_size=4)
    batches = iter(loader)
    taken = [next(batches) for _ in range(4)]
    wait_until(lambda: failed, 10)
    assert len([*taken, *batches]) == 5
    with pytest.raises(LatentsError, match="damaged"):
        next(iter(loader))
