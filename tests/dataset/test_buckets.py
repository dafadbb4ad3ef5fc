import pickle

import numpy as np
import pytest
import torch

from lightning_latents import (
    Choice,
    Field,
    LatentDataModule,
    LatentDataset,
    LatentLoader,
    LatentsError,
    LatentsWarning,
    LatentWriter,
    Source,
)
from tests.dataset.helpers import FIXTURES, opened, ramp, stacked, written

VARLEN = FIXTURES / "litdata_varlen"


def found(dataset, name):
    return buckets_of(LatentLoader(dataset, batch_size=len(dataset), bucket_by=name, drop_last=False, metadata=True))


def buckets_of(loader):
    """Each bucket's rows, by the label that the state gives it. A batch must be large enough for a whole bucket."""
    buckets = {}
    for batch in loader:
        lanes = loader.state_dict()["lanes"]
        served = [lane["bucket"] for lane in lanes if lane["count"] and lane["bucket"] not in buckets]
        buckets[served[0]] = sorted(batch["_row"].tolist())
    return buckets


def cached(folder):
    return {path: path.stat().st_mtime_ns for path in folder.glob("**/buckets/[!.]*") if path.stat().st_size > 1000}


def test_every_rank_gets_one_shape_in_a_step_with_mixtures_and_filters():
    fields = ["latent", "label"]
    sources = [
        Source(VARLEN, fields=fields, where="label >= 1007"),
        Source(FIXTURES / "mds_dynamic", fields={"latent": None, "label": Field(cast="int64")}, exclude=[0]),
    ]
    settings = {"batch_size": 4, "world_size": 2, "bucket_by": "latent", "drop_last": False, "metadata": True}
    served = []
    for step in zip(*(LatentLoader(LatentDataset(sources), rank=rank, **settings) for rank in (0, 1)), strict=True):
        assert len({batch["latent"].shape[1:] for batch in step}) == 1
        for batch in step:
            for latent, i in zip(batch["latent"], batch["_row"].tolist(), strict=True):
                assert torch.equal(latent, ramp(i, (2, 2 + i % 3, 4 - i % 3)))
            served += zip(
                batch["_source"][batch["_valid"]].tolist(), batch["_row"][batch["_valid"]].tolist(), strict=True
            )
    assert sorted(served) == [(0, i) for i in range(7, 60)] + [(1, i) for i in range(1, 60)]


def test_the_labels_that_checkpoints_hold_are_pinned(tmp_path):
    assert found(opened(VARLEN, rows=range(4)), "latent") == {"2x2x4": [0, 3], "2x3x3": [1], "2x4x2": [2]}
    folder = stacked(tmp_path / "data", ratio=np.float32([0.5, 2, 0.5]), size=[256, 64, 64], z=np.zeros((3, 4, 2)))
    dataset = opened(folder, fields=["z"], join=written(tmp_path / "kinds.csv", "kind\ntall\nwide\ntall\n"))
    assert found(dataset, "ratio") == {"0.5": [0, 2], "2": [1]}
    assert found(dataset, "size") == {"256": [0], "64": [1, 2]}
    assert found(dataset, "kind") == {"tall": [0, 2], "wide": [1]}
    assert found(dataset, "z") == {"4x2": [0, 1, 2]}


def test_a_joined_column_can_stand_for_the_shape(tmp_path):
    table = written(tmp_path / "lengths.csv", "\n".join(["length", *(str(i % 5) for i in range(60))]))
    batches = list(LatentLoader(opened(VARLEN, fields=["text", "label"], join=table), batch_size=6, bucket_by="length"))
    assert len(batches) == 10
    for batch in batches:
        assert batch["text"].shape == (6, int(batch["label"][0]) % 5, 6)


