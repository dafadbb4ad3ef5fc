"""A folder that is copied to the cache stands for an object store here. `tests/remote` has the same on a real one."""

import warnings

import pytest

from lightning_latents import Join, LatentLoader, LatentsError
from lightning_latents.cli import main
from tests.dataset.helpers import FIXTURES, opened, written

SCANS = {
    "where": lambda open_source: open_source(where="labels > 1000"),
    "bucket_by": lambda open_source: LatentLoader(open_source(), batch_size=1, bucket_by="labels").state_dict(),
    "Join": lambda open_source: open_source(
        join=Join(FIXTURES / "safetensors_shards", key="labels", fields={"y": "labels"})
    ),
}


@pytest.fixture
def remote(tmp_path):
    def open_source(**arguments):
        return opened(FIXTURES / "safetensors_shards", copy_to_cache=True, cache_dir=tmp_path / "cache", **arguments)

    return open_source


@pytest.mark.parametrize("setting", SCANS)
def test_a_scan_of_remote_shards_says_so_and_points_to_a_joined_table(remote, setting):
    with pytest.warns(UserWarning, match=rf"{setting}.* reads 'labels'.* every shard \(3\).* joined table"):
        SCANS[setting](remote)


@pytest.mark.filterwarnings("error")
def test_a_packed_column_serves_a_filter_buckets_and_a_key_with_no_download(remote, tmp_path):
    main(["pack", str(FIXTURES / "safetensors_shards"), str(tmp_path / "table"), "--fields", "labels"])
    small = Join(tmp_path / "table", fields={"y": "labels"})
    scores = written(tmp_path / "scores.csv", "y,score\n" + "".join(f"{1059 - i},{i}\n" for i in range(60)))
    dataset = remote(join=[small, Join(scores, key="y")], where="y > 1056")
    batches = list(LatentLoader(dataset, batch_size=1, bucket_by="y", mode="eval"))
    assert [(int(batch["labels"]), int(batch["score"])) for batch in batches] == [(1057, 2), (1058, 1), (1059, 0)]


def test_a_scan_that_would_not_stay_in_the_cache_is_refused(remote):
    with pytest.raises(LatentsError, match=r"every shard \(3\).* over cache_limit, 15,000 bytes"):
        remote(where="labels > 1000", cache_limit=15_000)


def test_only_shards_with_selected_rows_count(remote):
    with pytest.warns(UserWarning, match="2 of the 3 shards"):
        assert len(remote(where="labels > 1000", rows=range(30))) == 29


def test_a_joined_table_and_a_fixed_shape_need_no_download(remote, tmp_path):
    table = written(tmp_path / "meta.csv", "score\n" + "".join(f"{i % 3}\n" for i in range(60)))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        dataset = remote(join=table, where="score > 0")
        assert [len(LatentLoader(dataset, batch_size=4, bucket_by=name)) for name in ("score", "latents")] == [10, 10]


@pytest.mark.filterwarnings("error")
def test_local_shards_that_are_inflated_are_no_download(tmp_path):
    assert len(opened(FIXTURES / "mds_zstd", where="class > 1000", cache_dir=tmp_path, cache_limit="1MB")) == 59
