"""Epochs and resumes through the cache."""

import os
import re
import threading
from collections import Counter
from itertools import count, islice

import pytest
import torch
from torch.utils.data import DataLoader

from lightning_latents import BlockShuffle, LatentDataset, LatentLoader, LatentsError, Source
from lightning_latents.storage.cache.shard import CachedShard
from tests.remote.proxy import Proxy, serving
from tests.remote.support import (
    Data,
    cache_size,
    checked_ids,
    flat,
    heavy,
    loader_of,
    write_shards,
)
from tests.support.ranks import launch, run_ranks
from tests.support.waiting import wait_until


@pytest.mark.parametrize(
    "loading",
    [
        {},
        pytest.param({"num_workers": 2, "multiprocessing_context": "fork"}, marks=heavy),
        pytest.param({"mode": "eval"}, marks=heavy),
        pytest.param({"shuffle": False}, marks=heavy),
        pytest.param({"num_workers": 2, "multiprocessing_context": "spawn", "persistent_workers": True}, marks=heavy),
        pytest.param({"shuffle": BlockShuffle(24, window_blocks=2), "batch_size": 7, "drop_last": False}, marks=heavy),
    ],
    ids=str,
)
def test_remote_and_local_give_the_same_batches_within_the_limit(data, proxy, tmp_path, caplog, loading):
    limit = data.size // 4 + 1000
    remote, local = loader_of(data.url, loading, cache_limit=limit), loader_of(data.folder, loading)
    for _ in range(2):
        found = []
        for batch in remote:
            found += checked_ids([batch])
            assert cache_size(tmp_path / "cache") <= limit
        assert found == checked_ids(local)
    remote.close()
    local.close()
    assert "no room" not in caplog.text
    if getattr(loading.get("shuffle"), "block_rows", None) is None:
        assert len(proxy.downloads()) <= 2 * 32 + 4  # and the start of a third epoch


@heavy
def test_a_cache_that_fits_is_filled_once(data, proxy):
    for _ in range(2):
        assert sorted(flat(checked_ids(loader_of(data.url, {"shuffle": True})))) == list(range(data.rows))
    assert sorted(proxy.downloads()) == [path.name for path in data.shards]