def test_buckets_are_found_once_per_node_and_workers_get_no_copy(tmp_path):
    sizes = np.random.default_rng(0).integers(0, 7, 30_000)
    source = Source(stacked(tmp_path / "data", size=sizes), cache_dir=tmp_path / "cache")
    files = []
    for _ in range(2):
        assert found(opened(source), "size") == {str(n): np.flatnonzero(sizes == n).tolist() for n in range(7)}
        files.append(cached(tmp_path / "cache"))
    assert len(files[0]) == 1
    assert files[0] == files[1]
    assert len(pickle.dumps(LatentLoader(opened(source), batch_size=2, bucket_by="size"))) < 30_000


def test_the_two_sides_of_a_split_have_buckets_of_their_own(tmp_path):
    folder = stacked(tmp_path, size=np.arange(10_000) % 7)
    data = LatentDataModule(folder, val_fraction=0.5, batch_size=1000, bucket_by="size", drop_last=False, metadata=True)
    batches = [*data.train_dataloader(), *data.val_dataloader()]
    assert all(len(batch["size"].unique()) == 1 for batch in batches)
    assert sorted(torch.cat([batch["_row"] for batch in batches]).tolist()) == list(range(10_000))


def test_millions_of_rows_are_sorted_into_large_and_small_buckets(tmp_path):
    sizes = np.zeros(4_300_000, np.uint8)
    sizes[[7, 4_250_000]] = 2
    sizes[[4_200_000, 9]] = 1
    dataset = opened(stacked(tmp_path, size=sizes))
    loader = LatentLoader(dataset, batch_size=1_000_000, bucket_by="size", mode="eval", metadata=True)
    assert np.array_equal(torch.cat([batch["_row"] for batch in loader]), np.argsort(sizes, kind="stable"))


def test_a_shape_that_the_format_fixes_needs_no_scan(tmp_path):
    assert found(opened(FIXTURES / "mds_ndarray", cache_dir=tmp_path), "features") == {"1x4x4x4": list(range(60))}
    assert not list(tmp_path.glob("**/buckets/*"))


@pytest.mark.filterwarnings("error::lightning_latents.LatentsWarning")
@pytest.mark.parametrize("dtype", [torch.int32, torch.float32])
def test_a_list_of_sizes_does_not_pass_for_a_shape_and_the_advice_works(tmp_path, dtype):
    sizes = [(2, 4), (4, 2), (3, 3)] * 8
    with LatentWriter(tmp_path / "data") as writer:
        writer.write({"z": [torch.zeros(size) for size in sizes], "size": torch.tensor(sizes, dtype=dtype)})
    table = written(tmp_path / "names.csv", "\n".join(["name", *(f"{height}x{width}" for height, width in sizes)]))
    source = Source(tmp_path / "data", join=table)
    with pytest.warns(LatentsWarning, match="there is one bucket.* bucket_by='z'") as warned:
        LatentDataModule(source, val_fraction=0.25, batch_size=4, bucket_by="size").setup()
    assert len(warned) == 1
    for name in ("z", "name"):
        for batch in LatentLoader(opened(source), batch_size=4, bucket_by=name):
            assert batch["size"].tolist() == [list(batch["z"].shape[1:])] * 4


def test_raw_bytes_can_be_buckets_once_their_dtype_is_declared():
    dataset = opened(FIXTURES / "mds_bytes", fields={"latents_512": Field(dtype="float16")})
    assert found(dataset, "latents_512")["0"] == list(range(3, 60, 7))


def test_what_cannot_be_a_bucket_is_refused(tmp_path):
    folder = stacked(tmp_path, id=np.arange(10_001), a=np.zeros(10_001), b=np.ones(10_001))
    for dataset, name, message in [
        (opened(VARLEN), "latnet", "Did you mean 'latent'"),
        (opened(FIXTURES / "mds_bytes"), "image_latents", r"raw bytes with Field\(dtype=\)"),
        (opened(folder), "id", "over 10,000 buckets"),
        (opened(folder, fields={"x": Choice(["a", "b"])}), "x", "depend on the draw"),
    ]:
        with pytest.raises(LatentsError, match=message):
            LatentLoader(dataset, batch_size=2, bucket_by=name)
