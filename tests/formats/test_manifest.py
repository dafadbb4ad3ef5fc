"""Reading our own format, and the promise that versions 1 and 2 stay readable."""

import json
import os
import pickle
import random
import shutil
from contextlib import suppress
from pathlib import Path

import pytest
import torch

from lightning_latents import LatentDataset, LatentsError, LatentWriter, Source
from lightning_latents.dataset.source import open_source
from lightning_latents.formats.latents.manifest import MANIFEST
from tests.writing.corpus import precompute, stored, undisturbed
from tests.writing.rows import batch_of, read_rows, rows_of, snapshot

# Written once by `write_version_1`. Users hold such folders, so these files never change.
VERSION_1 = Path(__file__).parent / "manifest_v1"
VERSION_2 = Path(__file__).parent / "manifest_v2"  # likewise, by `write_version_2`
PROVENANCE = {"encoder": "ramp", "revision": "1", "scale": 0.125}
SHARDS = [f"{row:012d}.latents.safetensors" for row in (0, 4, 8)]


def every_kind_of(ids):
    return batch_of(ids) | {
        "small": torch.tensor([[i, -i] for i in ids]).to(torch.float8_e4m3fn),
        "image": [torch.full((1 + i % 2, i % 3), i / 2, dtype=torch.float16) for i in ids],
        "blob": [bytes(range(i)) for i in ids],
        "meta": [{"id": i, "tags": ["é"] * (i % 2)} for i in ids],
    }


def write_version_1(path):
    with LatentWriter(path, provenance=PROVENANCE, shard_size=800) as writer:
        for ids in (range(4), range(4, 8), range(8, 11)):
            writer.write(every_kind_of(ids))
    return path


def write_version_2(path):
    """Rows are skipped within a shard, between two, and at the end. `text` holds lists of arrays."""
    precompute(path, 12, bucketed=False, provenance=PROVENANCE, shard_size=900)
    return path


ROWS = rows_of(every_kind_of(range(11)))


@pytest.fixture
def data(tmp_path):
    return shutil.copytree(VERSION_1, tmp_path / "data")


def edit(folder, change):
    manifest = json.loads((folder / MANIFEST).read_text())
    change(manifest)
    (folder / MANIFEST).write_text(json.dumps(manifest))
    return folder


def test_version_1_gives_its_rows_and_its_fingerprint(data):
    assert read_rows(Source(VERSION_1, expect=PROVENANCE)) == ROWS
    assert open_source(Source(VERSION_1)).fingerprint == open_source(Source(data)).fingerprint == "7839487a9b186b56"


def test_the_writer_still_writes_version_1(tmp_path):
    assert snapshot(write_version_1(tmp_path)) == snapshot(VERSION_1)


def test_version_2_gives_its_rows_and_their_inputs():
    assert stored(VERSION_2, expect=PROVENANCE) == undisturbed(12)
    assert LatentDataset(Source(VERSION_2, fields=["_input"]))[:]["_input"].tolist() == [0, 1, 2, 3, 4, 6, 8, 9, 10]
    assert open_source(Source(VERSION_2)).fingerprint == "5d57cd9355b3918e"


def test_the_writer_still_writes_version_2(tmp_path):
    assert snapshot(write_version_2(tmp_path)) == snapshot(VERSION_2)


@pytest.mark.parametrize(
    ("skipped", "message"),
    [([5, 11], "starts at row 8, not 7"), ([5, 8, 11], "at a skipped row"), ([5, 7, 12], "beyond"), ([5, 5], "twice")],
)
def test_a_list_of_skipped_rows_that_does_not_fit_the_shards_is_refused(tmp_path, skipped, message):
    entries = [{"input": row, "reason": ""} for row in skipped]
    with pytest.raises(LatentsError, match=f"is damaged: .*{message}"):
        read_rows(edit(shutil.copytree(VERSION_2, tmp_path / "data"), lambda found: found.update(skipped=entries)))


def test_any_changed_value_changes_the_fingerprint(tmp_path):
    def fingerprint(value):
        values = torch.zeros(100, 1000)
        values[37, 501] = value
        with LatentWriter(tmp_path, overwrite=True) as writer:
            writer.write({"z": values})
        return open_source(Source(tmp_path)).fingerprint

    assert fingerprint(0) == fingerprint(0) != fingerprint(1)


def test_the_manifest_or_some_shards_can_be_the_path():
    assert read_rows(VERSION_1 / MANIFEST) == read_rows(VERSION_1 / "*.safetensors") == ROWS
    assert read_rows(Source([VERSION_1 / SHARDS[2], VERSION_1 / SHARDS[0]])) == ROWS[8:] + ROWS[:4]


def test_a_dataset_survives_pickling():
    dataset = pickle.loads(pickle.dumps(LatentDataset(VERSION_1)))
    assert dataset[9]["meta"] == {"id": 9, "tags": ["é"]}


