"""Folders that cannot be listed: buckets without that right, and web servers."""

import hashlib
import json
import pickle
import shutil

import pytest
import zstd

from lightning_latents import LatentDataset, LatentsError, Source
from tests.formats.indexed_support import assert_same, fingerprint, read_all
from tests.remote.support import FIXTURES, checked_ids, loader_of, write_shards
from tests.remote.test_other_stores import files_at
from tests.remote.test_sources import write_large_mds

MANY = 300  # more shards than opening samples


@pytest.fixture
def unlistable(server, proxy):
    """Uploads a folder. The proxy then answers as S3 does without the right to list: with a 403 for all else."""

    def upload(folder, prefix):
        keys = {f"{prefix}/{path.relative_to(folder)}" for path in folder.rglob("*")}
        proxy.fault = lambda request: None if request.key in keys else "403"
        return server.upload(folder, prefix)

    return upload


@pytest.mark.parametrize("name", ["mds_dynamic", "mds_zstd", "litdata_dict", "litdata_zstd_chunk"])
def test_a_format_with_an_index_needs_no_right_to_list(unlistable, name):
    url = unlistable(FIXTURES / name, f"unlisted/{name}-v1.0")
    assert fingerprint(url) == fingerprint(FIXTURES / name)
    assert_same(read_all(url), read_all(FIXTURES / name))


def test_our_format_and_a_list_of_files_need_no_right_to_list(unlistable, tmp_path):
    folder = write_shards(tmp_path / "rows", 8)
    url = unlistable(folder, "unlisted/rows")
    expected = checked_ids(loader_of(folder))
    assert checked_ids(loader_of(url)) == expected
    urls = [f"{url}/{path.name}" for path in sorted(folder.glob("*.safetensors"))]
    assert checked_ids(loader_of(urls, format="safetensors", layout="stacked")) == expected


@pytest.mark.parametrize(
    ("path", "arguments"),
    [("", {}), ("", {"format": "mds"}), ("", {"format": "latents"}), ("/*.safetensors", {}), ("/none.npy", {})],
)
def test_what_needs_a_listing_is_refused_with_the_reason(unlistable, path, arguments):
    url = unlistable(FIXTURES / "safetensors_shards", "unlisted/plain")
    with pytest.raises(LatentsError, match=r"HTTP 403.*Check the credentials.*listing is not allowed.*list of files"):
        LatentDataset(Source(url + path, **arguments))


def test_a_forbidden_list_of_rows_is_called_forbidden(unlistable):
    url = unlistable(FIXTURES / "mds_dynamic", "unlisted/with-rows")
    with pytest.raises(LatentsError, match=r"rows\.txt: HTTP 403"):
        LatentDataset(Source(url, rows="s3://data/rows.txt"))


def test_a_forbidden_file_in_a_bucket_that_can_be_listed_is_not_taken_for_missing(small, proxy):
    proxy.fault = lambda request: "403" if request.key.endswith(".json") else None
    with pytest.raises(LatentsError, match=r"\.json: HTTP 403"):
        LatentDataset(small.url)


def repeat_first_chunk(name, folder):
    """A LitData dataset of many equal chunks."""
    index = json.loads((FIXTURES / name / "index.json").read_text())
    first = index["chunks"][0]
    index["chunks"] = [first | {"filename": first["filename"].replace("-0.", f"-{n}.")} for n in range(MANY)]
    folder.mkdir()
    for chunk in index["chunks"]:
        shutil.copy(FIXTURES / name / first["filename"], folder / chunk["filename"])
    (folder / "index.json").write_text(json.dumps(index))


WRITERS = {
    "ours": lambda folder: write_shards(folder, MANY, width=1),
    "mds": lambda folder: write_large_mds(folder, MANY, 2),
    "compressed mds": lambda folder: write_large_mds(folder, MANY, 2, "zstd"),
    "litdata": lambda folder: repeat_first_chunk("litdata_dict", folder),
    "old litdata": lambda folder: repeat_first_chunk("litdata_dict_v0_2_17", folder),
    "compressed litdata": lambda folder: repeat_first_chunk("litdata_zstd_chunk", folder),
}


