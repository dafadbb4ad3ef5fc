"""A folder with a file for each row."""

import json
import os
import pickle
import shutil
import time
import tracemalloc
import unicodedata

import numpy as np
import pytest

from lightning_latents import Field, LatentDataset, LatentsError, Source
from lightning_latents.formats.samples.folders import listing
from lightning_latents.formats.samples.folders import table as folder_module
from tests.formats.arrays_support import column, deflated_npz, encode, latent, numbers, refused, write, write_one
from tests.formats.indexed_support import LFS_POINTER, assert_same, fingerprint, read_all, read_shuffled

SAMPLES = {"layout": "samples"}


def numbered(folder, count=12, name="{}.npy"):
    return write(folder, {name.format(i): latent(i) for i in range(count)})


@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize("format", ["npz", "deflated", "safetensors", "pt"])
def test_each_array_of_a_file_is_a_field(format, is_large, tmp_path, monkeypatch):
    if is_large:
        monkeypatch.setattr(folder_module, "_LARGEST_WHOLE_READ", 0)
    rows = [{"x": latent(i), "y": latent(i, (1 + i % 3, 2), "int16"), "z": np.array(i)} for i in range(12)]
    for i, row in enumerate(rows):
        write(tmp_path, {f"{i}.npz": deflated_npz(row)} if format == "deflated" else {f"{i}.{format}": row})
    assert_same(read_shuffled(tmp_path), rows)


def test_a_bare_array_takes_the_folders_name_however_it_is_stored(tmp_path):
    stored = [
        latent(0),
        latent(1).astype(">f4"),
        np.asfortranarray(latent(2)),
        latent(3, (3, 3, 2)),
        latent(4, (2, 99, 99)),
    ]
    folder = write(tmp_path / "features", {f"{i}.npy": array for i, array in enumerate(stored)})
    assert_same(read_shuffled(folder, **SAMPLES), [{"features": latent(i, a.shape)} for i, a in enumerate(stored)])


def test_keys_are_relative_stems_in_natural_order(tmp_path):
    keys = ["2", "10", "B", "a2/x.JPEG", "a10/1", "b/007", "b/8", "b/c/1", "é"]
    write(tmp_path, {unicodedata.normalize("NFD", f"{key}.npy"): latent(i) for i, key in enumerate(keys)})
    assert column(tmp_path, "_key", **SAMPLES) == keys
    assert numbers(tmp_path, **SAMPLES) == list(range(9))
    assert numbers(tmp_path, rows=["b/8", "é"], **SAMPLES) == [6, 8]


def test_a_name_that_is_not_utf8_is_read(tmp_path):
    write(tmp_path, {os.fsdecode(name): latent(i) for i, name in enumerate([b"a.npy", b"caf\xe9.npy"])})
    assert numbers(tmp_path, **SAMPLES) == [0, 1]


def test_a_list_keeps_its_order_and_a_glob_chooses(tmp_path):
    numbered(tmp_path)
    assert numbers([tmp_path / f"{i}.npy" for i in (3, 11, 0)], **SAMPLES) == [3, 11, 0]
    assert numbers(tmp_path / "1*.npy", **SAMPLES) == [1, 10, 11]


def test_class_folders_are_numbered_as_in_torchvision(tmp_path):
    write(tmp_path, {f"{name}/{i}.npy": latent(i) for name in ("c2", "c10", "cat/deep") for i in range(3)})
    rows = read_all(tmp_path, fields={"name": "_folder", "label": "_folder_index"})
    assert [(row["name"], int(row["label"])) for row in rows[::3]] == [("c2", 1), ("c10", 0), ("cat", 2)]
    assert list(read_all(tmp_path)[0]) == [tmp_path.name]


