"""`Buckets` and `Pad`, case by case."""

import re
import shutil
from collections import Counter
from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils.data import StackDataset

from lightning_latents import Buckets, Field, LatentDataset, LatentLoader, LatentsError, LatentWriter, Pad, Source
from lightning_latents.transforms import DropCondition, RandomCrop
from tests.dataset.helpers import stacked
from tests.support.clips import LONGEST, length_of, write_clips
from tests.support.data import flat, ids
from tests.support.ranks import launch
from tests.support.states import saved


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    return write_clips(tmp_path_factory.mktemp("clips"), range(240))


def loader_of(source, bucket_by, pad="longest", **settings):
    fields = {"id": None, "tokens": Field(pad=pad), "latent": None}
    dataset = LatentDataset(source if isinstance(source, list) else Source(source, fields=fields))
    size = {} if "global_batch_size" in settings else {"batch_size": 8}
    return LatentLoader(dataset, bucket_by=bucket_by, **size | settings)


def names(loader):
    return sorted({lane["bucket"] for lane in saved(loader)["lanes"]})


def test_one_field_has_the_order_and_the_state_of_its_plain_name(clips):
    plain = loader_of(clips, "latent")
    full = loader_of(clips, Buckets("latent"))
    assert ids(islice(plain, 5)) == ids(islice(full, 5))
    assert saved(plain) == saved(full)
    assert ids(plain) == ids(full)


@pytest.mark.parametrize(
    ("bucket_by", "expected"),
    [
        (Buckets("tokens", edges=np.array([8.0, 100.0])), ["100", "8"]),
        (Buckets("tokens", edges=4), ["12", "17", "21", "24"]),
        (Buckets("seconds", edges=[0.1, 0.25, float("inf")]), ["0.1", "0.25", "inf"]),
        (Buckets("latent", edges=[2, 4], axis=-1), ["2", "4"]),
        (["kind", "latent"], [f"{kind}/2x{size}" for kind in ("16%2F9", "square") for size in ("1x4", "3x4", "5x2")]),
    ],
    ids=str,
)
def test_the_names_that_checkpoints_hold_are_pinned(clips, bucket_by, expected):
    assert names(loader_of(clips, bucket_by)) == expected


def test_a_budget_is_for_a_batch_or_a_step_as_the_batch_size_is(clips):
    def sizes(buckets, **settings):
        loader = loader_of(clips, buckets, world_size=2, rank=0, **settings)
        return {(len(batch["id"]), batch["latent"][0].numel()) for batch in loader}

    assert sizes(Buckets("latent", budget=100), batch_size=10) == {(10, 8), (4, 24), (5, 20)}
    assert sizes(Buckets("latent", budget=200), global_batch_size=20) == {(10, 8), (4, 24), (5, 20)}
    assert sizes(Buckets("latent", budget=100, multiple=4, sizes={"2x1x4": 30})) == {(30, 8), (4, 24), (4, 20)}


def test_weights_count_rows_whatever_the_sizes(clips, tmp_path):
    other = write_clips(tmp_path, range(1000, 1100))
    sources = [Source(path, name=name, weight=1, fields=["id"]) for name, path in (("a", clips), ("b", other))]
    loader = loader_of(sources, Buckets("_source", sizes={"a": 40, "b": 4}), epoch_size=4000)
    batches = ids(loader)
    assert {(batch[0] < 1000, len(batch)) for batch in batches} == {(True, 40), (False, 4)}
    assert Counter(i < 1000 for i in flat(batches)) == {True: 2000, False: 2000}


def test_several_parts_in_a_step_serve_a_shape_that_is_rarer_than_the_ranks(tmp_path):
    dataset = LatentDataset(stacked(tmp_path, id=range(132), size=[512] * 4 + [256] * 128))

    def served(bucket_by):
        ranks = [LatentLoader(dataset, batch_size=1, rank=n, world_size=8, bucket_by=bucket_by) for n in range(8)]
        return flat(flat(map(ids, ranks)))

    with pytest.raises(LatentsError, match=r"512 \(4 rows\).*per_step"):
        served("size")
    assert set(served(Buckets("size", per_step=2))) >= {0, 1, 2, 3}


