"""What a resume takes for other data, and what for the same."""

import json
import os
import shutil
import statistics
from collections import Counter
from dataclasses import replace
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from safetensors.numpy import save_file

from lightning_latents import Join, LatentDataModule, LatentDataset, LatentLoader, LatentsError, LatentWriter, Source
from tests.dataset.helpers import stacked, written
from tests.formats.arrays_support import arrow_of, tar_of
from tests.formats.indexed_support import edit_index, write_litdata, write_mds
from tests.support.ranks import run_ranks
from tests.support.states import as_version_1, saved

SHARDS = 12
SHARD_ROWS = 40
# Neither is among the shards whose bytes or rows opening samples.
MIDDLE = (5, 6)


def loader(sources, **settings):
    return LatentLoader(LatentDataset(sources), batch_size=10, metadata=True, **settings)


def rows_of(batches):
    return [list(zip(batch["_source"].tolist(), batch["_row"].tolist(), strict=True)) for batch in batches]


def stop(sources, **settings):
    """The state after three batches, and the rows that follow it."""
    first = loader(sources, **settings)
    list(islice(first, 3))
    return saved(first), rows_of(first)


def resumed(state, sources, **settings):
    second = loader(sources, **settings)
    second.load_state_dict(state)
    return rows_of(second)


def swap(one, other):
    content = one.read_bytes()
    one.write_bytes(other.read_bytes())
    other.write_bytes(content)


def shard_ids(shard):
    return np.arange(shard * SHARD_ROWS, (shard + 1) * SHARD_ROWS)


def columns(ids):
    """The field that comes first in a file is the same in all shards, and fills what is read of it for its header."""
    return {"a": np.zeros((len(ids), 20), np.int64), "id": ids.astype(np.int32)}


def as_members(ids):
    return {f"{row}.npy": np.array([number]) for row, number in enumerate(ids)}


WRITERS = {
    "npy": lambda path, ids: np.save(path, ids),
    "npz": lambda path, ids: np.savez(path, **columns(ids)),
    "safetensors": lambda path, ids: save_file(columns(ids), path),
    "pt": lambda path, ids: torch.save({name: torch.from_numpy(array) for name, array in columns(ids).items()}, path),
    "parquet": lambda path, ids: pq.write_table(pa.table({"id": ids}), path, compression="none"),
    "arrow": lambda path, ids: path.write_bytes(arrow_of({"id": ids})),
    "tar": lambda path, ids: path.write_bytes(tar_of(as_members(ids))),
    "bin": lambda path, ids: ids.astype(np.uint16).tofile(path),
}


def write_shards(folder, format):
    """A source of shards that all have one size, and their files."""
    if format == "mds":
        shards = [[[row.tobytes()] for row in shard_ids(shard)] for shard in range(SHARDS)]
        return Source(write_mds(folder, {"id": ("int", 8)}, shards)), sorted(folder.glob("*.mds"))
    if format == "litdata":
        write_litdata(folder, [{"id": row} for row in range(SHARDS * SHARD_ROWS)], SHARD_ROWS)
        return Source(folder), [folder / f"chunk-0-{shard}.bin" for shard in range(SHARDS)]
    folder.mkdir()
    paths = [folder / f"shard_{shard:02}.{format}" for shard in range(SHARDS)]
    for shard, path in enumerate(paths):
        WRITERS[format](path, shard_ids(shard))
    return Source(folder, block_size=1 if format == "bin" else None), paths


@pytest.mark.parametrize("format", [*WRITERS, "mds", "litdata"])
def test_a_copy_is_the_same_data_and_two_middle_shards_that_changed_places_are_not(tmp_path, format):
    source, paths = write_shards(tmp_path / "data", format)
    state, rest = stop(source)
    copy = shutil.copytree(source.path, tmp_path / "copy", copy_function=shutil.copyfile)
    assert resumed(state, Source(copy, block_size=source.block_size)) == rest

    swap(*(paths[shard] for shard in MIDDLE))
    with pytest.raises(LatentsError, match="has other content"):
        resumed(state, source)
    moved = shutil.move(source.path, tmp_path / "moved")
    with pytest.raises(LatentsError, match="The data differs"):
        resumed(state, Source(moved, block_size=source.block_size))