@pytest.mark.parametrize("name", WRITERS)
def test_opening_asks_a_web_server_only_about_the_shards_that_it_samples(tmp_path, name):
    WRITERS[name](tmp_path / "many")
    requests = []
    with files_at(tmp_path, requests=requests) as root:
        loader = loader_of(f"{root}/many")
        asked = {path for _, path, _ in requests}
        assert len(asked) < MANY / 2
        assert fingerprint(f"{root}/many") == fingerprint(tmp_path / "many")
        local = loader_of(tmp_path / "many")
        loader.load_state_dict(local.state_dict())
        local.load_state_dict(loader.state_dict())
        assert repr(pickle.loads(pickle.dumps(loader.dataset))[-2]) == repr(local.dataset[-2])


def test_shards_with_checksums_are_read_from_the_cache_without_a_request(small):
    requests = []
    with files_at(small.folder.parent, requests=requests) as root:
        expected = checked_ids(loader_of(f"{root}/rows"))
        requests.clear()
        assert checked_ids(loader_of(f"{root}/rows")) == expected
    assert {path.rpartition(".")[2] for _, path, _ in requests} == {"json"}


def test_a_shard_that_is_replaced_under_the_same_index_is_not_read_from_the_cache(tmp_path):
    folder = write_large_mds(tmp_path / "mds", 2, 4)
    first, second = sorted(folder.glob("*.mds"))
    with files_at(tmp_path, "with-etags") as root:
        assert int(LatentDataset(f"{root}/mds")[0]["id"]) == 0
        first.write_bytes(second.read_bytes())
        assert int(LatentDataset(f"{root}/mds")[0]["id"]) == 4


@pytest.mark.parametrize(("content", "message"), [(None, "which is missing"), (b"short", "has 5 bytes, but its index")])
def test_a_lost_shard_is_an_error_when_it_is_needed(tmp_path, content, message):
    folder = write_large_mds(tmp_path / "mds", MANY, 2)
    requests = []
    with files_at(tmp_path, requests=requests) as root:
        dataset = LatentDataset(f"{root}/mds")
        asked = {path.rpartition("/")[2] for _, path, _ in requests}
        shards = sorted(folder.glob("*.mds"))
        number = next(number for number, shard in enumerate(shards) if shard.name not in asked)
        shards[number].unlink()
        if content:
            shards[number].write_bytes(content)
        with pytest.raises(LatentsError, match=message):
            dataset[2 * number]


def test_a_folder_whose_shards_were_inflated_by_their_own_reader_is_read(tmp_path):
    packed = write_large_mds(tmp_path / "packed", 8, 2, "zstd")
    inflated = write_large_mds(tmp_path / "inflated", 8, 2, "zstd")
    for path in inflated.glob("*.zstd"):
        path.with_suffix("").write_bytes(zstd.decompress(path.read_bytes()))
        path.unlink()
    with files_at(tmp_path) as root:
        assert_same(read_all(f"{root}/inflated"), read_all(packed))


@pytest.mark.parametrize("name", ["compressed mds", "compressed mds with checksums", "compressed litdata"])
def test_a_late_shard_that_exists_only_inflated_is_read(tmp_path, name):
    folder = tmp_path / "many"
    WRITERS[name.removesuffix(" with checksums")](folder)
    index = json.loads((folder / "index.json").read_text())
    if name.endswith("checksums"):
        for shard in index["shards"]:
            packed = (folder / shard["zip_data"]["basename"]).read_bytes()
            shard["zip_data"]["hashes"] = {"sha1": hashlib.sha1(packed).hexdigest()}
            shard["raw_data"]["hashes"] = {"sha1": hashlib.sha1(zstd.decompress(packed)).hexdigest()}
        (folder / "index.json").write_text(json.dumps(index))
    local = LatentDataset(folder)
    shard_rows = len(local) // MANY
    rows = [110 * shard_rows, len(local) - 1]  # opening samples the last shard, and not the other
    expected = [repr(local[row]) for row in rows]
    expected_fingerprint = fingerprint(folder)
    names = [entry.get("filename") or entry["zip_data"]["basename"] for entry in index.get("shards") or index["chunks"]]
    for path in (folder / names[110], folder / names[-1]):
        path.with_name(path.name.replace(".zstd", "")).write_bytes(zstd.decompress(path.read_bytes()))
        path.unlink()
    with files_at(tmp_path) as root:
        dataset = pickle.loads(pickle.dumps(LatentDataset(f"{root}/many")))
        assert [repr(dataset[row]) for row in rows] == expected
        assert fingerprint(f"{root}/many") == expected_fingerprint
        (folder / names[111]).unlink()
        with pytest.raises(LatentsError, match=r"zstd.*which is missing"):
            dataset[111 * shard_rows]
