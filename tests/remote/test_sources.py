"""Opening URLs."""

import os
import pickle
import shutil
import threading

import numpy as np
import pytest
from safetensors.numpy import save_file

from lightning_latents import LatentDataset, LatentsError, Source
from lightning_latents.dataset.dataset import opened_sources
from lightning_latents.storage.files.location import find_location
from lightning_latents.storage.remote import store
from tests.formats.indexed_support import assert_same, fingerprint, read_all, read_shuffled, write_mds
from tests.remote.support import FIXTURES, SERVER, SHARD_ROWS, cached_files, checked_ids, heavy, loader_of

FORMATS = {
    "mds_dynamic": {},
    "mds_zstd": {},
    "litdata_dict": {},
    "litdata_tokens": {"block_size": 16},
    "safetensors_shards": {},
}
if SERVER != "moto":
    FORMATS |= {name: {} for name in ("mds_bytes", "litdata_zstd", "litdata_zstd_sample", "litdata_arrow")}
    FORMATS |= {name: {} for name in ("litdata_dict_v0_2_17", "litdata_varlen", "litdata_zstd_chunk", "mds_merged")}


@pytest.mark.parametrize("name", FORMATS)
def test_a_format_has_the_rows_and_the_fingerprint_of_its_local_copy(server, name):
    local, options = FIXTURES / name, FORMATS[name]
    url = server.upload(local, name)
    assert fingerprint(url, **options) == fingerprint(local, **options)
    assert_same(read_shuffled(url, **options), read_shuffled(local, **options))
    assert_same(read_all(url, **options), read_all(local, **options))
    assert LatentDataset(Source(url, **options)).schema == LatentDataset(Source(local, **options)).schema


def test_opening_reads_a_few_ranges_and_downloads_no_shard(data, proxy, tmp_path):
    loader_of(data.url)
    assert proxy.downloads() == []
    assert cached_files(tmp_path / "cache") == {}
    assert len(proxy.requests) <= 24
    assert proxy.shard_bytes() < 2.1 * data.size / 32  # the 128 sampled rows


def write_large_mds(folder, shards, rows, compression=None):
    def row(number):
        return [np.int64(number).tobytes(), np.full(128, number, "<f4").tobytes()]

    columns = {"id": ("int", 8), "latent": ("ndarray:float32:128", 512)}
    content = [[row(shard * rows + place) for place in range(rows)] for shard in range(shards)]
    write_mds(folder, columns, content, compression)
    return folder


def test_opening_mds_downloads_no_shard(server, proxy, tmp_path):
    local = write_large_mds(tmp_path / "mds", 8, 200)
    assert fingerprint(server.upload(local, "large-mds")) == fingerprint(local)
    assert proxy.downloads() == []


def test_opening_asks_for_its_samples_side_by_side(server, tmp_path, monkeypatch):
    """With a distant store, the time to open is the number of round trips that follow each other."""
    url, send, askers = server.upload(write_large_mds(tmp_path / "mds", 8, 200), "distant-mds"), store.send, []

    def noting(request):
        if request.span:
            askers.append(threading.current_thread())
        return send(request)

    monkeypatch.setattr(store, "send", noting)
    loader_of(url)
    assert len(askers) > 16
    assert askers.count(threading.current_thread()) <= 4


def test_inflated_shards_count_against_the_limit(server, tmp_path):
    local = write_large_mds(tmp_path / "mds", 12, 64, "zstd")
    url, limit = server.upload(local, "zstd-mds"), 5 * 64 * 530
    assert sum(path.stat().st_size for path in local.iterdir()) < limit
    for path in (url, local):
        cache, ids = tmp_path / f"cache-{path is url}", []
        for batch in loader_of(path, cache_limit=limit, cache_dir=cache):
            assert 0 < sum(cached_files(cache).values()) <= limit + 64 * 530  # a rename can be seen twice
            assert (batch["latent"] == batch["id"][:, None]).all()
            ids += batch["id"].tolist()
        assert sorted(ids) == list(range(12 * 64))
        assert sum(cached_files(cache).values()) <= limit
        assert not (cache / "shards").exists()


def test_files_globs_and_lists_name_what_they_name_on_a_disk(server, tmp_path):
    names = ["a/2.bin", "a/10.bin", "a/.hidden.bin", "a/b/1.bin", "c/é #%20.bin", "c/[x].bin", "top.bin", "c/plain"]
    for name in names:
        (tmp_path / "tree" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "tree" / name).write_text(name)
    url = server.upload(tmp_path / "tree", "tree")
    server.put("tree/a/", b"")  # as a console makes a folder

    def found(root, path):
        location = find_location(Source([f"{root}/{each}" for each in path.split("|")]))
        names = location.names or sorted(location.folder.walk())
        contents = [location.folder.file(name).read(0, 100) for name in names]
        return location.label.removeprefix(str(root)).rstrip("/"), location.names, contents

    for path in ["", "a", "a/", "a/*.bin", "**/*.bin", "*/b/?.bin", "c/[x].bin", "c/plain", "top.bin|c/é #%20.bin"]:
        assert found(url, path) == found(tmp_path / "tree", path), path


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("s3://data/nothing", "s3://data/nothing does not exist"),
        ("s3://data/rows/*.npy", r"No file matches s3://data/rows/\*.npy"),
        ("s3://no-such-bucket/rows", "s3://no-such-bucket/rows.*(NoSuchBucket|does not exist)"),
        (["s3://data/rows", "s3://data/ready"], "s3://data/rows is a folder"),
        (["s3://data/a.npy", "s3://other/b.npy"], "'s3://data', 's3://other'"),
        (["s3://data/a.npy", "b.npy"], "b.npy is a local path"),
        ("ftp://127.0.0.1/rows", "starts with s3://"),
    ],
)
def test_a_wrong_url_is_named(data, path, message):
    with pytest.raises(LatentsError, match=message):
        LatentDataset(Source(path))