def test_shards_that_are_renamed_are_a_change_only_if_their_order_changes(tmp_path):
    source, paths = write_shards(tmp_path / "data", "safetensors")
    state, rest = stop(source)
    renamed = [path.rename(path.with_name(f"part_{10 * shard:03}.safetensors")) for shard, path in enumerate(paths)]
    assert resumed(state, source) == rest
    renamed[5].rename(tmp_path / "data" / "part_065.safetensors")
    with pytest.raises(LatentsError, match="its shards are in another order"):
        resumed(state, source)


@pytest.mark.parametrize(("format", "key"), [("mds", "shards"), ("litdata", "chunks")])
def test_an_index_that_lists_its_shards_in_another_order_is_a_change(tmp_path, format, key):
    source, _ = write_shards(tmp_path / "data", format)
    state, _ = stop(source)
    edit_index(tmp_path / "data", lambda index: index[key].insert(5, index[key].pop(6)))
    with pytest.raises(LatentsError, match="has other content"):
        resumed(state, source)


def as_npy_files(folder, fields):
    return Source(stacked(folder, **fields), layout="stacked")


def as_safetensors(folder, fields):
    save_file(fields, folder / "all.safetensors")
    return Source(folder / "all.safetensors", layout="stacked")


def as_parquet(folder, fields):
    pq.write_table(pa.table(fields), folder / "all.parquet", compression="none")
    return Source(folder / "all.parquet")


def as_latents(folder, fields):
    shutil.rmtree(folder)
    with LatentWriter(folder) as writer:
        writer.write(fields)
    return Source(folder)


@pytest.mark.parametrize("write", [as_npy_files, as_safetensors, as_parquet, as_latents])
@pytest.mark.parametrize("is_joined", [False, True])
def test_each_of_many_fields_is_noticed_when_it_is_encoded_again(tmp_path, write, is_joined):
    def source(fields):
        (tmp_path / "data").mkdir(exist_ok=True)
        stored = write(tmp_path / "data", fields)
        return Source(main, join=stored.path) if is_joined else stored

    main = stacked(tmp_path / "main", id=np.arange(5000))
    fields = {name: np.arange(5000) for name in "abcdefgh"}
    state, rest = stop(source(fields))
    assert resumed(state, source(fields)) == rest
    for name in fields:
        with pytest.raises(LatentsError, match=f"has other content in .*{name!r}"):
            resumed(state, source(fields | {name: -fields[name]}))


def test_a_second_file_of_each_row_is_covered_only_if_it_is_read(tmp_path):
    def write(suffix, sign):
        for row in range(40):
            np.save(tmp_path / f"{row}.{suffix}.npy", np.full(2, sign * row))

    source = Source(tmp_path, layout="samples", fields=["latent", "text"])
    write("latent", 1)
    write("text", 1)
    state, rest = stop(source)
    write("depth", 1)
    assert resumed(state, source) == rest
    write("text", -1)
    with pytest.raises(LatentsError, match="has other content in the files that hold 'text'"):
        resumed(state, source)


def test_every_read_value_of_a_joined_text_table_is_covered_and_nothing_else_of_it(tmp_path):
    def source(labels, order=1, note="old"):
        lines = [f"{row},{label},{note}" for row, label in enumerate(labels)][::order]
        table = written(tmp_path / "labels.csv", "\n".join(["id,label,note", *lines]))
        return Source(main, join=Join(table, key="id", fields=["label"]))

    main = stacked(tmp_path / "main", id=np.arange(20_000))
    labels = np.arange(20_000) % 7
    state, rest = stop(source(labels))
    assert resumed(state, source([*labels, 3], order=-1, note="newer")) == rest
    labels[12_345] += 1
    with pytest.raises(LatentsError, match="has other content in the files that hold 'label'"):
        resumed(state, source(labels))


