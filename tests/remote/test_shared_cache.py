"""Loaders of one process that take turns in one cache, which holds any one of them whole."""

import os
import shutil
import time
from itertools import islice

import pytest

from lightning_latents import Source
from lightning_latents.storage.files import atomic
from lightning_latents.storage.files.location import find_location
from tests.remote.support import cache_size, checked_ids, flat, loader_of, wait_for_fetchers
from tests.support.descriptors import descriptors_under
from tests.support.waiting import wait_until


def limit_of(data):
    return data.size + data.shards[0].stat().st_size


def test_a_finished_epoch_does_not_keep_its_shards_from_a_later_loader(data, small, tmp_path, caplog):
    first, local = loader_of(data.url, cache_limit=limit_of(data)), loader_of(data.folder)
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
    proxy.requests.clear()
    expected, batches, found = checked_ids(local), iter(train), []
    while not proxy.downloads():
        found += checked_ids([next(batches)])
        time.sleep(0.02)
    assert proxy.downloads()[0] not in data.shards_of(flat(found))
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


@pytest.mark.parametrize("workers", [{}, {"num_workers": 2, "persistent_workers": True}], ids=str)
def test_validation_within_an_epoch_and_after_it_gets_its_room(data, small, tmp_path, capfd, caplog, workers):
    train = loader_of(data.url, workers, cache_limit=limit_of(data))
    validation = loader_of(small.url, {"mode": "eval", "batch_size": small.rows}, cache_limit=limit_of(data))
    local = loader_of(data.folder)
    for _ in range(2):
        batches = iter(train)
        found = checked_ids(islice(batches, 120))
        assert flat(checked_ids(validation)) == list(range(small.rows))
        assert found + checked_ids(batches) == checked_ids(local)
        assert flat(checked_ids(validation)) == list(range(small.rows))
        assert cache_size(tmp_path / "cache") <= limit_of(data)
    train.close()
    assert "no room" not in caplog.text + capfd.readouterr().err


def test_a_cache_that_is_deleted_as_a_download_starts_is_made_again(small, tmp_path, monkeypatch):
    writer, deletions = atomic.ProgressWriter, [tmp_path / "cache"]

    def after_deletion(*arguments):
        if deletions:
            shutil.rmtree(deletions.pop())
        return writer(*arguments)

    file = find_location(Source(small.url)).folder.file(small.shards[0].name)
    monkeypatch.setattr(atomic, "ProgressWriter", after_deletion)
    assert file.map().size == cache_size(tmp_path / "cache") == small.shards[0].stat().st_size
    assert not deletions


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="needs /proc")
def test_a_deleted_cache_leaves_no_descriptor_open(small, tmp_path):
    file = find_location(Source(small.url)).folder.file(small.shards[0].name)
    for _ in range(3):
        shutil.rmtree(tmp_path / "cache", ignore_errors=True)
        file.map()
    assert descriptors_under(tmp_path) == []
