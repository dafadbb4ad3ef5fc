import pickle

import numpy as np
import pytest
import torch

from lightning_latents import Choice, Field, LatentDataset, LatentLoader, LatentsError, Source
from lightning_latents.dataset import buckets
from lightning_latents.dataset.dataset import hold_out
from tests.dataset.helpers import FIXTURES, opened, ramp, stacked, written

VARLEN = FIXTURES / "litdata_varlen"


def found(dataset, name):
    rows = buckets.find_buckets(dataset._readers[0], name).rows
    return {label: selection.rows(np.arange(selection.count)).tolist() for label, selection in rows.items()}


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


def test_buckets_are_found_once_per_node_and_workers_get_no_copy(tmp_path, monkeypatch):
    sizes = np.random.default_rng(0).integers(0, 7, 30_000)
    folder, scans, write = stacked(tmp_path, size=sizes), [], buckets._write_buckets
    monkeypatch.setattr(buckets, "_write_buckets", lambda *arguments: scans.append(1) or write(*arguments))
    for _ in range(2):
        assert found(opened(folder), "size") == {str(n): np.flatnonzero(sizes == n).tolist() for n in range(7)}
    assert len(scans) == 1
    assert len(pickle.dumps(buckets.find_buckets(opened(folder)._readers[0], "size"))) < 5000

    # The two sides of a split have lists of their own.
    sides = [found(side, "size")["3"] for side in hold_out(opened(folder), 0.5, 0)]
    assert sorted(sides[0] + sides[1]) == np.flatnonzero(sizes == 3).tolist()


def test_a_shape_that_the_format_fixes_needs_no_scan(monkeypatch):
    monkeypatch.delattr(buckets, "_write_buckets")
    assert found(opened(FIXTURES / "mds_ndarray"), "features") == {"1x4x4x4": list(range(60))}


def test_what_cannot_be_a_bucket_is_refused(tmp_path):
    folder = stacked(tmp_path, id=np.arange(10_001), a=np.zeros(10_001), b=np.ones(10_001))
    for dataset, name, message in [
        (opened(VARLEN), "latnet", "Did you mean 'latent'"),
        (opened(FIXTURES / "mds_bytes"), "image_latents", "Declare its dtype="),
        (opened(folder), "id", "over 10,000 buckets"),
        (opened(folder, fields={"x": Choice(["a", "b"])}), "x", "depend on the draw"),
    ]:
        with pytest.raises(LatentsError, match=message):
            LatentLoader(dataset, batch_size=2, bucket_by=name)
