"""Rows that `val_fraction` holds out are never trained on: not by another source, and not after a resume."""

import os
import random
import shutil
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest

from lightning_latents import Join, LatentDataModule, LatentsError, LatentsWarning, SkipRow, Source
from tests.dataset.helpers import stacked
from tests.support.data import flat, ids
from tests.support.states import as_version_1, saved

# The shards' numbers leave gaps, so that a shard can come between two others.
pytestmark = pytest.mark.filterwarnings("error::lightning_latents.LatentsWarning", "ignore:.*has no shard between")

LEAK = "would train on rows that were held out"
SHARD_ROWS = 100


def module(train, **settings):
    defaults = {"val_fraction": 0.1, "batch_size": 64, "drop_last": False, "on_data_change": "continue"}
    return LatentDataModule(train, **defaults | settings)


def trained(data):
    """The ids in the rest of this epoch and in the whole next one."""
    loader = data.train_dataloader()
    return set(flat(ids(loader)) + flat(ids(loader)))


def held(data):
    return set(flat(ids(data.val_dataloader())))


def stop(train, **settings):
    """The state after one batch, and the ids that are held out."""
    data = module(train, **settings)
    next(iter(data.train_dataloader()))
    return saved(data), held(data)


def resumed(state, train, **settings):
    data = module(train, **settings)
    data.load_state_dict(state)
    return data


def write_shard(folder, number, rows=SHARD_ROWS):
    numbers = np.arange(number * SHARD_ROWS, number * SHARD_ROWS + rows)
    np.savez(f"{folder}/shard_{number:03}.npz", id=numbers, label=numbers % 7)


def write_shards(folder, numbers):
    os.mkdir(folder)
    for number in numbers:
        write_shard(folder, number)
    return Source(folder, layout="stacked")


@pytest.fixture
def source(tmp_path):
    """Ten shards, with gaps between their numbers. Each row's id is its own."""
    return write_shards(tmp_path / "data", range(2, 22, 2))


@pytest.mark.parametrize("on_data_change", ["error", "continue", "restart"])
def test_excluding_three_rows_is_refused_whatever_on_data_change_says(source, on_data_change):
    state, _ = stop(source)
    with pytest.raises(LatentsError, match=f"{LEAK}.* would now train on row"):
        resumed(state, replace(source, exclude=[3, 14, 15]), on_data_change=on_data_change)


@pytest.mark.parametrize("is_version_1", [False, True])
@pytest.mark.parametrize(
    ("selection", "settings"),
    [
        ({"exclude": [3]}, {}),
        ({"rows": range(5, 1000)}, {}),
        ({"where": "label != 3", "name": "renamed"}, {}),
        ({"subsample": 0.5}, {}),
        ({}, {"split_seed": 1}),
        ({}, {"val_fraction": 0.2}),
        ({}, {"val_fraction": None}),
    ],
    ids=str,
)
def test_another_selection_or_split_is_refused(source, selection, settings, is_version_1):
    state, _ = stop(source)
    with pytest.raises(LatentsError, match=LEAK):
        resumed(as_version_1(state) if is_version_1 else state, replace(source, **selection), **settings)


@pytest.mark.parametrize("filters", [{}, {"where": "label != 3"}], ids=str)
@pytest.mark.parametrize("first", [0, 8])
def test_a_shard_that_comes_or_shrinks_before_the_end_is_refused(source, filters, first):
    source = replace(source, **filters)
    state, _ = stop(source)
    write_shard(source.path, first + 1, rows=33)
    with pytest.raises(LatentsError, match=LEAK):
        resumed(state, source)
    os.remove(f"{source.path}/shard_{first + 1:03}.npz")
    write_shard(source.path, first + 2, rows=97)
    with pytest.raises(LatentsError, match=LEAK):
        resumed(state, source)


@pytest.mark.parametrize("name", [None, "renamed"])
def test_shards_may_come_and_go_after_the_selected_rows(source, name):
    source = replace(source, rows=range(10, 290))
    state, before = stop(source)
    write_shard(source.path, 9, rows=99)
    os.remove(f"{source.path}/shard_020.npz")
    assert not before & trained(resumed(state, replace(source, name=name)))
    write_shard(source.path, 5, rows=7)
    with pytest.raises(LatentsError, match=LEAK):
        resumed(state, replace(source, name=name))


