"""The ranks of a node share the requests that open a dataset."""

import json
import os
import subprocess
import sys
import time
from collections import Counter, defaultdict
from contextlib import ExitStack

import pytest

from lightning_latents import LatentDataset, LatentsError, Source
from lightning_latents.storage.remote import openings
from tests.remote.support import SHARD_ROWS, checked_ids, loader_of, write_shards
from tests.remote.test_sources import write_large_mds

RANK = """
import json, sys
from lightning_latents import LatentDataset, LatentLoader
loaders = [LatentLoader(LatentDataset(url), batch_size=8, rank=0, world_size=1) for url in sys.argv[1:]]
print(json.dumps([repr(loader.state_dict()) for loader in loaders]))
"""


def run_ranks(count, urls):
    with ExitStack() as stack:
        ranks = []
        for rank in range(count):
            environment = os.environ | {"LOCAL_RANK": str(rank)}
            process = subprocess.Popen([sys.executable, "-c", RANK, *urls], env=environment, stdout=subprocess.PIPE)
            ranks.append(stack.enter_context(process))
            stack.callback(process.kill)
        return [json.loads(process.communicate(timeout=120)[0]) for process in ranks]


def counted(proxy):
    """The requests since the last call."""
    requests = Counter((request.method, request.key) for request in proxy.requests)
    proxy.requests.clear()
    return requests


@pytest.mark.timeout(280)
def test_three_ranks_send_the_requests_of_one_and_the_next_job_asks_again(data, server, proxy, tmp_path):
    urls = [data.url, server.upload(write_large_mds(tmp_path / "mds", 8, 20), "shared-mds")]
    states = run_ranks(3, urls)
    of_three = counted(proxy)
    assert states == 3 * run_ranks(1, urls)
    assert of_three == counted(proxy)
    assert of_three.total() > 10


@pytest.fixture
def next_rank(monkeypatch):
    """Makes this process a rank. After each call, it is another rank of the same job."""
    monkeypatch.setenv("LOCAL_RANK", "0")
    monkeypatch.setattr(openings, "_ended_at", defaultdict(list))
    return openings._ended_at.clear


def test_a_rank_that_took_the_answers_reads_the_right_rows(small, proxy, next_rank):
    LatentDataset(small.url)
    next_rank()
    counted(proxy)
    loader = loader_of(small.url)
    assert not counted(proxy)
    assert checked_ids(loader) == checked_ids(loader_of(small.folder))


def test_the_403s_of_a_bucket_that_cannot_be_listed_are_shared_too(server, proxy, tmp_path, next_rank):
    url = server.upload(write_large_mds(tmp_path / "mds", 2, 4), "shared-unlisted")
    proxy.fault = lambda request: None if request.key.endswith((".mds", "/index.json")) else "403"
    LatentDataset(url)
    next_rank()
    counted(proxy)
    assert len(LatentDataset(url)) == 8
    assert not counted(proxy)


@pytest.mark.parametrize("opener", ["the same rank", "a late rank", "no rank"])
def test_changed_data_is_seen(server, tmp_path, monkeypatch, next_rank, opener):
    prefix = f"growing/{opener}"
    url = server.upload(write_shards(tmp_path / "one", 1), prefix)
    assert len(LatentDataset(url)) == SHARD_ROWS
    server.upload(write_shards(tmp_path / "two", 2), prefix)
    if opener == "a late rank":
        next_rank()
        monkeypatch.setattr(openings, "_FRESH_SECONDS", 0)
    if opener == "no rank":
        next_rank()
        monkeypatch.delenv("LOCAL_RANK")
    assert len(LatentDataset(url)) == 2 * SHARD_ROWS


def test_a_failed_opening_is_not_shared(server, tmp_path, next_rank):
    with pytest.raises(LatentsError, match="does not exist"):
        LatentDataset("s3://data/written-later")
    url = server.upload(write_shards(tmp_path / "rows", 1), "written-later")
    next_rank()
    assert len(LatentDataset(url)) == SHARD_ROWS


def test_a_rank_opens_without_a_cache_that_it_can_write(small, tmp_path, next_rank):
    (tmp_path / "file").touch()
    assert len(LatentDataset(Source(small.url, cache_dir=tmp_path / "file" / "cache"))) == small.rows


def test_a_second_opening_takes_no_answers_from_before_the_first(server, tmp_path, next_rank):
    url = server.upload(write_shards(tmp_path / "one", 1), "opened-twice")
    LatentDataset(url)
    LatentDataset(url)
    next_rank()
    assert len(LatentDataset(url)) == SHARD_ROWS
    server.upload(write_shards(tmp_path / "two", 2), "opened-twice")
    assert len(LatentDataset(url)) == 2 * SHARD_ROWS


def test_ranks_share_a_second_opening_too(small, proxy, next_rank):
    LatentDataset(small.url)
    first_ended = time.time()
    LatentDataset(small.url)
    next_rank()
    openings._ended_at[(small.url,)].append(first_ended)
    counted(proxy)
    assert len(LatentDataset(small.url)) == small.rows
    assert not counted(proxy)


@pytest.mark.parametrize("variable", ["SLURM_JOB_ID", "TORCHELASTIC_RUN_ID", "MASTER_PORT"])
def test_another_job_asks_for_itself(server, tmp_path, monkeypatch, next_rank, variable):
    for job in (1, 2):
        url = server.upload(write_shards(tmp_path / str(job), job), f"jobs/{variable}")
        next_rank()
        monkeypatch.setenv(variable, str(job))
        assert len(LatentDataset(url)) == job * SHARD_ROWS


def test_only_the_index_is_shared_beyond_the_bound_on_samples(server, proxy, tmp_path, monkeypatch, next_rank):
    monkeypatch.setattr(openings, "_MOST_SAMPLED_BYTES", 0)
    folder = write_large_mds(tmp_path / "mds", 2, 4)
    (folder / "rows.json").write_text("[1, 2]")
    url = server.upload(folder, "bounded")
    for _ in range(2):
        next_rank()
        counted(proxy)
        assert len(LatentDataset(Source(url, rows=f"{url}/rows.json"))) == 2
    assert {key for _, key in counted(proxy) if key.endswith(".json")} == {"bounded/rows.json"}
