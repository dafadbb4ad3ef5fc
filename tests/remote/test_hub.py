"""`hf://`, against a stand-in. No test reaches the real hub, or reads the machine's own settings for it."""

import logging
import os
import pickle
import shutil
import sys
import traceback
from collections import defaultdict

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from huggingface_hub import close_session, constants

from lightning_latents import LatentDataset, LatentLoader, LatentsError, Source
from lightning_latents.cli import main
from lightning_latents.storage.remote import hub_urls, openings
from lightning_latents.storage.remote.connection import retries
from tests.formats.arrays_support import write
from tests.formats.documents_support import blocks_in, blocks_of, documents_of, megatron_files
from tests.remote.hub import SIGNATURE, TOKEN, Downloads, Hub
from tests.remote.proxy import serving
from tests.remote.support import checked_ids, flat, latents, loader_of, wait_for_fetchers, write_shards

URL = "hf://datasets/owner/rows"


@pytest.fixture(autouse=True)
def hub(proxy, tmp_path, monkeypatch):
    """The library reads its variables when it is imported, so they are set both here and for other processes."""
    with serving(Downloads()) as downloads, serving(Hub(downloads)) as running:
        for name in [name for name in os.environ if name.startswith(("HF_", "HUGGING"))]:
            monkeypatch.delenv(name)
        home = tmp_path / "hub-home"
        variables = {"HF_ENDPOINT": running.endpoint, "HF_HOME": home, "HF_HUB_DISABLE_TELEMETRY": 1, "HF_TOKEN": TOKEN}
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))
        settings = {
            "ENDPOINT": running.endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": running.endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(home / "hub"),
            "HF_TOKEN_PATH": str(home / "token"),
            "HF_STORED_TOKENS_PATH": str(home / "stored_tokens"),
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": False,
            "HF_HUB_OFFLINE": False,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(hub_urls, "_commits", {})
        monkeypatch.setattr(retries, "pause", lambda seconds: False)
        close_session()
        yield running
        wait_for_fetchers()
        close_session()
    assert downloads.authorizations <= {None}


@pytest.fixture
def on_hub(hub):
    return lambda path="", **options: Source(URL + path, storage_options={"endpoint": hub.endpoint}, **options)


def write_parquet(folder, files=3, first=0):
    """As `push_to_hub` lays them out, with many small row groups."""
    write(folder, {"README.md": "# Rows", ".gitattributes": "", "data/test-00000-of-00001.parquet": {"id": [-1]}})
    for number in range(files):
        ids = torch.arange(200) + 200 * number + first
        table = pa.table({"id": ids.tolist(), "latent": latents(ids, 8).tolist()})
        table = table.cast(pa.schema([("id", pa.int64()), ("latent", pa.list_(pa.float32()))]))
        pq.write_table(table, folder / f"data/train-{number:05}-of-{files:05}.parquet", row_group_size=4)
    return folder


def epoch_of(source, **options):
    return checked_ids(LatentLoader(LatentDataset(source), batch_size=8, **options))


@pytest.mark.slow
def test_a_gated_repository_gives_the_batches_of_a_local_copy_and_resumes_from_it(hub, on_hub, small):
    hub.push(small.folder)
    hub.is_gated = True
    local = loader_of(small.folder)
    batches = iter(local)
    next(batches)
    remote = loader_of(URL, {"num_workers": 1}, storage_options={"endpoint": hub.endpoint + "/"})
    remote.load_state_dict(local.state_dict())
    assert checked_ids(remote) == checked_ids(batches)


def test_parquet_streams_through_the_cache_with_a_few_requests_for_each_file(hub, on_hub, tmp_path):
    hub.push(write_parquet(tmp_path / "repo"))
    source = on_hub("/data/train-*", cache_limit="1MB")
    assert epoch_of(source) == epoch_of(tmp_path / "repo/data/train-*")
    assert len(hub.asked("file")) <= 3 * 6  # Each file has 100 column chunks.


def test_a_rate_limit_is_waited_for(hub, on_hub, tmp_path):
    hub.push(write_shards(tmp_path / "repo", 6))
    hub.limit = 5
    hub.limits_pages = True
    assert sorted(flat(epoch_of(on_hub()))) == list(range(6 * 64))
    assert hub.asked("file", 429) and hub.asked("tree", 429)

    hub.limit = 0
    with pytest.raises(LatentsError, match=r"hf://datasets/owner/rows/.* in 11 attempts: HTTP 429\. Raise retries"):
        LatentDataset(on_hub(cache_dir=tmp_path / "empty"))


@pytest.mark.slow
def test_a_run_keeps_to_one_commit_and_a_revision_chooses_it(hub, on_hub, tmp_path, caplog):
    first = hub.push(write_parquet(tmp_path / "old", 6))
    dataset = LatentDataset(on_hub("/data/train-*"))
    assert f"Reading {URL}@{first}" in caplog.text
    hub.push(write_parquet(tmp_path / "new", 6, first=5000))
    assert dataset[:]["id"].tolist() == list(range(1200))
    assert LatentDataset(on_hub("/data/train-*"))[0]["id"] == 0

    hub_urls._commits.clear()  # as in another process
    hub.revisions |= {"refs/convert/parquet": first, "a/b": first}
    revisions = {"": 5000, f"@{first}": 0, "@refs/convert/parquet": 0, "@a%2Fb": 0}
    for revision, first_id in revisions.items():
        assert LatentDataset(on_hub(f"{revision}/data/train-00000-of-00006.parquet"))[0]["id"] == first_id


@pytest.mark.slow
def test_a_new_commit_downloads_no_shard_that_it_left_alone(hub, on_hub, small, tmp_path):
    hub.push(small.folder)
    expected = epoch_of(on_hub())
    hub.push(write(shutil.copytree(small.folder, tmp_path / "new"), {"README.md": "More words"}))
    hub_urls._commits.clear()
    hub.requests.clear()
    assert epoch_of(on_hub()) == expected
    assert not [path for path in hub.asked("file") if path.endswith(".safetensors")]


def test_the_ranks_of_a_node_ask_once_and_share_the_commit(hub, on_hub, tmp_path, monkeypatch):
    hub.push(write_parquet(tmp_path / "old"))
    monkeypatch.setenv("LOCAL_RANK", "0")
    monkeypatch.setattr(openings, "_ended_at", defaultdict(list))
    LatentDataset(on_hub("/data/train-*"))
    hub.push(write_parquet(tmp_path / "new", first=5000))
    openings._ended_at.clear()  # This process is now another rank.
    hub_urls._commits.clear()
    hub.requests.clear()
    assert LatentDataset(on_hub("/data/train-*"))[0]["id"] == 0
    assert hub.requests == []


@pytest.mark.parametrize("kind", ["ours", "parquet"])
def test_what_the_hubs_own_cache_has_is_not_fetched(kind, hub, on_hub, tmp_path):
    folder = write_shards(tmp_path / "repo", 4) if kind == "ours" else write_parquet(tmp_path / "repo")
    path, suffix = ("", "safetensors") if kind == "ours" else ("/data/train-*", "parquet")
    snapshot = tmp_path / "hub-home/hub/datasets--owner--rows/snapshots" / hub.push(folder)
    *_, truncated, absent = sorted(shutil.copytree(folder, snapshot).rglob(f"*.{suffix}"))
    truncated.write_bytes(b"")
    absent.unlink()
    assert epoch_of(on_hub(path)) == epoch_of(f"{folder}{path}")
    assert set(hub.asked("file")) == {str(file.relative_to(snapshot)) for file in (truncated, absent)}


@pytest.mark.parametrize("serves_ranges", [True, False])
def test_tokens_in_a_models_folder_arrive_whole_over_a_poor_link(serves_ranges, hub, tmp_path):
    documents = documents_of([5000, 9, 7000])
    hub.push(write(tmp_path / "repo", megatron_files(documents, "my tokens.v1/a#1")))
    hub.name = "owner/model"
    hub.downloads.serves_ranges = serves_ranges
    hub.downloads.cuts = 2
    options = {"block_size": 64, "documents": True, "storage_options": {"endpoint": hub.endpoint}}
    assert blocks_in(LatentDataset(Source("hf://owner/model/my tokens.v1", **options))[:]) == blocks_of([documents], 64)
    assert not hub.downloads.cuts


@pytest.mark.parametrize(
    ("url", "options", "message"),
    [
        ("hf://datasets/owner", {}, "Name a repository as in"),
        ("hf://owner/rows", {}, "HTTP 401, RepoNotFound.*starts with hf://datasets/"),
        (f"{URL}@v9", {}, "RevisionNotFound. Correct what follows the @"),
        (f"{URL}/nothing", {}, f"{URL}/nothing does not exist"),
        (f"{URL}/nothing/*.parquet", {}, "No file matches"),
        (URL, {"region": "x"}, "Remove 'region'"),
        (URL, {"token": TOKEN}, "must not hold 'token'"),
        (f"hf://user:{TOKEN}@datasets/owner/rows", {}, "can be a secret"),
    ],
)
def test_a_wrong_name_or_option_is_refused(url, options, message, hub, small):
    hub.push(small.folder)
    with pytest.raises(LatentsError, match=message) as raised:
        LatentDataset(Source(url, storage_options={"endpoint": hub.endpoint, **options}))
    assert TOKEN not in str(raised.value)


def test_offline_mode_and_a_missing_library_say_what_to_do(on_hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(LatentsError, match=r"HF_HUB_OFFLINE is set\. Unset it"):
        LatentDataset(on_hub())
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(LatentsError, match=r"pip install 'lightning-latents\[hub\]'"):
        LatentDataset(on_hub())


@pytest.mark.parametrize(
    ("token", "message"),
    [("", "HTTP 401, GatedRepo.*HF_TOKEN"), (f"{TOKEN}x", "HTTP 403, GatedRepo"), (f"{TOKEN}\vx", "and the token")],
)
def test_no_error_repeats_a_token_that_is_refused(token, message, hub, on_hub, small, monkeypatch):
    hub.push(small.folder)
    hub.is_gated = True
    monkeypatch.setenv("HF_TOKEN", token)
    with pytest.raises(LatentsError, match=message) as raised:
        LatentDataset(on_hub())
    assert TOKEN not in "".join(traceback.format_exception(raised.value))


def test_the_token_reaches_no_config_log_state_or_cache(hub, on_hub, tmp_path, monkeypatch, caplog, capsys):
    hub.push(write_parquet(tmp_path / "repo"))
    hub.is_gated = True
    hub.limit = 5
    monkeypatch.delenv("HF_TOKEN")
    write(tmp_path / "hub-home", {"token": TOKEN})  # as `hf auth login` leaves it
    monkeypatch.setenv("LOCAL_RANK", "0")
    monkeypatch.setattr(openings, "_ended_at", defaultdict(list))
    caplog.set_level(logging.INFO)
    loader = LatentLoader(LatentDataset(on_hub("/data/train-*")), batch_size=8)
    next(iter(loader))
    loader.close()
    assert main(["inspect", f"{URL}/data"]) == 0
    printed = capsys.readouterr()
    assert f"{URL}/data/*train*.parquet" in printed.out

    wait_for_fetchers()
    stored = [path.read_bytes() for path in (tmp_path / "cache").rglob("*") if path.is_file()]
    saved = pickle.dumps((loader.dataset, loader.state_dict(), printed, stored))
    assert TOKEN.encode() not in saved and SIGNATURE.encode() not in saved
    assert TOKEN not in caplog.text
