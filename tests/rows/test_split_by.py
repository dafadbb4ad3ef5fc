"""`split_by` keeps groups whole, and keeps each row on its side whatever becomes of the others."""

import json
import os
import random
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lightning_latents import Join, LatentDataModule, LatentsError, LatentsWarning, Source
from lightning_latents.order.hashing import hash_int
from tests.dataset.helpers import named, stacked, written
from tests.dataset.test_held_out import LEAK, held, module, random_filters, resumed, stop, trained
from tests.rows.support import epoch

pytestmark = pytest.mark.filterwarnings("error::lightning_latents.LatentsWarning", "ignore:.*has no shard between")

BY_PATIENT = {"split_by": "patient", "val_fraction": 0.2}


def write_shard(folder, number, rows=100):
    """Each of 150 patients has rows in several shards."""
    ids = np.arange(100 * number, 100 * number + rows)
    np.savez(f"{folder}/shard_{number:03}.npz", id=ids, label=ids % 7, patient=ids % 150)


@pytest.fixture
def source(tmp_path):
    (tmp_path / "data").mkdir()
    for number in (2, 4, 6, 8, 10):
        write_shard(tmp_path / "data", number)
    return Source(tmp_path / "data", layout="stacked")


def is_held(value, fraction, seed=0):
    """As docs/order.md describes it."""
    total = sum(hash_int(256 * place + byte) for place, byte in enumerate(str(value).encode())) % 2**64
    return (hash_int(25, seed, total) >> 11) / 2**53 < fraction


def test_the_hash_is_pinned(tmp_path):
    numbers = Source(stacked(tmp_path / "numbers", id=np.arange(40), patient=np.arange(40) - 10), layout="stacked")
    assert sorted(held(module(numbers, **BY_PATIENT))) == [17, 23, 28, 31, 36]
    assert sorted(held(module(numbers, split_by="_row", val_fraction=0.2, split_seed=-3))) == [2, 6, 9, 17, 22, 31]
    texts = written(tmp_path / "texts.csv", "id,patient\n" + "".join(f"{row},Zoë {row}\n" for row in range(40)))
    assert sorted(held(module(texts, **BY_PATIENT))) == [0, 2, 11, 15, 25, 30]


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int32", "int64", "uint64", "float16", "float64", "str", "bytes"])
def test_a_value_has_one_side_in_every_dtype(tmp_path, dtype):
    values = np.arange(100).astype("S" if dtype == "bytes" else dtype)
    pq.write_table(pa.table({"id": np.arange(100), "patient": values}), tmp_path / "rows.parquet")
    data = module(Source(tmp_path / "rows.parquet", fields=["id"]), split_seed=5, **BY_PATIENT)
    assert held(data) == {row for row in range(100) if is_held(row, 0.2, 5)}


def test_long_and_many_values_are_hashed_as_described(tmp_path):
    names = [f"é{row}" * (100_000 if row in (3, 4) else 1 + row % 9) for row in range(30_000)]
    pq.write_table(pa.table({"id": np.arange(len(names)), "patient": names}), tmp_path / "rows.parquet")
    data = module(Source(tmp_path / "rows.parquet", fields=["id"]), batch_size=4096, **BY_PATIENT)
    found = held(data)
    assert len(found) == pytest.approx(6000, abs=300)
    assert all((row in found) == is_held(names[row], 0.2) for row in range(5, len(names), 97))
    assert sorted(epoch(data.train_dataloader())) == sorted(set(range(len(names))) - found)