def test_keys_of_a_later_release_are_passed_over_but_not_its_version(data):
    def add_keys(manifest):
        for entry in (manifest, *manifest["fields"], *manifest["shards"]):
            entry["later"] = [1]

    assert read_rows(edit(data, add_keys)) == ROWS
    with pytest.raises(LatentsError, match=r"version 3.*up to 2.*Upgrade"):
        read_rows(edit(data, lambda manifest: manifest.update(version=3)))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_manifest_that_an_editor_saved_still_opens(data, encoding):
    (data / MANIFEST).write_text((VERSION_1 / MANIFEST).read_text(), encoding, newline="\r\n")
    assert read_rows(data) == ROWS


def swap_in_a_shard_of_other_values(folder):
    with LatentWriter(folder.parent / "other", shard_size=800) as writer:
        writer.write(every_kind_of(range(4)) | {"id": torch.arange(4) + 50})
    shutil.copy(folder.parent / "other" / SHARDS[0], folder)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: (data / MANIFEST).unlink(), f"has no {MANIFEST}"),
        (lambda data: os.truncate(data / MANIFEST, 500), f"{MANIFEST} is damaged"),
        (lambda data: (data / SHARDS[1]).unlink(), f"{SHARDS[1]}' is missing"),
        (lambda data: os.truncate(data / SHARDS[1], 900), f"{SHARDS[1]} has 900 bytes"),
        (swap_in_a_shard_of_other_values, f"{SHARDS[0]} is not the shard"),
        (lambda data: edit(data, lambda manifest: manifest["shards"].pop()), "counts 11 rows, but its shards hold 8"),
        (lambda data: edit(data, lambda manifest: manifest["shards"].reverse()), "starts at row 8, not 0"),
        (lambda data: edit(data, lambda manifest: manifest["shards"][0].update(file="../x")), "not a file name"),
        (lambda data: edit(data, lambda manifest: manifest["fields"][1].update(dtype="float16")), "is not the shard"),
    ],
)
def test_damage_is_named(data, damage, message):
    damage(data)
    with pytest.raises(LatentsError, match=message):
        read_rows(data)


def places_in(value):
    for key in list(value) if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places_in(value[key])


def test_a_changed_manifest_gives_an_error_or_the_same_rows(data):
    rng, original, refused = random.Random(0), (data / MANIFEST).read_bytes(), 0
    odd = [None, True, -1, 0, 1, 8, 2**40, 2**70, 0.5, "", "text", "\0", "\ud800", "..", "x" * 300, [], [None], {}]
    for trial in range(400):
        if trial % 2:
            content = bytearray(original)
            content[rng.randrange(len(content))] ^= 1 << rng.randrange(8)
        else:
            manifest = json.loads(original)
            owner, key = rng.choice(list(places_in(manifest)))
            if rng.random() < 0.2:
                del owner[key]
            else:
                owner[key] = rng.choice(odd)
            content = json.dumps(manifest).encode()
        (data / MANIFEST).write_bytes(content)
        try:
            assert read_rows(data) == ROWS, content
        except LatentsError:
            refused += 1
    assert refused > 300


def test_a_changed_header_is_always_refused(data):
    rng, original = random.Random(0), (data / SHARDS[1]).read_bytes()
    for _ in range(100):
        content = bytearray(original)
        content[rng.randrange(original.index(b"]}}") + 3)] ^= 1 << rng.randrange(8)
        (data / SHARDS[1]).write_bytes(content)
        with pytest.raises(LatentsError, match=SHARDS[1]):
            read_rows(data)


def test_changed_offsets_and_shapes_never_read_outside_their_field(data):
    rng, original = random.Random(0), (data / SHARDS[1]).read_bytes()
    shard = json.loads((data / MANIFEST).read_text())["shards"][1]
    tables = {name: places for name, places in shard["tensors"].items() if ":" in name}
    for _ in range(150):
        name, content = rng.choice(list(tables)), bytearray(original)
        content[shard["data_start"] + rng.randrange(*tables[name])] ^= 1 << rng.randrange(8)
        (data / SHARDS[1]).write_bytes(content)
        # A boundary that moves within a field of strings is a flipped bit like any other, which `verify` finds.
        with suppress(LatentsError):
            rows, field = read_rows(data), name.partition(":")[0]
            assert [row | {field: None} for row in rows] == [row | {field: None} for row in ROWS]
            assert rows[:4] + rows[8:] == ROWS[:4] + ROWS[8:]
            if field == "blob":
                start, stop = (shard["data_start"] + place for place in shard["tensors"]["blob"])
                assert all(row["blob"] in original[start:stop] for row in rows[4:8])


def test_a_lost_manifest_gets_no_advice_to_read_the_shards_as_plain_safetensors(tmp_path):
    """That would give the bytes and offsets of each shard as one row."""
    with LatentWriter(tmp_path / "data") as writer:
        writer.write({"caption": ["a", "bc"]})
    (manifest,) = (tmp_path / "data").glob("*.json")
    manifest.unlink()
    with pytest.raises(LatentsError, match=r"Copy the manifest too, or write the dataset again\.$"):
        LatentDataset(tmp_path / "data")