def test_files_of_one_stem_are_one_row(tmp_path):
    for i in range(9):
        write(tmp_path, {f"{i}.latent.npy": latent(i), f"{i}.text.npy": latent(i, (5,)), f"{i}.cls": f"{i}\n"})
        write(tmp_path, {f"{i}.txt": f"\ufeffcafé {i}", f"{i}.json": json.dumps({"a": i}), f"{i}.jpg": b"\xff\xd8"})
    expected = [
        {"latent": latent(i), "text": latent(i, (5,)), "cls": i, "txt": f"café {i}", "json": {"a": i}} for i in range(9)
    ]
    assert_same(read_shuffled(tmp_path), expected)
    assert column(tmp_path, "jpg") == [b"\xff\xd8"] * 9


def test_a_file_that_some_rows_lack_is_read_on_request(tmp_path):
    write(numbered(tmp_path), {"3.txt": "three", "README.txt": "no row"})
    assert list(read_all(tmp_path)[0]) == [tmp_path.name]
    assert column(tmp_path, "txt", where="size(txt) > 0") == ["three"]


def test_dataset_json_gives_labels_by_name(tmp_path):
    numbered(tmp_path, name="00000/img-{}.npy")
    for first in (100, 2000):
        labels = [[f"00000\\img-{i}.npy", first + i] for i in reversed(range(12))]
        write_one(tmp_path, "dataset.json", "\ufeff" + json.dumps({"labels": labels}))
        assert column(tmp_path, "label") == list(range(first, first + 12))
    write_one(tmp_path, "dataset.json", json.dumps({"labels": labels[1:]}))
    refused(tmp_path, "no label for 1 of the 12 rows.*img-11")
    write_one(tmp_path, "dataset.json", '{"labels": null}')
    assert list(read_all(tmp_path)[0]) == [tmp_path.name]


def test_pickled_rows_are_read_only_on_request(tmp_path):
    write(tmp_path, {f"{i}.npy": np.array({"label": i}) for i in range(9)})
    refused(tmp_path, "allow_pickle")
    assert [row.item() for row in column(tmp_path, tmp_path.name, allow_pickle=True)] == [
        {"label": i} for i in range(9)
    ]


@pytest.mark.parametrize("row", [0, 7, 150])
@pytest.mark.parametrize(
    ("content", "message"),
    [
        (encode("x.npy", latent(0))[:-4], "truncated"),
        (b"", "empty"),
        (LFS_POINTER, "git lfs pull"),
        (latent(0, dtype="int32"), "int32"),
    ],
    ids=["cut", "empty", "pointer", "dtype"],
)
def test_a_bad_row_is_named_and_can_be_left_out(content, message, row, tmp_path):
    rows = [0, 7, 150, *range(200, 230)]
    write(tmp_path, {f"{i}.npy": content if i == row else latent(i) for i in rows})
    refused(tmp_path, rf"(?=.*/{row}\.npy).*{message}")
    assert numbers(tmp_path, exclude=[str(row)]) == [i for i in rows if i != row]


def test_a_link_that_leads_nowhere_can_be_left_out(tmp_path):
    (numbered(tmp_path) / "12.npy").symlink_to("gone")
    refused(tmp_path, r"Cannot read .*12\.npy")
    assert numbers(tmp_path, exclude=["12"]) == list(range(12))


def test_a_pipe_does_not_hang_the_reader(tmp_path):
    os.mkfifo(numbered(tmp_path) / "12.npy")
    refused(tmp_path, r"12\.npy")


def test_rows_that_disagree_on_their_fields_need_a_choice(tmp_path):
    write(tmp_path, {f"{i}.npz": {"x": latent(i)} | ({"mask": latent(i)} if i == 4 else {}) for i in range(9)})
    refused(tmp_path, r"4\.npz holds 'x', 'mask'.*fields=", **SAMPLES)
    assert numbers(tmp_path, fields=["x"], **SAMPLES) == list(range(9))


def test_a_missing_array_is_an_error_and_no_empty_tensor(tmp_path):
    write(tmp_path, {f"{i}.npz": {"x" if i != 7 else "other": latent(i, (1 + i % 2,))} for i in range(40)})
    refused(tmp_path, r"7\.npz", fields={"x": Field(pad="longest")}, **SAMPLES)
    assert len(read_all(tmp_path, fields=["x"], where="size(x) > 0", **SAMPLES)) == 39