def test_a_checkpoint_moves_both_ways_and_a_resume_fetches_nothing_behind_it(data, proxy):
    expected, local = checked_ids(loader_of(data.folder)), loader_of(data.folder)
    assert checked_ids(islice(local, 60)) == expected[:60]

    remote = loader_of(data.url, cache_limit=data.size // 4)
    remote.load_state_dict(local.state_dict())
    assert checked_ids(islice(remote, 30)) == expected[60:90]
    assert data.shards_of(flat(expected[60:90])) <= set(proxy.downloads()) <= data.shards_of(flat(expected[60:]))
    assert max(Counter(proxy.downloads()).values()) == 1

    local = loader_of(data.folder)
    local.load_state_dict(remote.state_dict())
    assert checked_ids(local) == expected[90:]


def test_the_next_window_is_fetched_while_the_trainer_is_busy_also_across_epochs(data, proxy):
    local, remote = loader_of(data.folder), loader_of(data.url, cache_limit=data.size // 4)
    first, second = checked_ids(local), checked_ids(local)
    batches = iter(remote)
    next(batches)
    wait_until(lambda: set(proxy.downloads()) == data.shards_of(flat(first[:16])))

    assert len(list(islice(batches, len(first) - 5))) == len(first) - 5
    wait_until(lambda: len(proxy.downloads()) > 32)
    # Downloads run side by side, so one for the next epoch may overtake the last of this one.
    fetched_again = {shard for shard, count in Counter(proxy.downloads()).items() if count > 1}
    assert fetched_again <= data.shards_of(flat(second[:16]))


@heavy
def test_what_the_next_epoch_needs_first_is_evicted_last(data, proxy):
    loader = loader_of(data.url, {"shuffle": False}, cache_limit=data.size * 3 // 4 + 1000)
    for _ in range(3):
        assert flat(checked_ids(loader)) == list(range(data.rows))
    # Evicting the oldest would fetch all 96. With 24 of 32 in the cache, each further epoch needs about 8 to 12.
    assert len(proxy.downloads()) <= 32 + 2 * 16


@pytest.mark.parametrize(
    ("loading", "shards", "way_out"),
    [
        ({"shuffle": BlockShuffle(window_blocks=3)}, 6, "lower window_blocks"),
        ({"shuffle": BlockShuffle(window_blocks=2, stripes=2)}, 8, "lower window_blocks"),
        ({"shuffle": True}, 32, 'shuffle="block"'),
        ({"mode": "eval"}, 2, "smaller batch"),
    ],
    ids=str,
)
def test_a_small_limit_is_an_error_at_the_start_that_gives_the_size_needed(
    data, proxy, caplog, loading, shards, way_out
):
    with pytest.raises(LatentsError, match=f"cache_limit is 40,000 bytes.* {shards} shards.*{way_out}") as error:
        next(iter(loader_of(data.url, loading, cache_limit=40_000)))
    assert proxy.downloads() == []
    needed = int(re.search(r"Set cache_limit to (\d+)", str(error.value))[1])
    assert needed == sum(sorted(path.stat().st_size for path in data.shards)[-shards:])
    assert sorted(flat(checked_ids(loader_of(data.url, loading, cache_limit=needed)))) == list(range(data.rows))
    assert "no room" not in caplog.text


TWO_STRIPES = BlockShuffle(window_blocks=2, stripes=2)  # each of two ranks needs four shards


def test_the_ranks_of_lightnings_own_launcher_need_room_together(data, monkeypatch):
    loading = {"shuffle": TWO_STRIPES, "rank": 0, "world_size": 2}
    loader = loader_of(data.url, loading, cache_limit=data.size // 6)
    assert len(checked_ids(islice(loader, 1))) == 1
    monkeypatch.setenv("NODE_RANK", "0")
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    with pytest.raises(LatentsError, match=r"this node needs .* for 8 shards"):
        next(iter(loader))


def fit_on_forked_ranks(source):
    import lightning.pytorch as pl

    from lightning_latents import LatentDataModule

    class Model(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(1))

        def training_step(self, batch):
            return self.weight.sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK", "TORCHELASTIC_RUN_ID"):
        del os.environ[name]
    trainer = pl.Trainer(accelerator="cpu", devices=2, strategy="ddp_fork", max_steps=1, barebones=True)
    trainer.fit(Model(), LatentDataModule(Source(**source), batch_size=16, shuffle=TWO_STRIPES))


@pytest.mark.slow
def test_the_ranks_that_a_trainer_starts_need_room_together(data, tmp_path):
    source = {"path": data.folder, "copy_to_cache": True, "cache_dir": tmp_path, "cache_limit": data.size // 6}
    (outcome,) = launch(fit_on_forked_ranks, 1, source)
    assert re.search(r"this node needs .* for 8 shards", outcome.error)


def test_a_stock_dataloader_downloads_in_forked_workers(data, proxy):
    dataset = LatentDataset(Source(data.url, rows=range(640), cache_limit=data.size // 4))
    loader = DataLoader(dataset, batch_size=16, num_workers=2, multiprocessing_context="fork", timeout=120)
    assert flat(checked_ids(loader)) == list(range(640))
    assert len(proxy.downloads()) >= 10


@heavy
def test_buckets_and_filters_from_a_joined_table(data, tmp_path):
    (table := tmp_path / "sizes.csv").write_text("size\n" + "".join(f"{row % 3}\n" for row in range(data.rows)))
    options = {"join": table, "where": "size > 0", "loading": {"bucket_by": "size", "batch_size": 8}}
    expected = checked_ids(loader_of(data.folder, **options))
    assert checked_ids(loader_of(data.url, cache_limit=data.size // 4, **options)) == expected


def test_no_thread_and_no_lease_outlives_an_abandoned_epoch(data, tmp_path):
    before = set(threading.enumerate())
    loader = loader_of(data.url, cache_limit=data.size // 4)
    batches = iter(loader)
    next(batches)
    wait_until(lambda: list((tmp_path / "cache/fetched/.work").glob("*.schedule")))
    del batches
    wait_until(lambda: not any(thread.name.startswith("lightning") for thread in set(threading.enumerate()) - before))
    assert {path.suffix for path in (tmp_path / "cache/fetched/.work").iterdir()} <= {"", ".boot"}


def two_epochs(sources, endpoints, caches, limit, loading):
    """On one rank: the ids of each epoch, and the largest size that the node's cache was seen to have."""
    node = int(os.environ["GROUP_RANK"])
    options = {"storage_options": {"endpoint": endpoints[node]}, "cache_dir": caches[node], "cache_limit": limit}
    loader = LatentLoader(LatentDataset([Source(**source, **options) for source in sources]), **loading)
    loader.check_ranks()
    epochs, largest = [[], []], 0
    for batches in epochs:
        for batch in loader:
            batches += checked_ids([batch])
            largest = max(largest, cache_size(caches[node]))
            torch.distributed.barrier()  # as a training step would
    return epochs, largest


def run_two_nodes(server, tmp_path, sources, size, **loading):
    """Checks the rows against one local rank's. Returns each node's bytes per epoch, as a multiple of half the data."""
    loading |= {"global_batch_size": 32}
    caches = [tmp_path / "node-0", tmp_path / "node-1"]
    remote = [{"path": data.url, "weight": weight} for data, weight in sources]
    with serving(Proxy(server.port)) as first, serving(Proxy(server.port)) as second:
        arguments = remote, [first.endpoint, second.endpoint], caches, size // 4, loading
        results = run_ranks(two_epochs, 4, *arguments, nodes=2, group=True, timeout=240)
    assert 0 < max(largest for _, largest in results) <= size // 4

    local = LatentLoader(LatentDataset([Source(data.folder, weight=weight) for data, weight in sources]), **loading)
    for epoch in range(2):
        steps = zip(*(epochs[epoch] for epochs, _ in results), strict=True)
        assert [sorted(flat(step)) for step in steps] == list(map(sorted, checked_ids(local)))
    return [round(proxy.shard_bytes() / 2 / (size / 2), 2) for proxy in (first, second)]


@pytest.fixture(scope="module")
def large(server, tmp_path_factory):
    folders = [write_shards(tmp_path_factory.mktemp("large") / "rows", 96, first=first) for first in (0, 10_000)]
    return [Data(folder, server.upload(folder, f"large-{number}")) for number, folder in enumerate(folders)]


@heavy
@pytest.mark.parametrize("workers", [0, 2])
def test_two_nodes_with_a_quarter_of_the_data_fetch_their_share(server, tmp_path, large, workers):
    shuffle = BlockShuffle(window_blocks=4, stripes=2)
    shares = run_two_nodes(server, tmp_path, [(large[0], None)], large[0].size, shuffle=shuffle, num_workers=workers)
    print(f"\nOne source, {workers} workers: each node fetches {shares} times its share per epoch.")
    assert max(shares) <= 1.25


@heavy
@pytest.mark.parametrize("weights", [(None, None), (0.7, 0.3)], ids=str)
def test_two_nodes_finish_a_mixture_within_the_limit(server, tmp_path, large, weights):
    sources, size = list(zip(large, weights, strict=True)), sum(data.size for data in large)
    shares = run_two_nodes(server, tmp_path, sources, size, shuffle=BlockShuffle(window_blocks=4, stripes=2))
    print(f"\nA mixture with the weights {weights}: each node fetches {shares} times its share per epoch.")
    # 0.7 of a batch does not divide by the stripes, so a node also gets a few rows of the other's.
    assert max(shares) <= (1.25 if weights[0] is None else 2)


def test_prefetching_goes_on_after_unexpected_errors(data, proxy, monkeypatch):
    prefetch = CachedShard.prefetch
    attempts = count()
    fetched = []

    def fail_at_first(shard, distance):
        if next(attempts) < 4:
            raise MemoryError
        prefetch(shard, distance)
        fetched.append(shard)

    monkeypatch.setattr(CachedShard, "prefetch", fail_at_first)
    batches = iter(loader_of(data.url, {"shuffle": BlockShuffle(window_blocks=8)}))
    next(batches)
    wait_until(lambda: fetched)
    assert len(checked_ids(batches)) > 1
