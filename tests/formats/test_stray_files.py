"""Files that are not the data, and data that is not all there, are noticed. The advice then gives the saved rows."""

import json
import os
import re
import shutil

import numpy as np
import pytest

from lightning_latents import LatentsError
from tests.formats.arrays_support import column, encode, latents, numbers, opened, refused, write, write_one

pytestmark = pytest.mark.filterwarnings("error::lightning_latents.LatentsWarning")

ROWS = list(range(6))


def content(name, rows):
    """A shard with these rows, in the format of its name."""
    if name.endswith(".npy"):
        return latents(rows)
    if name.endswith((".parquet", ".pq", ".arrow")):
        return encode(name.replace(".pq", ".parquet"), {"x": list(rows)})
    if name.endswith((".tar", ".gz")):
        return {f"{row}.npy": latents([row]) for row in rows}
    return {"x": latents(rows)}


def save(folder, name, count=3):
    """`ROWS` in `count` shards. Returns their paths."""
    parts = np.array_split(ROWS, count)
    return [write_one(folder, name.format(i=i, n=count), content(name, rows.tolist())) for i, rows in enumerate(parts)]


def save_rows(folder, name="{i}.npy"):
    return write(folder, {name.format(i=i, c=i // 3): latents([i]) for i in ROWS})


def warned(path, message, **options):
    _, messages = opened(path, **options)
    assert len(messages) == 1 and re.search(message, messages[0]), messages


@pytest.mark.parametrize("name", ["train-{i:05}-of-{n:05}.parquet", "shard_{i}_of_{n}.npz", "a/data-{i}-of-{n}.tar"])
def test_shards_of_two_saves_are_refused_in_a_folder_and_in_a_glob(name, tmp_path):
    save(tmp_path, name, 3)
    newer = save(tmp_path, name, 2)
    for path in (tmp_path, tmp_path / "**/*.*"):
        refused(path, "different saves.*promise 2, 3 shards|different saves.*promise 3, 2 shards")
    assert numbers(newer) == ROWS


@pytest.mark.parametrize(
    ("stray", "message"),
    [
        ("train-00003-of-00003-0123456789abcdef.parquet", "holds 4 shards.*there are 3. Remove"),
        ("train-00001-of-00003-fedcba9876543210.parquet", "one shard of two saves"),
    ],
)
def test_more_shards_than_the_names_promise_are_refused(stray, message, tmp_path):
    shards = save(tmp_path, "train-{i:05}-of-{n:05}-0123456789abcdef.parquet")
    write_one(tmp_path, stray, {"x": [9]})
    refused(tmp_path, message)
    assert numbers(shards) == ROWS


@pytest.mark.parametrize(
    "name", ["data-{i}-of-{n}.parquet", "shard_{i}.npy", "shard{i}_of_{n}.npy", "rank{i}/0.arrow", "a=1/{i}.arrow"]
)
def test_a_missing_shard_is_noticed_and_a_glob_reads_the_rest(name, tmp_path):
    save(tmp_path, name)[1].unlink()
    if "{n}" in name:
        refused(tmp_path, "holds 2 shards.*there are 3. Restore.*glob")
    else:
        warned(tmp_path, "no shard between.*glob")
    assert numbers(tmp_path / "**/*.*") == [0, 1, 4, 5]


@pytest.mark.parametrize(
    "names",
    [
        ["shard_0000.npz", "shard_2000.npz", "shard_4000.npz"],
        ["rank0_shard0.npz", "rank0_shard2.npz", "rank1_shard1.npz"],
        ["de/x-0-of-1.parquet", "en/x-0-of-2.parquet", "en/x-1-of-2.parquet"],
        ["label=1/part-0.parquet", "label=2/part-0.parquet", "label=4/part-0.parquet"],
        ["trainA/0.parquet", "trainB/0.parquet", "trainB/1.parquet"],
        ["a.parquet", "b.parquet", "c.parquet"],
        ["old/0.parquet", "young/0.parquet", "young/1.parquet"],
        ["x (1).parquet", "x (2).parquet", "x (3).parquet"],
    ],
)
def test_whole_saves_with_unusual_names_are_read_without_a_word(names, tmp_path):
    write(tmp_path, {name: content(name, [2 * i, 2 * i + 1]) for i, name in enumerate(names)})
    assert numbers(tmp_path) == ROWS


def test_the_tail_of_an_earlier_and_longer_save_is_noticed(tmp_path):
    for i in range(5):
        os.utime(write_one(tmp_path, f"shard_{i}.npy", latents([9] * 4)), (1000, 1000))
    write(tmp_path, {"shard_0.npy": latents(range(4)), "shard_1.npy": latents([4, 5])})
    warned(tmp_path, "'shard_1.npy' is short.*from 'shard_2.npy' on are older")
    assert numbers([tmp_path / "shard_0.npy", tmp_path / "shard_1.npy"]) == ROWS


def test_a_number_with_two_paddings_is_noticed(tmp_path):
    save(tmp_path, "{i}.parquet")
    save(tmp_path, "{i:03}.parquet")
    warned(tmp_path, "'000.parquet' have the same number|'0.parquet' .* have the same number")


INDEXES = {
    "state.json": ("part{i}.arrow", lambda names: {"_data_files": [{"filename": name} for name in names]}),
    "x.safetensors.index.json": ("shard{i}.safetensors", lambda names: {"weight_map": {name: name for name in names}}),
}


@pytest.mark.parametrize("inner", ["", "deep/er"])
@pytest.mark.parametrize("index", INDEXES)
def test_an_index_must_list_the_shards_that_are_there(index, inner, tmp_path):
    name, listing = INDEXES[index]
    shards = save(tmp_path / inner, name)
    names = [shard.name for shard in shards]
    write_one(tmp_path / inner, index, json.dumps(listing(names)))
    assert numbers(tmp_path) == ROWS
    write_one(tmp_path / inner, index, json.dumps(listing(names[:2])))
    refused(tmp_path, f"{names[2]}', but .* lists only")
    assert numbers(shards[:2]) == ROWS[:4]
    write_one(tmp_path / inner, index, json.dumps(listing([*names, name.format(i=3)])))
    refused(tmp_path, f"lists .*{name.format(i=3)}', which the folder lacks")


@pytest.mark.parametrize("text", ["", "[1]", "7", '{"step": 3}', '{"_data_files": [{"filename": "a.other"}]}'])
def test_a_state_json_of_another_program_is_passed_over(text, tmp_path):
    save(tmp_path, "{i}.parquet")
    assert numbers(write(tmp_path, {"state.json": text})) == ROWS


@pytest.mark.parametrize(
    ("link", "path"),
    [
        ("c2", ""),
        ("c1/deep/er", ""),
        ("v1.0", ""),
        ("c2", "*/*.npy"),
        ("c1/deep", "**/*.npy"),
        ("c2", "c2"),
        ("c2", "c2/*.npy"),
    ],
)
def test_a_link_to_a_folder_that_is_not_there_is_refused(link, path, tmp_path):
    link = save_rows(tmp_path, "c{c}/{i}.npy") / link
    link.parent.mkdir(exist_ok=True)
    link.symlink_to("/no/such/disk")
    refused(tmp_path / path, f"{link} is a link to /no/such/disk")
    link.unlink()
    assert numbers(tmp_path) == ROWS


def test_a_disk_that_goes_away_is_noticed_although_the_listing_is_remembered(tmp_path):
    folder = save_rows(tmp_path / "data", "c{c}/{i}.npy")
    (folder / "c1").rename(tmp_path / "disk")
    (folder / "c1").symlink_to(tmp_path / "disk")
    for _ in range(20):
        assert numbers(folder) == ROWS
    shutil.rmtree(tmp_path / "disk")
    refused(folder, "c1 is a link to")


@pytest.mark.parametrize("path", ["", "*.npy"])
def test_a_broken_link_to_a_shard_is_refused_and_one_to_a_note_is_not(path, tmp_path):
    save(tmp_path, "shard{i}.npy")
    (tmp_path / "README.md").symlink_to("gone")
    assert numbers(tmp_path / path) == ROWS
    (tmp_path / "shard3.npy").symlink_to("gone")
    refused(tmp_path / path, r"'shard3\.npy' is missing.* is a link to gone")


@pytest.mark.parametrize(("link", "target"), [("latest", "v1"), ("v1/3.parquet", "0.parquet")])
@pytest.mark.parametrize("path", ["", "*/*.parquet"])
def test_a_link_that_would_read_a_shard_twice_is_refused(link, target, path, tmp_path):
    shards = save(tmp_path, "v1/{i}.parquet")
    (tmp_path / link).symlink_to(target)
    refused(tmp_path / path, "links to one file, so the same 2 rows would come twice")
    assert numbers(shards) == ROWS


def test_links_that_may_be_meant_are_read_with_a_warning(tmp_path):
    (save_rows(tmp_path / "rows", "c{c}/{i}.npy") / "c2").symlink_to("c0")
    warned(tmp_path / "rows", "'c0/.*' and 'c2/.*links to one file")
    shards = save(tmp_path / "hard", "shard{i}.npy")
    os.link(shards[0], tmp_path / "hard/shard3.npy")
    warned(tmp_path / "hard", "links to one file")
    assert numbers([*shards, tmp_path / "hard/shard3.npy"]) == [*ROWS, 0, 1]


COPIES = ["1 (1).{}", "1 copy.{}", "1 copy 2.{}", "1 - Copy.{}", "Copy of 1.{}", "1.bak.{}", "1_old.{}", "backup/1.{}"]


@pytest.mark.parametrize("copy", [*COPIES, "1-checkpoint.{}", "1 (conflicted copy 2024).{}", "1.{0}.tmp.{0}"])
def test_a_copy_is_refused_among_shards_and_warned_of_among_rows(copy, tmp_path):
    shards = save(tmp_path / "shards", "{i}.parquet")
    write_one(tmp_path / "shards", copy.format("parquet"), shards[1].read_bytes())
    for path in ("shards", "shards/**/*.parquet"):
        refused(tmp_path / path, "looks like a copy of '1.parquet', so the same 2 rows would come twice")
    assert numbers(shards) == ROWS

    write_one(save_rows(tmp_path / "rows"), copy.format("npy"), latents([1]))
    for _ in range(2):
        warned(tmp_path / "rows", "looks like a copy of '1.npy'", layout="samples")


def test_an_older_version_of_a_shard_is_warned_of(tmp_path):
    save(tmp_path, "shard{i}.npz")
    warned(write(tmp_path, {"shard1.bak.npz": {"x": latents([9])}}), "'shard1.bak.npz'.* copy of 'shard1.npz'")


def test_different_rows_and_fields_with_the_names_of_copies_are_data(tmp_path):
    write_one(save_rows(tmp_path / "rows"), "5 (1).npy", latents([6]))
    assert sorted(numbers(tmp_path / "rows", layout="samples")) == [*ROWS, 6]
    write(tmp_path / "fields", {"logits.npy": latents([0, 1]), "logits_old.npy": latents([2, 3])})
    assert len(column(tmp_path / "fields", "logits_old")) == 2


def test_jupyters_checkpoints_are_passed_over(tmp_path):
    save(tmp_path, "{i}.parquet")
    save(tmp_path / ".ipynb_checkpoints", "{i}-checkpoint.parquet")
    assert numbers(tmp_path) == numbers(tmp_path / "**/*.parquet") == ROWS


@pytest.mark.parametrize("extension", ["parquet", "safetensors", "tar"])
def test_a_merged_file_beside_its_shards_is_warned_of(extension, tmp_path):
    shards = save(tmp_path, f"shard{{i}}.{extension}")
    write_one(tmp_path, f"all_6k.{extension}", content(f".{extension}", ROWS))
    for path in (tmp_path, tmp_path / "*"):
        _, messages = opened(path)
        assert "has as many rows as all the other files" in messages[-1]
    assert numbers(shards) == numbers(tmp_path / "shard*") == ROWS


def test_a_stranger_beside_a_series_is_warned_of(tmp_path):
    save(tmp_path / "shards", "{i}.parquet")
    warned(write(tmp_path / "shards", {"sample.parquet": {"x": [0]}}), "'sample.parquet' beside 3 files")
    warned(write(save_rows(tmp_path / "rows"), {"mean.npy": latents([9])}), "'mean.npy' beside 6", layout="samples")


@pytest.mark.parametrize("folder", ["_temporary/0", "_delta_log"])
def test_the_work_folder_of_a_table_writer_is_warned_of(folder, tmp_path):
    save(tmp_path, "part-{i}.parquet")
    warned(write(tmp_path, {f"{folder}/0.json": "{}"}), "no longer part of the data")


def test_the_same_shards_in_two_formats_are_not_both_read(tmp_path):
    for first, second in [("parquet", "arrow"), ("npy", "safetensors"), ("parquet", "pq"), ("tar", "tar.gz")]:
        folder = tmp_path / second
        save(folder, f"shard{{i}}.{first}")
        save(folder, f"shard{{i}}.{second}")
        try:
            dataset, messages = opened(folder)
            assert len(dataset) == 6 or "looks like a copy" in messages[0]
        except LatentsError as error:
            assert re.search("several formats|looks like a copy", str(error))
        assert numbers(folder / f"*.{first}") == ROWS


def test_statistics_that_are_read_in_place_of_the_data_are_warned_of(tmp_path):
    write(tmp_path, {"latents.npy": latents(ROWS), "stats_v2.npz": {"mean": np.zeros(2)}})
    warned(tmp_path, "the larger 'latents.npy' is passed over")


@pytest.mark.parametrize("layout", [None, "stacked"])
@pytest.mark.parametrize("squeezed", ["x", "y"])
@pytest.mark.parametrize("shard", [0, 2])
def test_a_shard_that_has_lost_its_first_axis_is_refused(shard, squeezed, layout, tmp_path):
    for i in range(3):
        rows = [i] if i == shard else [i, i]
        arrays = {"x": latents(rows), "y": np.array(rows)}
        if i == shard:
            arrays[squeezed] = arrays[squeezed][0]
        write_one(tmp_path, f"shard{i}.npz", arrays)
    refused(tmp_path, f"'{squeezed}' has the shape .* in .*shard{shard}.npz.*no first axis", layout=layout)


def test_shards_of_other_ranks_are_read_with_a_warning_that_layout_silences(tmp_path):
    write(tmp_path, {"shard0.npy": latents([0, 1], (4, 8, 8)), "shard1.npy": latents([2], (4, 3, 8, 8))})
    warned(tmp_path, 'read as 2 rows.*layout="stacked"')
    assert [opened(tmp_path, layout="stacked")[0][i][tmp_path.name].ndim for i in range(3)] == [3, 3, 4]


@pytest.mark.parametrize(("name", "braces"), [("shard-{i:03}.tar", "{000..001}"), ("shard-{i}.tar", "{0..1}")])
def test_a_brace_range_is_the_list_that_it_stands_for(name, braces, tmp_path):
    shards = save(tmp_path, name)
    assert numbers(tmp_path / f"shard-{braces}.tar") == numbers(shards[:2]) == ROWS[:4]
    refused(tmp_path / "shard-{0,1}.tar", "Braces are not expanded")


@pytest.mark.parametrize("name", ["img.00{i}.npy", "score_{c}.{i}5.npy", "photo{i}.{kind}.npy"])
def test_dots_in_the_names_of_a_tars_rows_get_advice_that_works(name, tmp_path):
    files = {name.format(i=i, c=i // 3, kind=["JPEG", "png"][i % 2]): latents([i]) for i in ROWS}
    refused(write_one(tmp_path, "a.tar", files), 'first dot.*unpack it and give the folder with layout="samples"')
    assert numbers(write(tmp_path / "unpacked", files), layout="samples") == ROWS
    without_dots = {name.replace(".", "_", 1): array for name, array in files.items()}
    assert numbers(write_one(tmp_path, "b.tar", without_dots)) == ROWS


@pytest.mark.parametrize(("name", "count"), [("{i}-of-{n}", 1), ("{i}-of-{n}", 2), ("{i}", 2)])
def test_a_short_series_beside_a_longer_one_is_no_stranger(name, count, tmp_path):
    save(tmp_path, f"en-{name}.parquet")
    write(tmp_path, {f"fr-{name}.parquet".format(i=i, n=count): {"x": [6 + i]} for i in range(count)})
    assert numbers(tmp_path) == list(range(6 + count))


@pytest.mark.parametrize("splits", [("trainset", "testset"), ("trainA", "testA"), ("train", "holdout"), ("trn", "tst")])
@pytest.mark.parametrize(("name", "layout"), [("{i}.parquet", None), ("{i}.npy", "samples")])
def test_other_spellings_of_splits_are_warned_of(splits, name, layout, tmp_path):
    for split in splits:
        save(tmp_path / split, name, 6)
    warned(tmp_path, "look like different splits. All are read", layout=layout)
    assert numbers(tmp_path / splits[0], layout=layout) == ROWS


def test_classes_that_are_named_like_splits_are_data(tmp_path):
    write(tmp_path, {f"{name}/0.npy": latents([i]) for i, name in enumerate(["cat", "test_tube", "train"])})
    assert numbers(tmp_path, layout="samples") == [0, 1, 2]


@pytest.mark.parametrize("last_is_named", [False, True])
@pytest.mark.parametrize(("start", "message"), [(15, "overlap"), (25, "leave a gap"), (20, None)])
def test_ranges_in_names_must_follow_each_other(start, message, last_is_named, tmp_path):
    for first in (0, 10, start):
        write_one(tmp_path, f"emb_{first}-{first + 10 - last_is_named}.parquet", {"x": [first] * 10})
    _, messages = opened(tmp_path)
    assert len(messages) == bool(message)
    assert all(re.search(f"'emb_10-.*' and 'emb_{start}-.*{message}", text) for text in messages)


def test_the_list_that_a_warning_advises_keeps_labels_and_captions(tmp_path):
    stems = ["0", "0 (1)", "1"]
    write(tmp_path, {f"a/{stem}.npy": latents([0]) for stem in stems} | {f"a/{stem}.txt": stem for stem in stems})
    write_one(tmp_path, "dataset.json", json.dumps({"labels": [[f"a/{stem}.npy", i] for i, stem in enumerate(stems)]}))
    warned(tmp_path, "give a list.*must include.*captions, and any dataset.json")
    dataset, messages = opened(list(tmp_path.rglob("*.*")))
    assert not messages
    assert sorted((int(row["label"]), row["txt"]) for row in dataset) == list(enumerate(stems))