def test_a_source_too_large_to_search_may_grow_only_at_its_end(tmp_path):
    def write(number, rows):
        stacked(tmp_path, **{f"id_{number}": np.arange(rows) + number * 100_000})

    source = Source(tmp_path, layout="stacked")
    for number in (2, 4, 6):
        write(number, 50_000)
    state, _ = stop(source, val_fraction=0.001)
    write(7, 1234)
    resumed(state, source, val_fraction=0.001)
    write(3, 1234)
    with pytest.raises(LatentsError, match=LEAK):
        resumed(state, source, val_fraction=0.001)


def test_a_new_source_on_a_copy_of_the_files_is_refused_in_the_old_ones_place(source, tmp_path):
    state, _ = stop(source)
    copy = Source(shutil.copytree(source.path, tmp_path / "copy"), layout="stacked", where="label > 0")
    with pytest.raises(LatentsError, match=LEAK):
        resumed(state, copy)


@pytest.mark.parametrize("filters", [{}, {"where": "label != 3"}, {"subsample": 0.5}], ids=str)
def test_data_may_be_appended_or_added_as_a_source_of_its_own(source, tmp_path, filters):
    source = replace(source, **filters)
    state, before = stop(source)
    more = write_shards(tmp_path / "more", [50, 51])
    data = resumed(state, [more, source])
    assert not before & trained(data)
    assert before < held(data)

    write_shard(source.path, 30)
    data = resumed(state, source)
    assert not before & trained(data)
    assert before < held(data)


def test_bad_rows_may_be_skipped_by_a_transform(source):
    def skip_bad(row):
        if int(row["id"]) in bad:
            raise SkipRow
        return row

    state, before = stop(source)
    bad = set(range(200, 220))
    data = resumed(state, source, transform=skip_bad, on_data_change="error")
    with pytest.warns(LatentsWarning, match="skip"):
        assert not (before | bad) & trained(data)
    assert held(data) == before


@pytest.mark.parametrize("filters", [{}, {"where": "label != 3"}], ids=str)
def test_once_the_held_out_rows_are_listed_the_filters_are_free(source, filters):
    source = replace(source, **filters)
    state, before = stop(source)
    rows = [row for batch in module(source, metadata=True).val_dataloader() for row in batch["_row"].tolist()]
    train = replace(source, exclude=rows, where="label != 5")
    data = resumed(state, train, val=replace(source, rows=rows), val_fraction=None)
    assert held(data) == before
    assert not before & trained(data)


def test_a_source_that_cannot_be_recognised_warns(source):
    state, _ = stop(source)
    shutil.rmtree(source.path)
    write_shards(source.path, range(40, 45))
    with pytest.warns(LatentsWarning, match="cannot tell where its old rows lie"):
        resumed(state, source)


def test_a_split_that_begins_at_a_resume_warns(source):
    first = module(source, val_fraction=None)
    next(iter(first.train_dataloader()))
    with pytest.warns(LatentsWarning, match="had no val_fraction and trained on all rows of 'data'"):
        resumed(saved(first), source)
    assert len(trained(resumed(saved(first), replace(source, exclude=[3]), val_fraction=None))) >= 999


def random_filters(rng):
    choices = [
        {},
        {"exclude": rng.sample(range(300), 3)},
        {"rows": range(rng.choice([0, 10]), rng.choice([290, 300]))},
        {"where": f"label != {rng.randrange(7)}"},
        {"where": f"id < {rng.randrange(500, 1200)}"},
        {"subsample": rng.choice([0.5, 0.9])},
    ]
    return rng.choice(choices)


@pytest.mark.parametrize("seed", range(16))
def test_a_random_edit_is_refused_if_and_only_if_it_would_train_on_a_held_out_row(tmp_path, seed):
    rng = random.Random(seed)
    source = write_shards(tmp_path / "data", [2, 4, 6, 8, 10])
    filters = random_filters(rng)
    fraction = rng.choice([0.02, 0.1, 0.3])
    state, before = stop(replace(source, **filters), val_fraction=fraction)

    if rng.random() < 0.5:
        filters = random_filters(rng)
    if rng.random() < 0.5:
        write_shard(source.path, rng.randrange(13), rng.choice([1, 50, 99, 100]))
    if rng.random() < 0.2:
        os.remove(rng.choice(sorted((tmp_path / "data").iterdir())))
    edited = replace(source, name=rng.choice([None, "renamed"]), **filters)
    leaked = before & trained(module(edited, val_fraction=fraction))
    with pytest.raises(LatentsError, match=LEAK) if leaked else nullcontext():
        resumed(state, edited, val_fraction=fraction)