def test_the_field_may_be_renamed_joined_or_a_member(tmp_path):
    expected = {row for row in range(60) if is_held(row // 2, 0.2)}
    folder = stacked(tmp_path / "own", id=np.arange(60), person=np.arange(60) // 2)
    table = written(tmp_path / "table.csv", "id,patient\n" + "".join(f"{row},{row // 2}\n" for row in range(60)))
    lines = [json.dumps({"id": row, "meta": {"patient": row // 2}}) for row in range(60)]
    nested = written(tmp_path / "nested.jsonl", "\n".join(lines))
    assert held(module(Source(folder, fields={"id": "id", "patient": "person"}), **BY_PATIENT)) == expected
    assert held(module(Source(folder, join=Join(table, key="id"), fields=["id"]), **BY_PATIENT)) == expected
    assert held(module(Source(nested, fields=["id"]), split_by="meta.patient", val_fraction=0.2)) == expected


def test_keys_keep_their_side_when_files_come_between_them(tmp_path):
    source = replace(named(tmp_path, [f"{row:02}b" for row in range(40)]), fields={"id": "x"})
    settings = {"split_by": "_key", "val_fraction": 0.3, "metadata": True}
    first = module(source, **settings)
    (batch,) = first.val_dataloader()
    assert batch["_row"].tolist() == [row for row in range(40) if is_held(f"{row:02}b", 0.3)]

    np.save(tmp_path / "x" / "00a.npy", np.full(2, 99))
    (later,) = resumed(first.state_dict(), source, **settings).val_dataloader()
    assert set(later["id"][:, 0].tolist()) - {99} == set(batch["_row"].tolist())


@pytest.mark.parametrize("seed", range(12))
def test_any_edit_of_the_rows_may_be_resumed_and_keeps_groups_whole(source, seed):
    rng = random.Random(seed)
    state, before = stop(replace(source, **random_filters(rng)), **BY_PATIENT)
    write_shard(source.path, rng.randrange(13), rng.choice([1, 50, 100]))
    os.remove(f"{source.path}/shard_{rng.choice([2, 4, 6]):03}.npz")
    edited = [replace(source, name=rng.choice([None, "new"]), **random_filters(rng)) for _ in range(rng.choice([1, 2]))]

    data = resumed(state, edited, **BY_PATIENT)
    patients = {row % 150 for row in before | held(data)}
    assert all(is_held(patient, 0.2) for patient in patients)
    assert not any(is_held(row % 150, 0.2) for row in trained(data))


@pytest.mark.parametrize("saved_by", [None, "patient", "_row"])
@pytest.mark.parametrize(
    "change",
    [{"split_by": "id"}, {"split_seed": 1}, {"val_fraction": 0.17}, {"val_fraction": None, "split_by": None}],
    ids=str,
)
def test_another_split_is_refused(source, saved_by, change):
    settings = {"split_by": saved_by, "val_fraction": 0.2}
    state, _ = stop(source, **settings)
    with pytest.raises(LatentsError, match=f"{LEAK}.*which val_fraction=0.2 with split_seed=0"):
        resumed(state, replace(source, name="renamed"), **settings | change)


def test_a_split_by_place_cannot_follow_one_by_value(source):
    state, _ = stop(source, **BY_PATIENT)
    write_shard(source.path, 1)
    with pytest.raises(LatentsError, match=f"{LEAK}.*and split_by='patient' held out"):
        resumed(state, source, val_fraction=0.2)


def test_a_larger_share_keeps_the_held_out_rows_and_warns(source):
    state, before = stop(source, **BY_PATIENT)
    with pytest.warns(LatentsWarning, match="was 0.2 and is now 0.4"):
        assert before < held(resumed(state, source, split_by="patient", val_fraction=0.4))


def test_rows_that_get_other_values_are_refused(tmp_path):
    def with_patients(first):
        table = written(tmp_path / f"{first}.csv", "patient\n" + "".join(f"{first + row}\n" for row in range(100)))
        return Source(folder, join=Join(table, key="_row"), fields=["id"])

    folder = stacked(tmp_path / "data", id=np.arange(100))
    state, _ = stop(with_patients(0), **BY_PATIENT)
    with pytest.raises(LatentsError, match=LEAK):
        resumed(state, with_patients(500), **BY_PATIENT)


def test_row_numbers_hold_under_filters_and_appending_but_not_when_rows_move(source):
    settings = {"split_by": "_row", "val_fraction": 0.2}
    state, before = stop(replace(source, where="label != 3"), **settings)
    write_shard(source.path, 12)
    assert not before & trained(resumed(state, replace(source, exclude=[3, 14]), **settings))
    write_shard(source.path, 3, rows=33)
    with pytest.raises(LatentsError, match=LEAK):
        resumed(state, source, **settings)


def test_the_advice_of_a_refused_resume_works(source):
    state, before = stop(source)
    with pytest.raises(LatentsError, match=r"(?s)Source\(skip_rows=\).*If that run has split_by"):
        resumed(state, replace(source, exclude=[3, 14]))
    data = resumed(state, replace(source, skip_rows=[3, 14]), on_data_change="error")
    assert not (before | {203, 214}) & trained(data)


def test_the_advice_for_sources_that_share_rows_works(source):
    filtered = [source, replace(source, where="label == 1")]
    with pytest.raises(LatentsError, match='Give split_by="_row"'):
        module(filtered).setup()
    data = module(filtered, split_by="_row")
    assert not held(data) & trained(data)

    globbed = [source, replace(source, path=f"{source.path}/shard_00[68].npz", exclude=[0])]
    for split_by in (None, "_row"):
        with pytest.raises(LatentsError, match="Give split_by a field that has the same value in both"):
            module(globbed, split_by=split_by).setup()
    data = module(globbed, split_by="id")
    assert not held(data) & trained(data)


@pytest.mark.parametrize("split_by", ["_row", "id"])
def test_flattened_sequences_stay_whole(tmp_path, split_by):
    folder = stacked(tmp_path, id=np.arange(50), part=np.arange(300).reshape(50, 6))
    source = Source(folder, layout="stacked", flatten=True)
    data = module(source, split_by=split_by)
    assert held(data) == {row for row in range(50) if is_held(row, 0.1)} == set(range(50)) - trained(data)
    with pytest.warns(LatentsWarning, match='sequences of .* are split.*split_by="_row"'):
        module(source, split_by="part").setup()


@pytest.mark.parametrize(
    ("split_by", "message"),
    [
        ("pateint", "split_by names 'pateint', which source 'rows.csv' does not store. Did you mean 'patient'"),
        ("_key", "needs rows that have names"),
        ("patient", "row 1 of source 'rows.csv' .* has no value"),
        ("gaps", "row 2 of source .* has no value"),
        ("score", "row 0 of source .* has the value 0.5"),
        ("same", "split_by='same' keeps each value on one side"),
        (["id"], "must be the name of one field"),
    ],
)
def test_values_that_cannot_decide_are_refused(tmp_path, split_by, message):
    table = written(tmp_path / "rows.csv", "id,patient,gaps,score,same\n0,a,1,0.5,1\n1,,1,1,1\n2,b,,1,1\n")
    with pytest.raises(LatentsError, match=message):
        module(Source(table, fields=["id"]), split_by=split_by).setup()


def test_split_by_needs_val_fraction(source):
    with pytest.raises(LatentsError, match="Give val_fraction too"):
        LatentDataModule(source, split_by="patient", batch_size=4)


def test_several_indices_are_refused(tmp_path):
    folder = stacked(tmp_path, id=np.arange(20), box=np.arange(80).reshape(20, 2, 2))
    with pytest.raises(LatentsError, match="several indices"):
        module(Source(folder, layout="stacked"), split_by="box.1.0").setup()
