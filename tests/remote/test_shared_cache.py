"""Loaders of one process that take turns in one cache, which holds any one of them whole."""

import gc
import os
import shutil
import threading

import pytest

from lightning_latents import Source
from lightning_latents.storage.cache import shard_cache
from lightning_latents.storage.files.location import find_location
from tests.remote.support import SHARD_ROWS, cache_size, checked_ids, loader_of, wait_for_fetchers
from tests.support.descriptors import descriptors_under
from tests.support.waiting import wait_until


def limit_of(data):
    return data.size + data.shards[0].stat().st_size


def is_tight(loader):
    cached = loader._feed._pipeline._cached_shards
    cached.count_neighbours()
    return cached.is_tight()


def test_a_finished_epoch_does_not_keep_its_shards_from_a_later_loader(data, small, tmp_path, caplog):
    first, local = loader_of(data.url, cache_limit=limit_of(data)), loader_of(data.folder)
    for _ in range(3):
        assert checked_ids(first) == checked_ids(local)

    all_at_once = {"batch_size": small.rows}
    later = loader_of(small.url, all_at_once, cache_limit=small.size)
    assert checked_ids(later) == checked_ids(loader_of(small.folder, all_at_once))
    assert "no room" not in caplog.text
    assert cache_size(tmp_path / "cache") <= small.size
    assert checked_ids(first) == checked_ids(local)


def test_shards_that_validation_evicted_are_fetched_ahead_again(data, small, proxy, caplog):
    train = loader_of(data.url, cache_limit=limit_of(data))
    validation = loader_of(small.url, {"mode": "eval"}, cache_limit=limit_of(data))
    local = loader_of(data.folder)
    for _ in range(2):
        assert checked_ids(train) == checked_ids(local)
        assert len(checked_ids(validation)) == small.rows // 16
    wait_for_fetchers()
    expected, batches = checked_ids(local), iter(train)
    found = checked_ids([next(batches)])
    assert "lightning-latents-planner" in [thread.name for thread in threading.enumerate()]
    assert found + checked_ids(batches) == expected
    assert "no room" not in caplog.text


def test_shards_that_were_released_and_deleted_are_fetched_ahead_again(small, proxy, tmp_path):
    loader = loader_of(small.url, {"mode": "eval", "batch_size": 4})
    expected = checked_ids(loader)
    wait_for_fetchers()
    shutil.rmtree(tmp_path / "cache")
    batches = iter(loader)
    found = checked_ids([next(batches)])
    wait_until(lambda: len(proxy.downloads()) == 8)
    assert found + checked_ids(batches) == expected


def test_only_live_loaders_of_other_shards_in_the_same_cache_make_it_tight(data, small, tmp_path):
    limit = limit_of(data)
    loader = loader_of(data.url, cache_limit=limit)
    harmless = [
        loader_of(data.url, cache_limit=limit),
        loader_of(small.url, cache_limit=limit, rows=range(SHARD_ROWS)),
        loader_of(small.url, cache_limit=limit, cache_dir=tmp_path / "other"),
    ]
    assert not any(map(is_tight, [loader, *harmless]))
    rival = loader_of(small.url, cache_limit=limit)
    assert is_tight(loader) and is_tight(rival)
    del rival
    gc.collect()
    assert not is_tight(loader)


def test_a_cache_that_is_deleted_as_a_download_starts_is_made_again(small, tmp_path, monkeypatch):
    writer, deletions = shard_cache.ProgressWriter, [tmp_path / "cache"]

    def after_deletion(*arguments):
        if deletions:
            shutil.rmtree(deletions.pop())
        return writer(*arguments)

    file = find_location(Source(small.url)).folder.file(small.shards[0].name)
    monkeypatch.setattr(shard_cache, "ProgressWriter", after_deletion)
    assert file.map().size == cache_size(tmp_path / "cache") == small.shards[0].stat().st_size
    assert not deletions


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="needs /proc")
def test_a_deleted_cache_leaves_no_descriptor_open(small, tmp_path):
    file = find_location(Source(small.url)).folder.file(small.shards[0].name)
    for _ in range(3):
        shutil.rmtree(tmp_path / "cache", ignore_errors=True)
        file.map()
    gc.collect()
    assert descriptors_under(tmp_path) == [str(tmp_path / "cache/fetched/all.lock")]
