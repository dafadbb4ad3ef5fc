"""A bad network or server costs time or gives an error, but never a row."""

import random
import shutil
import socket
import time
from collections import Counter

import pytest

from lightning_latents import LatentDataset, LatentsError, Source
from lightning_latents.formats.latents.manifest import MANIFEST
from lightning_latents.storage.remote.connection import retries
from lightning_latents.storage.remote.ranges import in_parallel
from lightning_latents.storage.remote.store import Store
from tests.remote.proxy import FAULTS
from tests.remote.support import cached_files, checked_ids, heavy, loader_of, write_shards


@pytest.fixture(autouse=True)
def pauses(monkeypatch):
    """The seconds of each pause between attempts. They are noted, and not waited for."""
    seconds = []
    monkeypatch.setattr(retries, "pause", seconds.append)
    return seconds


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_in_the_first_download_of_every_shard_loses_no_row(small, proxy, fault):
    loader = loader_of(small.url, storage_options={"timeout": 1})
    proxy.fault = lambda request: fault if request.is_download and first(request.key) else None
    seen = Counter()

    def first(key):
        seen[key] += 1
        return seen[key] == 1

    assert checked_ids(loader) == checked_ids(loader_of(small.folder))
    assert len(seen) == 4


@pytest.mark.parametrize("fault", ["500", "drop", "cut body", "short body"])
@heavy
def test_a_fault_in_every_other_request_while_opening_loses_no_row(small, proxy, fault):
    proxy.fault = lambda request: fault if len(proxy.requests) % 2 else None
    assert checked_ids(loader_of(small.url)) == checked_ids(loader_of(small.folder))


@heavy
@pytest.mark.parametrize("workers", [0, 2])
def test_all_faults_at_random_through_a_small_cache_lose_no_row(data, proxy, workers):
    draws = random.Random(0)
    proxy.fault = lambda request: draws.choice(FAULTS) if draws.random() < 0.3 else None
    options = {"cache_limit": data.size // 4, "storage_options": {"timeout": 1}}
    remote, local = loader_of(data.url, {"num_workers": workers}, **options), loader_of(data.folder)
    for _ in range(2):
        assert checked_ids(remote) == checked_ids(local)


def test_a_broken_download_carries_on_where_it_stopped(server, proxy, tmp_path):
    folder = write_shards(tmp_path / "wide", 1, width=16384)
    loader = loader_of(server.upload(folder, "wide"))
    proxy.requests.clear()
    proxy.fault = lambda request: "cut body" if request.is_download else None
    assert checked_ids(loader) == checked_ids(loader_of(folder))
    whole, rest = proxy.requests
    assert rest.is_ranged
    assert rest.sent < whole.sent


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("503", "HTTP 503 Service Unavailable, Injected"),
        ("drop", "error sending request"),
        ("stall", "TimedOut"),
        ("short body", "bytes|range"),
    ],
)
def test_a_lasting_fault_is_an_error_with_the_url_and_the_cause(small, proxy, tmp_path, fault, cause):
    name = small.shards[2].name
    loader = loader_of(small.url, storage_options={"retries": 2, "timeout": 0.5 if fault == "stall" else 30})
    proxy.fault = lambda request: fault if request.key.endswith(name) or fault == "stall" else None
    shard = r"\d+.latents.safetensors" if fault == "stall" else name
    with pytest.raises(LatentsError, match=f"Cannot read s3://data/small/{shard} in 3 attempts: .*({cause})"):
        list(loader)
    assert sum(request.key.endswith(name) for request in proxy.requests if request.is_download) <= 9


def test_an_error_in_a_worker_names_the_url_too(small, proxy):
    loader = loader_of(small.url, {"num_workers": 1}, storage_options={"retries": 0})
    proxy.fault = lambda request: "500"
    with pytest.raises(LatentsError, match=r"Cannot read s3://data/small/\d+.latents.safetensors: HTTP 500"):
        list(loader)


def test_the_epoch_goes_on_after_an_error_once_the_store_is_back(small, proxy):
    loader, found = loader_of(small.url, {"mode": "train", "shuffle": False}, storage_options={"retries": 0}), []
    proxy.fault = lambda request: "500" if request.key.endswith(small.shards[3].name) else None
    with pytest.raises(LatentsError, match="HTTP 500"):
        found.extend(checked_ids([batch])[0] for batch in loader)
    proxy.fault = lambda request: None
    assert found + checked_ids(loader) == checked_ids(loader_of(small.folder, {"shuffle": False}))


def test_pauses_double_up_to_a_bound(small, proxy, pauses):
    proxy.fault = lambda request: "500"
    with pytest.raises(LatentsError, match="in 11 attempts: HTTP 500"):
        LatentDataset(small.url)
    longest = [0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 6.4, 10, 10, 10]
    assert all(bound / 2 <= pause <= bound for pause, bound in zip(pauses, longest, strict=True))


