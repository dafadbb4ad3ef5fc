"""No folder opens with other rows than were saved in it, unless a message says so and tells how to get them."""

import json
import os
import re
import time
import warnings
from dataclasses import replace

import numpy as np
import pytest

from lightning_latents import Join, LatentDataModule, LatentDataset, LatentsError, LatentsWarning, Source
from tests.formats.arrays_support import latent, latents, opened, refused, write
from tests.formats.random_folders import random_plan

pytestmark = pytest.mark.filterwarnings("error::lightning_latents.LatentsWarning")


def assert_has_rows(dataset, plan):
    """Compares the count, and the values and shapes of some 40 rows."""
    saved = dict(plan.rows())
    assert len(dataset) == len(saved), plan
    for index in range(0, len(dataset), 1 + len(dataset) // 40):
        values = dataset[index].values()
        numbers = {int(element) for value in values for element in value.unique()}
        assert len(numbers) == 1, plan
        assert sorted(tuple(value.shape) for value in values) == saved.pop(numbers.pop()), plan


def renamed(plan):
    """The same rows, named as the messages advise."""
    if plan.layout == "samples":
        return replace(plan, bare_name="{stem}.{field}", stems=[str(file) for file in range(len(plan.stems))])
    return replace(plan, bare_name="{field}_{stem}", stems=[f"shard{file}" for file in range(len(plan.stems))])


@pytest.mark.parametrize("first_seed", range(0, 300, 25))
def test_other_rows_never_come_without_a_message_whose_advice_gives_the_saved_rows(first_seed, tmp_path):
    for seed in range(first_seed, first_seed + 25):
        plan = random_plan(seed)
        folder = plan.write(tmp_path / str(seed))
        with warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("always")
            try:
                dataset, errors = LatentDataset(folder), []
            except LatentsError as error:
                dataset, errors = None, [str(error)]
        assert len(warned) <= 1, plan
        message = " ".join([*errors, *(str(warning.message) for warning in warned)])
        if not message:
            assert_has_rows(dataset, plan)
            continue

        if plan.needs_other_names():
            assert ("7.latent.npy" if plan.layout == "samples" else "latent_shard0.npy") in message, plan
            folder = renamed(plan).write(tmp_path / f"{seed}-renamed")
        else:
            assert f'layout="{plan.layout}"' in message, plan
        assert_has_rows(LatentDataset(Source(folder, layout=plan.layout)), plan)


def zeros(*shape, dtype="float16"):
    return np.zeros(shape, dtype)


def many(count, name, content):
    return {name.format(i=i): content(i) if callable(content) else content for i in range(count)}


def classes(extension, content):
    return {f"n0{i % 3}/img_{i}.JPEG.{extension}": content for i in range(9)}


PROVEN = {
    "fast-DiT": (many(9, "{i}.npy", zeros(1, 4, 8, 8)), 9),
    "batches of one": (many(9, "batch_{i}.npy", zeros(1, 4, 8, 8)), 9),
    "sd-scripts": (many(9, "{i}.npz", {"latents": zeros(4, 8, 8), "original_size": np.array([64, 64])}), 9),
    "PixArt's text": (many(9, "{i}.npz", {"feature": zeros(1, 9, 8), "mask": zeros(1, 9)}), 9),
    "a label for each file": (
        many(9, "{i}.npy", zeros(8, 8, 8))
        | {"dataset.json": json.dumps({"labels": [[f"{i}.npy", i] for i in range(9)]})},
        9,
    ),
    "LightningDiT": (many(2, "latents_rank00_shard00{i}.safetensors", {"latents": zeros(5, 4, 8, 8)}), 10),
    "counted shards": (many(2, "data-{i}-of-2.npy", zeros(5, 4)), 10),
    "latents beside labels": (
        many(2, "latents/shard_{i}.npy", zeros(5, 4))
        | many(2, "flipped/shard_{i}.npy", zeros(5, 4))
        | many(2, "labels/shard_{i}.npy", np.arange(5)),
        10,
    ),
    "shards of many ranks": (many(9, "t5_rank{i}_shard0.npy", zeros(5, 4)), 45),
    "a lone array": ({"x.npy": zeros(4, 8, 8)}, 4),
    "a file per field": ({"x.npy": zeros(5, 4), "y.npy": np.arange(5)}, 5),
    "a lone npz of fields": ({"a.npz": {"x": zeros(5, 4), "y": np.arange(5)}}, 5),
    "a lone npz of uneven rows": ({"a.npz": many(9, "item_{i}", lambda i: zeros(2 + i, 4))}, 9),
}
LIKELY = {
    "image latents": (many(9, "{i}.npy", zeros(4, 8, 8)), "samples", 9),
    "vectors": (many(9, "{i}.npy", zeros(768)), "samples", 9),
    "hashes for names": ({f"{name}.npy": zeros(7, 5) for name in "abcdefghijklmnopqrstu"}, "samples", 21),
    "MAR": (classes("npz", {"moments": zeros(32, 4, 4), "moments_flip": zeros(32, 4, 4)}), "samples", 9),
    "class folders": (classes("npy", zeros(7, 5)), "samples", 9),
    "folders with the same names": ({f"{f}/{n}.npy": zeros(1, 4) for f in "xy" for n in "abc"}, "samples", 6),
    "a label in each file": (many(9, "{i}.pt", {"x": zeros(7, 5), "label": 3}), "samples", 9),
    "states and their mean": (many(9, "{i}.npz", {"states": zeros(7, 5), "pooled": zeros(5)}), "samples", 9),
    "rows in folders of parts": (
        {f"part_{i % 2}/{n}.npz": {"x": zeros(7, 5)} for i, n in enumerate("abcd")},
        "samples",
        4,
    ),
    "a folder for each aspect": (
        many(4, "square/{i}.npy", zeros(4, 8, 8)) | many(4, "wide/{i}.npy", zeros(4, 6, 10)),
        "samples",
        8,
    ),
    "audio": (many(9, "{i}.npy", lambda i: zeros(64, 20 + i)), "samples", 9),
    "labels beside rows": (many(9, "{i}.npz", {"x": zeros(4, 4, 8, 8), "y": np.arange(4)}), "stacked", 36),
    "a crop box": (many(30, "{i}.npz", {"latent": zeros(4, 8, 8), "crop": np.arange(4)}), "stacked", 120),
    "a shorter last shard": (many(5, "emb_{i}.npy", lambda i: zeros(200 if i < 4 else 50, 4)), "stacked", 850),
    "ranks": (many(2, "rank{i}.npy", zeros(5, 4)), "stacked", 10),
    "folders of long ranks": (many(17, "rank_{i}/latents.npy", zeros(200, 4)), "stacked", 3400),
    "images that are called shards": (many(3, "shard_{i}.npy", zeros(4, 8, 8)), "stacked", 12),
    "rows from shards": (many(3, "shard0_row{i}.npy", zeros(7, 5)), "stacked", 21),
    "rows that end in their shard": (many(9, "row{i}_shard0.npy", zeros(7, 5)), "stacked", 63),
    "two like fields": ({"image.npy": zeros(5, 4), "text.npy": zeros(5, 6)}, "stacked", 5),
}
UNDECIDED = {
    "video latents": many(9, "clip_{i}.npy", zeros(16, 5, 8, 8)),
    "slides": many(9, "slide_{i}.pt", lambda i: zeros(200 + i * 7 % 5, 4)),
    "text encodings": many(9, "{i}.npy", zeros(77, 8)),
    "folders of 3 ranks": many(3, "rank_{i}/latents.npy", zeros(50, 4, 8, 8)),
    "folders of 17 ranks": many(17, "rank_{i}/latents.npy", zeros(50, 4, 8, 8)),
    "mixed aspects": {f"{name}.pt": zeros(16, 8 + i % 3, 10 - i % 3) for i, name in enumerate("abcdefghijkl")},
    "a lone npz of even rows": {"a.npz": many(9, "item_{i}", zeros(5, 4))},
}


@pytest.mark.parametrize("name", PROVEN)
def test_what_the_files_prove_is_read_without_a_word(name, tmp_path):
    files, rows = PROVEN[name]
    assert len(LatentDataset(write(tmp_path, files))) == rows


@pytest.mark.parametrize("name", LIKELY)
def test_what_is_only_likely_is_read_with_one_warning_that_layout_silences(name, tmp_path):
    files, layout, rows = LIKELY[name]
    dataset, (message,) = opened(write(tmp_path, files))
    assert f'layout="{layout}"' in message
    assert len(dataset) == len(LatentDataset(Source(tmp_path, layout=layout))) == rows


@pytest.mark.parametrize("name", UNDECIDED)
def test_where_the_hints_do_not_decide_the_error_offers_both_layouts(name, tmp_path):
    refused(write(tmp_path, UNDECIDED[name]), 'two ways.*layout="stacked".*layout="samples"')


def test_the_warning_gives_both_readings_also_when_the_listing_is_remembered(tmp_path):
    write(tmp_path, many(8, "emb_{i}.npy", zeros(32, 77, 64)))
    time.sleep(0.1)  # A folder that has only just changed is not remembered.
    both = r'"stacked" for rows of shape \(77, 64\) \(256 .*"samples" for 8 rows of shape \(32, 77, 64\)'
    for _ in range(3):
        with pytest.warns(LatentsWarning, match=both):
            assert len(LatentDataset(tmp_path)) == 8
    assert [len(LatentDataset(Source(tmp_path, layout=layout))) for layout in ("samples", "stacked")] == [8, 256]


def test_fields_can_settle_the_layout_or_put_it_in_doubt(tmp_path):
    two = write(tmp_path / "two", {"image.npy": zeros(5, 4), "text.npy": zeros(5, 6)})
    assert len(LatentDataset(Source(two, fields=["image"]))) == 5
    with_means = write(tmp_path / "means", many(9, "{i}.npz", {"x": zeros(50, 4), "mean": zeros(4)}))
    with pytest.warns(LatentsWarning, match="about 450"):
        LatentDataset(Source(with_means, fields=["x"]))
    assert len(LatentDataset(Source(with_means, fields=["x"], layout="stacked"))) == 450


@pytest.mark.parametrize(
    ("batch", "shared"),
    [
        ({"text": zeros(40, 77, 64)}, zeros(77, 64)),
        ({"text": zeros(16, 77, 64)}, zeros(77, 64)),
        ({"text": zeros(16, 77, 64)}, zeros(1, 77, 64)),
        ({"text": zeros(16, 77, 64), "y": np.arange(16)}, np.arange(10)),
        ({"x": zeros(50, 4)}, np.arange(10)),
    ],
    ids=["a null", "a null beside a short batch", "a null with a first axis", "labels", "classes"],
)
def test_batches_that_are_saved_with_an_array_of_another_length_get_advice_that_gives_their_rows(
    batch, shared, tmp_path
):
    dataset, (message,) = opened(write(tmp_path, many(9, "{i}.npz", {"shared": shared, **batch})))
    rows = 9 * len(next(iter(batch.values())))
    assert len(dataset) == 9
    assert f'layout="stacked" and fields={list(batch)}' in message and f"about {rows} along" in message
    assert len(LatentDataset(Source(tmp_path, layout="stacked", fields=list(batch)))) == rows


def test_series_of_different_shapes_are_warned_of_as_separate_rows(tmp_path):
    sets = {"square": zeros(50, 4, 8, 8), "wide": zeros(50, 4, 6, 10)}
    write(tmp_path, {f"{name}/shard_{i}.npy": array for name, array in sets.items() for i in range(2)})
    dataset, (message,) = opened(tmp_path)
    assert len(dataset) == 100 and "separate sets of rows" in message
    assert len(LatentDataset([Source(tmp_path / name, fields={"x": name}) for name in sets])) == 200


def test_twin_folders_are_joined_as_the_error_advises(tmp_path):
    write(tmp_path, many(9, "x/{i}.npy", lambda i: latents([i])) | many(9, "y/{i}.npy", lambda i: np.array([i])))
    refused(tmp_path, "join=")
    dataset = LatentDataset(Source(tmp_path / "x", layout="samples", join=tmp_path / "y"))
    assert [(int(row["x"].min()), int(row["y"])) for row in dataset] == [(i, i) for i in range(9)]


@pytest.mark.parametrize("shape", [(4, 8, 8), (7, 5)], ids=["likely", "undecided"])
def test_the_other_side_of_a_join_takes_the_layout_of_its_source_without_a_warning(shape, tmp_path):
    other = write(tmp_path / "other", many(8, "{i}.npy", lambda i: latent(100 * i, shape)))
    rows = write(tmp_path / "rows", many(8, "{i}.npy", zeros(1, 2)))
    assert LatentDataset(Source(rows, join=other))[3]["other"].tolist() == latent(300, shape).tolist()
    stacked = write(tmp_path / "stacked", {"x.npy": zeros(8 * shape[0], 2)})
    assert LatentDataset(Source(stacked, join=other))[shape[0]]["other"].tolist() == latent(100, shape)[0].tolist()


def test_an_error_from_the_other_side_of_a_join_says_that_it_has_no_such_setting(tmp_path):
    write(tmp_path, {"x.npy": zeros(5, 2), "other/shard0.npy": zeros(5), "other/part0.parquet": {"y": [1]}})
    refused(tmp_path / "x.npy", "neither layout nor format: give it a glob", join=Join(tmp_path / "other"))
    assert len(LatentDataset(Source(tmp_path / "x.npy", join=Join(tmp_path / "other/*.npy")))) == 5


def test_validation_data_is_warned_of_by_its_own_path_and_has_its_own_layout(tmp_path):
    for split in ("train", "val"):
        write(tmp_path / split, many(8, "{i}.npy", zeros(4, 8, 8)))
    train = Source(tmp_path / "train", layout="samples")
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        LatentDataModule(train, val=tmp_path / "val", batch_size=2).setup("fit")
    (message,) = [str(warning.message) for warning in warned if warning.category is LatentsWarning]
    assert message.startswith(os.fspath(tmp_path / "val")) and "In its Source" in message
    LatentDataModule(train, val=Source(tmp_path / "val", layout="samples"), batch_size=2).setup("fit")


def two_sets(name, sets):
    """Rows 0 to 11: two sets, each with two shards of three."""
    return {name.format(set=sets[i // 2], i=i % 2): latents(range(3 * i, 3 * i + 3)) for i in range(4)}


def rows_as_own_sources(folder, name, sets):
    sources = [Source(folder / name.format(set=set, i="*"), fields={"x": set}) for set in sets]
    return [int(row["x"].min()) for row in LatentDataset(sources)]


@pytest.mark.parametrize("name", ["{set}/shard_{i}.npy", "{set}_shard{i}.npy", "{set}/shard_{i}.pt"])
def test_like_series_are_read_as_fields_with_a_warning_that_they_may_be_more_rows(name, tmp_path):
    sets = ["coco", "laion"]
    dataset, (message,) = opened(write(tmp_path, two_sets(name, sets)))
    assert "6 rows with the fields 'coco', 'laion'" in message and "a source of its own" in message
    assert len(dataset) == len(LatentDataset(Source(tmp_path, layout="stacked"))) == 6
    assert len(LatentDataset(Source(tmp_path, fields=sets))) == 6
    assert rows_as_own_sources(tmp_path, name, sets) == list(range(12))


def test_splits_of_bare_arrays_get_advice_that_gives_all_their_rows(tmp_path):
    name, sets = "{set}/shard_{i}.npy", ["train", "val"]
    refused(write(tmp_path, two_sets(name, sets)), "different splits.*a source of its own")
    assert rows_as_own_sources(tmp_path, name, sets) == list(range(12))
    with pytest.warns(LatentsWarning, match="separate sets of rows"):
        LatentDataset(tmp_path / "*/*.npy")


@pytest.mark.parametrize("extension", ["npy", "parquet"])
@pytest.mark.parametrize(
    ("theirs", "message"),
    [
        ({0: 3, 1: 4}, "shard_1.npy starts at row 4, but .* at row 3"),
        ({1: 4, 2: 3}, "shard_1.npy starts at row 4, but .* at row 0"),
        ({0: 4, 1: 3}, None),
        ({0: 4, 4: 3}, None),
        ({0: 2, 1: 2, 2: 3}, None),
    ],
    ids=["other lengths", "other numbers", "twins", "named by their first rows", "cut in another way"],
)
def test_a_join_by_position_warns_of_shards_that_are_out_of_line(theirs, message, extension, tmp_path):
    ours = write(tmp_path / "x", {"shard_0.npy": zeros(4, 2), "shard_1.npy": zeros(3, 2)})
    for number, rows in theirs.items():
        content = np.arange(rows) if extension == "npy" else {"y": list(range(rows))}
        write(tmp_path / "y", {f"t5_shard_{number}.{extension}": content})
    dataset, messages = opened(ours, join=tmp_path / "y")
    assert len(messages) == bool(message)
    assert all(re.search(f"{message}.*key='_row'", text) for text in messages)
    assert len(dataset) == len(LatentDataset(Source(ours, join=Join(tmp_path / "y", key="_row")))) == 7