@pytest.mark.parametrize(
    ("options", "message"),
    [({"regoin": "x"}, "'regoin' is not valid"), ({"retries": -1}, "retries"), ({"timeout": "soon"}, "timeout")],
)
def test_wrong_storage_options_are_named(data, options, message):
    with pytest.raises(LatentsError, match=message):
        LatentDataset(Source(data.url, storage_options=options))


def test_the_endpoint_comes_from_the_options_or_from_mosaics_variable(data, server, proxy, monkeypatch):
    assert len(LatentDataset(Source(data.url, storage_options={"endpoint": server.endpoint}))) == data.rows
    assert proxy.requests == []
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    monkeypatch.setenv("S3_ENDPOINT_URL", proxy.endpoint)
    assert len(LatentDataset(data.url)) == data.rows
    assert proxy.requests


def test_a_filter_that_reads_every_shard_says_so_and_a_joined_table_avoids_it(data, proxy, tmp_path):
    with pytest.raises(LatentsError, match=r"every shard \(32\).*joined table"):
        LatentDataset(Source(data.url, where="id < 100", cache_limit=data.size // 2))
    with pytest.raises(LatentsError, match=r"bucket_by.*every shard \(32\).*joined table"):
        loader_of(data.url, {"bucket_by": "id"}, cache_limit=data.size // 2)
    (table := tmp_path / "scores.csv").write_text("score\n" + "".join(f"{row}\n" for row in range(data.rows)))
    loader = loader_of(data.url, {"mode": "eval"}, join=table, where=f"score < {2 * SHARD_ROWS}")
    assert proxy.downloads() == []
    assert len(checked_ids(loader)) == 8
    assert sorted(proxy.downloads()) == [path.name for path in data.shards[:2]]


def test_a_mounted_folder_goes_through_the_same_cache(data, tmp_path):
    mounted = shutil.copytree(data.folder, tmp_path / "mounted")
    loader = loader_of(mounted, copy_to_cache=True, cache_limit=data.size // 4)
    assert cached_files(tmp_path / "cache") == {}
    assert not opened_sources(loader.dataset)[0].table.files.is_remote
    assert checked_ids(loader) == checked_ids(loader_of(data.folder))
    assert 0 < sum(cached_files(tmp_path / "cache").values()) <= data.size // 4


def test_a_mounted_file_that_changed_is_an_error(tmp_path):
    mounted = shutil.copytree(FIXTURES / "mds_ndarray", tmp_path / "mounted")
    loader = loader_of(mounted, copy_to_cache=True)
    shard = mounted / "shard.00001.mds"
    shard.write_bytes(shard.read_bytes()[::-1])
    os.utime(shard, (0, 0))
    with pytest.raises(LatentsError, match=r"shard.00001.mds changed during the run"):
        list(loader)


def test_a_mounted_file_that_was_touched_is_read_on(tmp_path):
    mounted = shutil.copytree(FIXTURES / "mds_ndarray", tmp_path / "mounted")
    loader = loader_of(mounted, copy_to_cache=True)
    os.utime(mounted / "shard.00001.mds", (0, 0))
    assert repr(list(loader)) == repr(list(loader_of(FIXTURES / "mds_ndarray")))


def test_a_dataset_pickles(data):
    dataset = LatentDataset(data.url)
    assert int(dataset[700]["id"]) == int(pickle.loads(pickle.dumps(dataset))[700]["id"]) == 700


def write_safetensors(folder, count):
    folder.mkdir()
    for shard in range(count):
        save_file({"id": np.arange(shard * 1000, shard * 1000 + 1000)}, folder / f"shard_{shard}.safetensors")
    return folder


@heavy
def test_safetensors_headers_are_fetched_once_for_a_node(server, proxy, tmp_path):
    url = server.upload(write_safetensors(tmp_path / "plain", 40), "plain-40")
    assert len(LatentDataset(url)) == 40_000
    first = len(proxy.requests)
    assert first < 40 + 24
    assert len(LatentDataset(url)) == 40_000
    assert len(proxy.requests) - first < 24


@heavy
def test_a_listing_of_over_a_thousand_objects_loses_no_row(server, proxy, tmp_path):
    local = write_large_mds(tmp_path / "many", 1100, 2)
    loader = loader_of(server.upload(local, "many"), {"batch_size": 8, "shuffle": "block"})
    assert len(proxy.requests) < 400  # for the sampled rows, not for each shard
    assert sum(not request.key for request in proxy.requests) == 2  # pages
    assert sorted(row for batch in loader for row in batch["id"].tolist()) == list(range(2200))

    url = server.upload(write_safetensors(tmp_path / "plain", 1050), "plain-1050")
    found = np.concatenate([batch["id"] for batch in loader_of(url, {"mode": "eval", "batch_size": 5000})])
    assert np.array_equal(found, np.arange(1_050_000))


@heavy
def test_many_sub_folders_take_one_listing(server, proxy, tmp_path):
    for part in range(100):
        write_large_mds(tmp_path / "parts" / str(part), 2, 1)
    assert len(LatentDataset(server.upload(tmp_path / "parts", "parts"))) == 200
    assert sum(request.method == "HEAD" or not request.key for request in proxy.requests) < 30