def test_two_rows_that_trade_buckets_are_a_change(tmp_path):
    def source():
        stacked(tmp_path, id=np.arange(20_000), size=sizes)
        return Source(tmp_path, fields=["id"])

    sizes = np.arange(20_000) % 4
    state, rest = stop(source(), bucket_by="size")
    assert resumed(state, source(), bucket_by="size") == rest
    sizes[[1001, 1002]] = sizes[[1002, 1001]]
    with pytest.raises(LatentsError, match="has other rows in its buckets"):
        resumed(state, source(), bucket_by="size")


def test_files_that_are_not_read_and_other_fields_or_joins_are_no_change(tmp_path):
    folder = stacked(tmp_path / "data", id=np.arange(500), x=np.ones((500, 3)))
    state, rest = stop(Source(folder, fields=["id", "x"]))
    assert resumed(state, Source(folder, fields=["x"], join=stacked(tmp_path / "more", y=np.arange(500)))) == rest
    written(folder / "notes.txt", "made on Monday")
    stacked(folder, depth=np.zeros(500), a=np.zeros(500))
    assert resumed(state, Source(folder, fields=["id", "x"])) == rest
    assert resumed(state, Source(shutil.move(folder, tmp_path / "moved"), fields={"y": "x", "a": None})) == rest


def test_other_data_under_other_field_names_is_a_change(tmp_path):
    state, rest = stop(Source(stacked(tmp_path / "one" / "data", a=np.arange(50), b=np.ones(50)), fields=["a"]))
    assert resumed(state, Source(tmp_path / "one" / "data", fields=["b"])) == rest
    with pytest.raises(LatentsError, match="has other content"):
        resumed(state, stacked(tmp_path / "two" / "data", c=-np.arange(50)))


def test_3_to_1_is_the_same_as_three_quarters_to_one(tmp_path):
    def sources(*weights):
        return [Source(tmp_path / name, weight=weight) for name, weight in zip("ab", weights, strict=True)]

    stacked(tmp_path / "a", id=np.arange(100))
    stacked(tmp_path / "b", id=np.arange(100, 150))
    state, rest = stop(sources(3, 1))
    assert resumed(state, sources(0.75, 0.25)) == rest
    with pytest.raises(LatentsError, match=r"had weight 3 and now has weight 0\.751"):
        resumed(state, sources(0.751, 0.25))


def test_a_state_of_version_1_is_compared_by_its_fingerprint_and_saved_as_version_2(tmp_path):
    folder = stacked(tmp_path, **{name: np.arange(5000) for name in ("a", "b", "id", "latent", "z")})
    source = Source(folder, layout="stacked")
    state, rest = stop(source)
    old = as_version_1(state)
    upgraded = loader(source)
    upgraded.load_state_dict(old)
    upgraded.check_ranks(step=3)  # version 1 has no count of steps
    saved_again = saved(upgraded)
    assert [era["step"] for era in saved_again.pop("history")] == [3]  # earlier steps are not known
    assert saved_again == state
    assert state["version"] == 2

    stacked(folder, latent=-np.arange(5000))  # not among the four files that version 1 samples
    assert resumed(old, source) == rest
    stacked(folder, a=-np.arange(5000))
    with pytest.raises(LatentsError, match="has other content or another selection"):
        resumed(old, source)


def test_the_state_grows_with_neither_rows_nor_shards(tmp_path):
    source, _ = write_shards(tmp_path / "data", "safetensors")
    state, _ = stop([Source(source.path, name=f"source {number}") for number in range(20)])
    assert len(json.dumps(state)) < 20 * 400