def test_two_files_for_one_key_are_refused(tmp_path):
    refused(write(numbered(tmp_path), {"3.NPY": latent(3)}), "name the same row", **SAMPLES)


def test_a_file_that_is_rewritten_or_removed_while_open_is_not_misread(tmp_path):
    dataset = LatentDataset(numbered(tmp_path))
    write_one(tmp_path, "1.npy", latent(1, (3, 3, 2)))
    (tmp_path / "2.npy").unlink()
    with pytest.raises(LatentsError, match=r"1\.npy.*\(3, 3, 2\)"):
        dataset.__getitems__([0, 1])
    with pytest.raises(LatentsError, match=r"Cannot read .*2\.npy"):
        dataset[2]


def test_a_filter_notices_a_file_that_was_rewritten(tmp_path):
    write(tmp_path, {f"{i}.npz": {"x": latent(i), "score": np.array(i)} for i in range(9)})
    assert numbers(tmp_path, where="score > 6") == [7, 8]
    os.utime(write_one(tmp_path, "0.npz", {"x": latent(0), "score": np.array(9)}), (1, 1))
    assert numbers(tmp_path, where="score > 6") == [0, 7, 8]


def test_the_listing_is_remembered_until_a_folder_changes(tmp_path, monkeypatch):
    folder, listed, scandir = numbered(tmp_path / "data", name="a/b/{}.npy"), [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: listed.append(path) or scandir(path))
    monkeypatch.setattr(listing, "_is_fuse", lambda path: False)
    monkeypatch.setattr(listing, "_COARSE_TICK", listing._FINE_TICK)

    def check(expected):
        assert numbers(folder) == expected
        time.sleep(1.5 * listing._FINE_TICK / 1e9)
        assert numbers(folder) == expected
        listed.clear()
        assert numbers(folder) == expected
        assert listed == []

    check(list(range(12)))
    write_one(folder, "a/b/12.npy", latent(12))
    check(list(range(13)))
    (folder / "a/b/0.npy").unlink()
    check(list(range(1, 13)))
    (folder / "a/b/1.npy").rename(folder / "a/b/99.npy")
    check([*range(2, 13), 1])


def test_a_damaged_listing_is_named_and_a_deleted_one_made_again(tmp_path):
    folder, cache = numbered(tmp_path / "data"), tmp_path / "cache"
    time.sleep(1.5 * listing._FINE_TICK / 1e9)
    assert numbers(folder, cache_dir=cache) == list(range(12))
    os.truncate(entry := next(path for path in (cache / "listings").glob("[!.]*") if not path.suffix), 100)
    refused(folder, f"{entry.name} is damaged. Delete the cache folder", cache_dir=cache)
    shutil.rmtree(cache)
    assert numbers(folder, cache_dir=cache) == list(range(12))


def test_the_fingerprint_follows_names_and_content(tmp_path):
    seen = {fingerprint(numbered(tmp_path))}
    (tmp_path / "11.npy").rename(tmp_path / "12.npy")
    seen.add(fingerprint(tmp_path))
    seen.add(fingerprint(write(tmp_path, {"0.npy": latent(5)})))
    assert len(seen) == 3


def test_a_worker_holds_nothing_for_each_row(tmp_path):
    def cost(count, trial):
        folder = numbered(tmp_path / f"{count:04}-{trial}", 1)
        for i in range(1, count):
            os.link(folder / "0.npy", folder / f"{i}.npy")
        sent = pickle.dumps(LatentDataset(Source(folder)))
        tracemalloc.start()
        dataset = pickle.loads(sent)
        dataset[count - 1]
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return np.array([len(sent), peak])

    # The process's own tables grow now and then, whatever the row count, so one trial can be far too high.
    many, few = (np.min([cost(count, trial) for trial in range(3)], axis=0) for count in (4000, 400))
    assert (many - few < 3600).all()