@pytest.mark.parametrize("fault", ["429", "slow down"])
def test_a_rate_limit_of_five_minutes_is_waited_out(small, proxy, pauses, caplog, fault):
    proxy.fault = lambda request: fault if sum(pauses) < 300 else None
    assert len(LatentDataset(small.url)) == small.rows
    assert 300 <= sum(pauses) <= 420
    assert caplog.text.count("Waiting for a rate limit to pass: s3://data/small gives HTTP") == 1


def test_a_rate_limit_that_never_ends_is_an_error(small, proxy):
    proxy.fault = lambda request: "429"
    with pytest.raises(LatentsError, match=r"in 11 attempts: HTTP 429.*Raise retries"):
        LatentDataset(small.url)


@pytest.mark.timeout(60)
def test_an_interrupt_does_not_wait_for_the_rate_limits_of_other_threads(proxy, monkeypatch):
    monkeypatch.undo()
    proxy.fault = lambda request: "429"

    def request(key):
        if key is None:
            while not proxy.requests:
                time.sleep(0.01)
            raise KeyboardInterrupt
        Store.of("s3://data", None).stat(key)

    with pytest.raises(KeyboardInterrupt):
        in_parallel(request, [None, "ready"])
    assert len(proxy.requests) < 5


@pytest.mark.parametrize(
    ("fault", "message"), [("403", "HTTP 403.*Check the credentials"), ("301", "another region.*region in storage_opt")]
)
def test_a_refusal_is_not_retried(small, proxy, fault, message):
    proxy.fault = lambda request: fault
    with pytest.raises(LatentsError, match=f"Cannot read s3://data/small: .*{message}"):
        LatentDataset(small.url)
    # A 403 may only mean that listing is not allowed, so each kind of index is asked for too.
    indexes = [f"small/{MANIFEST}", "small/index.json"] if fault == "403" else []
    assert sorted(request.key for request in proxy.requests) == sorted(["", *indexes])


def test_a_server_that_is_down_is_named():
    with socket.socket() as unlistening:
        unlistening.bind(("127.0.0.1", 0))
        options = {"endpoint": f"http://127.0.0.1:{unlistening.getsockname()[1]}", "retries": 1}
        with pytest.raises(LatentsError, match=r"s3://data/rows in 2 attempts: .*Connection refused"):
            LatentDataset(Source("s3://data/rows", storage_options=options))


def test_a_flipped_bit_is_fetched_again_and_a_lasting_one_is_an_error(small, proxy, tmp_path):
    proxy.fault = lambda request: "flip" if request.is_download and proxy.downloads().count(name) == 1 else None
    name = small.shards[1].name
    assert checked_ids(loader_of(small.url)) == checked_ids(loader_of(small.folder))
    assert proxy.downloads().count(name) == 2

    proxy.fault = lambda request: "flip" if request.is_download and request.key.endswith(name) else None
    with pytest.raises(LatentsError, match=f"s3://data/small/{name} is damaged"):
        list(loader_of(small.url, cache_dir=tmp_path / "other"))
    assert len([name for name in cached_files(tmp_path / "other") if "." not in name]) <= 3


@pytest.mark.parametrize("change", ["same size", "longer", "deleted"])
def test_an_object_that_changed_during_the_run_is_an_error(server, small, change):
    loader = loader_of(url := server.upload(small.folder, prefix := f"changing/{change}"))
    shard = small.shards[2]
    if change == "deleted":
        server.delete(f"{prefix}/{shard.name}")
    else:
        server.put(f"{prefix}/{shard.name}", shard.read_bytes()[:-1] + (b"?" if change == "same size" else b"??"))
    with pytest.raises(LatentsError, match=f"{url}/{shard.name} changed during the run"):
        list(loader)


def test_data_that_was_replaced_between_runs_is_not_served_from_the_cache(server, small, tmp_path):
    list(loader_of(url := server.upload(small.folder, "replaced")))
    other = write_shards(tmp_path / "other", 4, first=5000)
    server.upload(other, "replaced")
    assert checked_ids(loader_of(url)) == checked_ids(loader_of(other))


@pytest.mark.parametrize(("damage", "message"), [("missing", "is missing from s3://"), ("cut", "truncated")])
def test_an_incomplete_upload_is_an_error_at_opening(server, small, tmp_path, damage, message):
    copy = shutil.copytree(small.folder, tmp_path / "copy")
    shard = copy / small.shards[3].name
    shard.unlink() if damage == "missing" else shard.write_bytes(shard.read_bytes()[:1000])
    with pytest.raises(LatentsError, match=message):
        LatentDataset(server.upload(copy, f"incomplete-{damage}"))