@pytest.mark.parametrize(
    ("wrong", "message", "mended"),
    [
        ({"edges": [8, 20]}, "measures 24, but the last of .* is 20. Add the edge 24", {"edges": [8, 20, 24]}),
        ({"edges": 2, "budget": 95}, "budget=95 .*Raise the budget to 96", {"edges": 2, "budget": 96}),
        (
            {"edges": [8, 24], "sizes": {24: 3}},
            "Bucket '24' has the size 3.*Raise its size to 4",
            {"edges": [8, 24], "sizes": {24: 4}},
        ),
        ({"edges": [8, 24], "sizes": {25: 4}}, "size for '25'.*'24'", {"edges": [8, 24], "sizes": {24: 4}}),
        ({"edges": 2, "sizes": {24: 4}}, re.escape("Give edges=[17, 24]"), {"edges": [17, 24], "sizes": {24: 4}}),
        ({"edges": 2, "per_step": 3}, "per_step=3.* there are 4", {"edges": 2, "per_step": 2}),
    ],
    ids=str,
)
def test_what_cannot_work_is_refused_before_the_first_batch_and_the_advice_works(clips, wrong, message, mended):
    cluster = {"global_batch_size": 16, "rank": 0, "world_size": 2, "accumulate": 2}
    with pytest.raises(LatentsError, match=message):
        len(loader_of(clips, Buckets("tokens", **wrong), **cluster))
    assert ids(loader_of(clips, Buckets("tokens", **mended), **cluster))


@pytest.mark.parametrize(
    ("bucket_by", "pad", "message"),
    [
        (Buckets("kind", edges=2), None, "have no length"),
        (Buckets("tokens", edges=2, axis=1), None, "along axis 1, but .* has shape"),
        (Buckets("token", edges=2), None, "names 'token'.*'tokens'"),
        (Buckets("kind", budget=100), None, "names no array"),
        ("latent", "bucket", "there are no ranges"),
        (None, "bucket", "there are no ranges"),
        (Buckets("seconds", edges=[0.25, 1]), "bucket", "the edge 0.25 of 'seconds' is not a length"),
    ],
    ids=str,
)
def test_what_has_no_length_or_no_range_is_refused(clips, bucket_by, pad, message):
    with pytest.raises(LatentsError, match=message):
        loader_of(clips, bucket_by, pad)


def test_datasets_of_ones_own_have_buckets_by_source_only():
    sources = [Source(StackDataset(id=range(rows)), name=name) for name, rows in (("few", 20), ("many", 40))]
    with pytest.raises(LatentsError, match='bucket_by="_source"'):
        loader_of(sources, "id")
    assert Counter(map(len, ids(loader_of(sources, Buckets("_source", sizes={"few": 5}))))) == {5: 4, 8: 5}


def test_a_value_of_nan_is_refused_with_its_row(tmp_path):
    dataset = LatentDataset(stacked(tmp_path, seconds=[1.0, 2.0, float("nan")]))
    with pytest.raises(LatentsError, match=r"row 2.*NaN"):
        LatentLoader(dataset, batch_size=1, bucket_by=Buckets("seconds", edges=2))


def test_chosen_edges_outlast_the_growth_of_the_data(clips, tmp_path):
    def loader(paths, **settings):
        sources = [Source(path, fields={"id": None, "tokens": Field(pad="bucket")}) for path in paths]
        return loader_of(sources, Buckets("tokens", edges=4), drop_last=False, **settings)

    first = loader([clips])
    seen = flat(ids(islice(first, 10)))
    grown = [clips, write_clips(tmp_path, range(1000, 1300), lambda i: 1 + i % 40)]
    fresh = saved(loader(grown))

    refusing = loader(grown)
    with pytest.raises(LatentsError, match="on_data_change"):
        refusing.load_state_dict(saved(first))
    assert saved(refusing) == fresh

    resumed = loader(grown, on_data_change="continue")
    resumed.load_state_dict(saved(first))
    assert saved(resumed)["edges"] == [*saved(first)["edges"], "40"] != fresh["edges"]
    batches = list(islice(resumed, 10))
    assert {batch["tokens"].shape[1] for batch in batches} <= {12, 17, 21, 24, 40}
    assert not set(seen) & set(flat(ids(batches)))

    again = loader(grown)
    again.load_state_dict(saved(resumed))
    assert ids(again) == ids(resumed)


def test_a_source_that_is_moved_and_renamed_keeps_its_order_and_its_size(clips, tmp_path):
    other = write_clips(tmp_path / "other", range(1000, 1100))

    def loader(path, name):
        sources = [Source(path, name=name, fields=["id"]), Source(other, fields=["id"])]
        return loader_of(sources, Buckets("_source", sizes={name: 20}))

    first = loader(clips, "old")
    ids(islice(first, 7))
    resumed = loader(shutil.copytree(clips, tmp_path / "moved"), "new")
    resumed.load_state_dict(saved(first))
    assert ids(resumed) == ids(first)


def test_a_resume_with_another_budget_loses_and_repeats_no_row(clips):
    first = loader_of(clips, Buckets("tokens", edges=4, budget=100), drop_last=False)
    seen = flat(ids(islice(first, 11)))
    resumed = loader_of(clips, Buckets("tokens", edges=4, budget=60), drop_last=False)
    resumed.load_state_dict(saved(first))
    assert sorted(seen + flat(ids(resumed))) == list(range(240))