@pytest.mark.parametrize("path", ["", "shuffle", "sources", "sources.content", "sources.held_out", "lanes"])
def test_a_state_with_a_key_from_a_later_release_is_refused(tmp_path, path):
    folder = stacked(tmp_path, id=np.arange(100))
    data = LatentDataModule(folder, val_fraction=0.1, batch_size=10, shuffle="block", on_data_change="continue")
    state = saved(data)
    holder = state
    for key in filter(None, path.split(".")):
        holder = holder[key][0] if isinstance(holder[key], list) else holder[key]
    holder["later"] = 1
    name = f"{path}.later".lstrip(".")
    with pytest.raises(LatentsError, match=f"does not know: '{name}'.* upgrade lightning-latents"):
        data.load_state_dict(state)


def test_a_state_of_version_1_may_hold_keys_of_the_users_own(tmp_path):
    folder = stacked(tmp_path, id=np.arange(100))
    state, rest = stop(folder)
    assert resumed(as_version_1(state) | {"my_step": 3}, folder) == rest


def check_each(pairs):
    """Each pair has the sources and the settings of two ranks. Returns what `check_ranks` says of it."""
    verdicts = []
    for pair in pairs:
        sources, settings = pair[int(os.environ["RANK"])]
        try:
            loader(sources, **settings).check_ranks()
        except LatentsError as error:
            verdicts.append(str(error))
        else:
            verdicts.append("same")
    return verdicts


def test_ranks_compare_their_data_as_closely_as_a_resume_does(tmp_path):
    def fields(name, **changed):
        arrays = {field: np.arange(5000) for field in ("a", "b", "id", "latent", "z")}
        return Source(stacked(tmp_path / name, **arrays | changed), layout="stacked")

    def in_buckets(name, buckets):
        table = written(tmp_path / f"{name}.csv", "bucket\n" + "".join(f"{bucket}\n" for bucket in buckets))
        return replace(plain, join=Join(table)), {"bucket_by": "bucket"}

    def mixture(*weights):
        return [replace(source, weight=weight) for source, weight in zip((plain, other), weights, strict=True)], {}

    plain = fields("plain")
    other = fields("other", latent=-np.arange(5000))
    buckets = np.arange(5000) % 4
    traded = buckets.copy()
    traded[[1001, 1002]] = traded[[1002, 1001]]
    shards = tmp_path / "shards"
    shards.mkdir()
    for shard in range(SHARDS):
        np.savez(shards / f"part_{shard:03}.npz", **columns(shard_ids(shard)))
    swapped = shutil.copytree(shards, tmp_path / "swapped")
    swap(*(swapped / f"part_{shard:03}.npz" for shard in MIDDLE))
    with_notes = shutil.copytree(plain.path, tmp_path / "with_notes")
    (with_notes / "README.md").write_text("notes")

    cases = [
        ("source 0 fingerprint", (plain, {}), (other, {})),
        ("rows in each bucket", in_buckets("one", buckets), in_buckets("two", traded)),
        ("order of the shards", (Source(shards, layout="stacked"), {}), (Source(swapped, layout="stacked"), {})),
        ("source 0 weight", mixture(3, 1), mixture(2, 1)),
        ("same", mixture(3, 1), mixture(0.75, 0.25)),
        ("same", (plain, {}), (replace(plain, path=with_notes), {})),
    ]
    for verdicts in run_ranks(check_each, 2, [pair for _, *pair in cases], group=True):
        for (expected, *_), verdict in zip(cases, verdicts, strict=True):
            assert expected in verdict and (expected == "same") == (verdict == "same")


@pytest.mark.parametrize("extension", ["npy", "safetensors"])
def test_the_digests_cost_no_second_read_of_every_shard(tmp_path, extension, monkeypatch):
    for shard in range(200):
        path = tmp_path / f"part_{shard:03}.{extension}"
        np.save(path, shard_ids(shard)) if extension == "npy" else save_file({"id": shard_ids(shard)}, path)
    opened = []
    plain_open = os.open
    monkeypatch.setattr("os.open", lambda path, *a, **k: opened.append(str(path)) or plain_open(path, *a, **k))
    loader(Source(tmp_path, layout="stacked"))
    times_opened = Counter(path for path in opened if path.endswith(extension))
    assert len(times_opened) == 200
    assert statistics.median(times_opened.values()) == 1