def linked(source):
    link = f"{source.path}-link"
    os.symlink(source.path, link)
    return replace(source, path=link, exclude=[0])


@pytest.mark.parametrize(
    "second",
    [
        lambda source: replace(source, where="label == 1"),
        lambda source: replace(source, path=f"{source.path}/shard_01*.npz", exclude=[0]),
        lambda source: replace(source, subsample=0.5),
        linked,
    ],
    ids=["filter", "glob", "subsample", "link"],
)
def test_sources_that_share_rows_are_refused(source, second):
    with pytest.raises(LatentsError, match="share rows, and val_fraction splits each on its own"):
        module([source, second(source)]).setup()


def test_a_class_folder_that_is_given_beside_its_parent_is_refused(tmp_path):
    for row in range(90):
        stacked(tmp_path / "abc"[row % 3], **{f"{row:03}": np.array([row, row])})
    sources = [Source(path, layout="samples", fields={"id": path.name}) for path in (tmp_path, tmp_path / "b")]
    with pytest.raises(LatentsError, match="share rows"):
        module(sources, val_fraction=0.25).setup()


def test_sources_may_divide_the_rows_among_them_or_repeat_each_other_exactly(source):
    common = replace(source, where="label != 1", weight=3)
    rare = replace(source, where="label == 1", weight=1)
    for sources in ([common, rare], [source, source]):
        data = module(sources)
        assert len(held(data)) == pytest.approx(100, abs=2)
        assert not held(data) & trained(data)


@pytest.mark.parametrize("second", ["joined", "itself"])
def test_sources_that_reach_one_table_of_samples_by_joins_get_a_warning(tmp_path, second):
    latents = stacked(tmp_path / "latents", name=np.arange(200), id=np.arange(200))
    sources = [
        Source(stacked(tmp_path / name, name=np.arange(first, 200)), join=Join(latents, key="name"), fields=["id"])
        for name, first in [("short", 3), ("long", 0)]
    ]
    if second == "itself":
        sources[1] = Source(latents, fields=["id"])
    data = module(sources)
    with pytest.warns(LatentsWarning, match="held out by one source and trained on in another") as caught:
        data.setup()
    assert len(caught) == 1
    assert f"So {len(held(data) & trained(data))} of its rows" in str(caught[0].message)

    assert "key of the join as split_by" in str(caught[0].message)
    data = module(sources, split_by="name")
    assert not held(data) & trained(data)


@pytest.mark.parametrize("shared", ["classes", "prompts", "other rows"])
def test_sources_may_share_a_joined_table(tmp_path, shared):
    if shared == "prompts":
        table = tmp_path / "prompts.csv"
        table.write_text("name,prompt\n" + "".join(f"{row},a cat {row}\n" for row in range(200)))
    else:
        table = stacked(tmp_path / "table", name=np.arange(400), embedding=np.ones((400, 2)))
    join = Join(table, key="name")
    rows = np.arange(200)
    names = {
        "classes": [np.where(rows < 20, rows + 7, rows % 7), rows % 27],
        "prompts": [rows, rows[::-1]],
        "other rows": [rows, rows + 200],
    }
    sources = [
        Source(stacked(tmp_path / f"own{number}", name=own, id=rows + 200 * number), layout="stacked", join=join)
        for number, own in enumerate(names[shared])
    ]
    data = module(sources)
    assert not held(data) & trained(data)


def test_flatten_warns_that_sequences_are_split_and_opposite_filters_keep_them_whole(tmp_path):
    source = Source(stacked(tmp_path, id=np.arange(50), x=np.ones((50, 6, 2))), layout="stacked", flatten=True)
    data = module(source)
    with pytest.warns(LatentsWarning, match="the sequences of .* are split"):
        assert held(data) & trained(data)
    data = module(replace(source, where="id % 10 != 0"), val=replace(source, where="id % 10 == 0"), val_fraction=None)
    assert held(data) == {0, 10, 20, 30, 40}
    assert trained(data) == set(range(50)) - held(data)