def test_workers_carry_batches_of_very_different_bytes(tmp_path):
    lengths = [600_000 if i % 8 == 0 else 3 for i in range(32)]
    folder = write_clips(tmp_path, range(32), lengths.__getitem__)
    workers = {"num_workers": 1, "multiprocessing_context": "fork", "timeout": 60}
    batches = list(loader_of(folder, Buckets("tokens", sizes={"3": 2, "600000": 2}), **workers))
    assert sorted(flat(ids(batches))) == list(range(32))
    for batch in batches:
        assert (batch["tokens"] == batch["id"][:, None] + 1).all()


def check_on_a_rank(path):
    budget = 1000 + 10 * torch.distributed.get_rank()  # both give the same batches, since 8 rows are the most
    loader_of(path, Buckets("tokens", edges=4, budget=budget)).check_ranks()


@pytest.mark.slow
def test_ranks_with_different_budgets_are_refused(clips):
    for outcome in launch(check_on_a_rank, 2, clips, group=True):
        assert re.search(r"budget.*1000.*1010", outcome.error, re.DOTALL)


@pytest.mark.parametrize("transform", [None, lambda row: row], ids=["plain", "transformed"])
def test_padding_goes_to_a_multiple_or_to_the_bound_of_the_range(clips, transform):
    buckets = Buckets("tokens", edges=[5, 16, 32])
    for batch in loader_of(clips, buckets, Pad("longest", multiple=3), transform=transform):
        longest = max(map(length_of, batch["id"].tolist()))
        assert batch["tokens"].shape[1] in range(longest, longest + 3)
        assert batch["tokens"].shape[1] % 3 == 0
    to_bounds = loader_of(clips, buckets, "bucket", transform=transform)
    assert {batch["tokens"].shape[1] for batch in to_bounds} == {5, 16, 32}


def test_truncation_lets_rows_beyond_the_last_edge_in(clips):
    loader = loader_of(clips, Buckets("tokens", edges=[5, 16]), Pad("bucket", truncate=True), drop_last=False)
    lengths = {int(i): int(mask.sum()) for b in loader for i, mask in zip(b["id"], b["tokens_mask"], strict=True)}
    assert lengths == {i: min(length_of(i), 16) for i in range(240)}


def test_a_mask_has_its_own_name_also_for_the_transforms(clips):
    pad = Pad(LONGEST, mask="attention_mask")
    crop = RandomCrop("tokens", length=4)
    drop = DropCondition(["tokens", "attention_mask"], p=0.5, value=0)
    batch = next(iter(loader_of(clips, None, pad, batch_size=64, batch_transforms=[crop, drop])))
    assert set(batch) == {"id", "tokens", "attention_mask", "latent"}
    assert torch.equal(batch["attention_mask"], batch["tokens"] > 0)
    assert set(next(iter(loader_of(clips, None, Pad("longest", mask=False))))) == {"id", "tokens", "latent"}
    with pytest.raises(LatentsError, match="adds 'id', which is already a field"):
        loader_of(clips, None, Pad("longest", mask="id"))


def test_rows_that_differ_beyond_the_padded_axis_need_a_second_field(tmp_path):
    with LatentWriter(tmp_path) as writer:
        sides = [2 + 2 * (i % 2) for i in range(40)]
        writer.write(
            {"video": [torch.ones(1 + i % 7, side) for i, side in enumerate(sides)], "side": torch.tensor(sides)}
        )
    dataset = LatentDataset(Source(tmp_path, fields={"video": Field(pad="bucket")}))
    with pytest.raises(LatentsError, match="add a field that tells them apart"):
        LatentLoader(dataset, batch_size=2, bucket_by=Buckets("video", edges=[4, 8]))
    loader = LatentLoader(dataset, batch_size=2, bucket_by=Buckets(["side", "video"], edges=[4, 8]))
    assert {batch["video"].shape[1:] for batch in loader} == {(4, 2), (4, 4), (8, 2), (8, 4)}


@pytest.mark.parametrize("name", [1.78, "1.7799999713897705"])
def test_the_bucket_of_a_float32_is_found_by_the_number_as_it_is_written(tmp_path, name):
    with LatentWriter(tmp_path) as writer:
        writer.write({"aspect": torch.tensor([1.78, 0.5] * 8)})
    loader = LatentLoader(LatentDataset(tmp_path), batch_size=8, bucket_by=Buckets("aspect", sizes={name: 2}))
    assert Counter(len(batch["aspect"]) for batch in loader) == {8: 1, 2: 4}
