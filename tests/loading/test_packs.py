"""`pack=`: what a packed batch holds, and the promises of the order for it."""

import pickle
import random
from itertools import islice

import pytest
import torch

from lightning_latents import (
    BlockShuffle,
    Choice,
    Field,
    LatentDataset,
    LatentLoader,
    LatentsError,
    LatentsWarning,
    LatentWriter,
    Pack,
    Pad,
    SkipRow,
    Source,
)
from lightning_latents.transforms import DropCondition, Normalize, RandomCrop, SamplePosterior
from tests.support.sequences import PACK, packs_of, random_lengths, rows_in, sequences, tokens_of

ROWS = 240
LAYOUTS = [(1, 1), (2, 1), (3, 1), (1, 2), (3, 2)]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return sequences(tmp_path_factory.mktemp("packs") / "rows", random_lengths(ROWS), shard_size="8KB")


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    return sequences(tmp_path_factory.mktemp("packs") / "other", random_lengths(90, seed=1), first=ROWS)


def packed(sources, **options):
    sizes = {} if "global_batch_size" in options else {"batch_size": 4}
    return LatentLoader(LatentDataset(sources), **{"pack": PACK, "drop_last": False} | sizes | options)


def epoch(loader):
    return [pack for batch in loader for pack in packs_of(batch)]


def written(folder, **fields):
    with LatentWriter(folder) as writer:
        writer.write({"id": torch.arange(len(next(iter(fields.values()))))} | fields)
    return folder


def row_in(batch, name, place, axis=0):
    """One row of a packed field."""
    is_own = batch["segment_ids"] == place + 1
    pack = int(is_own.any(1).long().argmax())
    return batch[name][pack].index_select(axis, is_own[pack].nonzero()[:, 0])


def unchanged(row):
    return row


def skip_some(row):
    if row["id"] % 3 == 0:
        raise SkipRow
    return row


def test_each_row_comes_once_a_pass_with_new_companions(path):
    loader = packed(path)
    first, second = epoch(loader), epoch(loader)
    assert rows_in(first) == rows_in(second) == list(range(ROWS))
    assert len(first) == len(second) < 1.12 * sum(random_lengths(ROWS)) / PACK.length
    assert len(loader) == -(-len(first) // 4)
    assert len(set(first) & set(second)) < len(first) / 2


@pytest.mark.parametrize("transform", [None, unchanged])
@pytest.mark.parametrize(
    ("shape", "axis", "dtype", "cast"),
    [
        ((None,), 0, torch.uint8, "int64"),
        ((None,), -1, torch.int32, None),
        ((None, 3), 0, torch.bfloat16, None),
        ((None, 70), 0, torch.float16, "float32"),
        ((3, None), 1, torch.int16, None),
        ((2, None, 5), -2, torch.float8_e4m3fn, None),
    ],
)
def test_any_axis_and_dtype_is_packed(tmp_path, shape, axis, dtype, cast, transform):
    generator = torch.Generator().manual_seed(0)
    lengths = [0, 301, *random.Random(0).choices(range(1, 200), k=20)]
    rows = [torch.randint(1, 9, [size or length for size in shape], generator=generator) for length in lengths]
    source = Source(written(tmp_path, x=[row.to(dtype) for row in rows]), fields={"id": None, "x": Field(cast=cast)})
    for batch in packed(source, pack=Pack("x", 301, axis=axis, value=-2), batch_size=3, transform=transform):
        assert batch["x"].dtype == (getattr(torch, cast) if cast else dtype)
        assert batch["x"].shape[1:] == tuple(size or 301 for size in shape)
        batch["x"] = batch["x"].float()
        for place, row in enumerate(batch["id"].tolist()):
            assert row_in(batch, "x", place, axis).tolist() == rows[row].tolist()
        filling = batch["x"].movedim(axis % len(shape) + 1, 1)[batch["segment_ids"] == 0]
        assert (filling == -2).all()


@pytest.mark.parametrize("transform", [None, unchanged])
def test_truncate_keeps_the_start_of_a_long_row(tmp_path, transform):
    rows = [torch.arange(2 * length).view(2, length) for length in (3, 20, 5)]
    pack = Pack("x", 8, axis=1, truncate=True)
    (batch,) = packed(written(tmp_path, x=rows), pack=pack, transform=transform)
    assert len(batch["x"]) == 2
    for place, row in enumerate(batch["id"].tolist()):
        assert torch.equal(row_in(batch, "x", place, axis=1), rows[row][:, :8])


def test_rows_of_one_length_are_packed_too(tmp_path):
    (batch,) = packed(written(tmp_path, x=torch.ones(6, 3)), pack=Pack("x", 7))
    assert batch["x"].tolist() == [[1] * 6 + [0]] * 3


def test_other_fields_and_the_metadata_have_an_entry_for_each_row(tmp_path):
    lengths = random_lengths(30)
    sequences(tmp_path, lengths, note=[f"row {row}" for row in range(30)], extra=[torch.ones(n) for n in lengths])
    fields = dict.fromkeys(["id", "tokens", "labels", "length", "note"]) | {"extra": Field(pad="longest")}
    for batch in packed(Source(tmp_path, fields=fields), metadata=True):
        packs_of(batch)
        assert batch["note"] == [f"row {row}" for row in batch["id"].tolist()]
        assert torch.equal(batch["extra_mask"].sum(1), batch["length"])
        assert torch.equal(batch["_row"], batch["id"])
    tokens, longest = next(iter(packed(tmp_path, as_tuple=["tokens", "max_seqlen"])))
    assert tokens.shape == (4, PACK.length)
    assert isinstance(longest, int)


def steps_of(dataset, options, layout, state=None, count=12):
    """The packs of each step, and the state after each, from loaders that stand for all ranks."""
    ranks, accumulate = layout
    loaders = [
        LatentLoader(dataset, global_batch_size=12, rank=rank, world_size=ranks, accumulate=accumulate, **options)
        for rank in range(ranks)
    ]
    for loader in loaders if state else ():
        loader.load_state_dict(state)
    streams = list(map(endless, loaders))
    steps, states = [], []
    for _ in range(count):
        batches = [batch for stream in streams for batch in islice(stream, accumulate)]
        steps.append(sorted(pack for batch in batches for pack in packs_of(batch)))
        states.append(loaders[-1].state_dict())
    for loader in loaders:
        loader.close()
    return steps, states


def endless(loader):
    while True:
        yield from loader


@pytest.mark.filterwarnings("ignore:The transform skipped")
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 12))])
def test_steps_are_the_same_on_any_layout_and_after_any_resume(path, other, seed):
    rng = random.Random(seed)
    weights = rng.choice([(None, None), (3, 1)])
    where = rng.choice([None, "id % 5 > 0"])
    dataset = LatentDataset([Source(path, weight=weights[0], where=where), Source(other, weight=weights[1])])
    options = {
        "pack": PACK,
        "seed": seed,
        "shuffle": rng.choice([True, False, BlockShuffle(), BlockShuffle(stripes=2)]),
        "transform": rng.choice([None, skip_some]),
        "bucket_by": rng.choice([None, {"by": "_source"}]),
        "skip_steps": rng.choice([None, {3: 2}]),
        "max_skipped": 1,
    }
    steps, states = steps_of(dataset, options, (1, 1))
    assert {len(step) for step in steps} == {12}
    assert steps_of(dataset, options, rng.choice(LAYOUTS[1:]))[0] == steps
    for cut in rng.sample(range(1, 11), 2):
        assert steps_of(dataset, options, rng.choice(LAYOUTS), states[cut - 1], 12 - cut)[0] == steps[cut:]


def test_weights_and_the_epoch_size_count_packs(path, other):
    packs = epoch(packed([Source(path, weight=3), Source(other, weight=1)], epoch_size=40))
    assert sorted(max(pack) < ROWS for pack in packs) == [False] * 10 + [True] * 30
    assert all((min(pack) < ROWS) == (max(pack) < ROWS) for pack in packs)


def test_packs_keep_to_filters_and_buckets(tmp_path):
    sequences(tmp_path, random_lengths(90), kind=torch.arange(90) % 3)
    batches = list(packed(Source(tmp_path, where="id >= 10"), bucket_by="kind"))
    assert rows_in(epoch(batches)) == list(range(10, 90))
    assert {len(batch["kind"].unique()) for batch in batches} == {1}


def test_a_choice_has_room_for_its_longest_variant(tmp_path):
    variants = {
        name: [tokens_of(*row) for row in enumerate(random_lengths(60, seed))] for seed, name in enumerate("ab")
    }
    source = Source(written(tmp_path, **variants), fields={"id": None, "x": Choice(["a", "b"])})
    drawn = []
    for batch in packed(source, pack=Pack("x", 48)):
        for place, row in enumerate(batch["id"].tolist()):
            tokens = row_in(batch, "x", place).tolist()
            drawn.append([tokens == rows[row].tolist() for rows in variants.values()].index(True))
    assert len(drawn) == 60
    assert set(drawn) == {0, 1}


def test_a_large_index_is_mapped_and_stays_out_of_pickles(tmp_path):
    def pickled(rows):
        folder = written(tmp_path / str(rows), x=[torch.ones(1 + row % 7) for row in range(rows)])
        return pickle.dumps(packed(folder, pack=Pack("x", 16), batch_size=500, loss_weight="x"))

    small, large = pickled(5_000), pickled(15_000)
    assert len(large) - len(small) < 10_000
    assert torch.cat([batch["id"] for batch in pickle.loads(large)]).sort().values.tolist() == list(range(15_000))


@pytest.mark.parametrize("transform", [None, unchanged])
def test_workers_give_the_same_batches(path, transform):
    options = {"transform": transform, "loss_weight": "labels"}
    in_workers = list(packed(path, num_workers=2, timeout=120, **options))
    torch.testing.assert_close(in_workers, list(packed(path, **options)), rtol=0, atol=0)


@pytest.mark.parametrize("pad_eval", [False, True])
def test_evaluation_has_each_row_once_in_the_same_packs_on_any_ranks(path, pad_eval):
    found = []
    for rank in range(3):
        for batch in packed(path, mode="eval", rank=rank, world_size=3, metadata=True, pad_eval=pad_eval):
            is_valid = batch["_valid"][batch["segment_ids"][:, 0] - 1]
            found += [pack for pack, valid in zip(packs_of(batch), is_valid, strict=True) if valid]
            assert len(batch["tokens"]) == 4 or not pad_eval
    assert rows_in(found) == list(range(ROWS))
    assert sorted(found) == sorted(epoch(packed(path, mode="eval", seed=5, shuffle=False)))


def test_other_lengths_at_a_resume_are_a_change_of_data(tmp_path):
    rows = [torch.ones(length) for length in random_lengths(40)]
    folder = written(tmp_path, a=rows, b=rows[::-1], c=rows)
    loader = packed(folder, pack=Pack("a", 48))
    next(iter(loader))
    state = loader.state_dict()
    packed(folder, pack=Pack(["c", "a"], 48, value=7)).load_state_dict(state)
    with pytest.raises(LatentsError, match="has other lengths"):
        packed(folder, pack=Pack("b", 48)).load_state_dict(state)
    with pytest.raises(LatentsError, match="pack was 'length 48' and is now 'length 64'"):
        packed(folder, pack=Pack("a", 64)).load_state_dict(state)


@pytest.mark.parametrize(
    "change", [{"pack": Pack("b", 48)}, {"pack": Pack("a", 64)}, {"shuffle": False}, {"pack": None}]
)
def test_a_run_can_continue_with_other_packs(tmp_path, change):
    rows = [torch.ones(length) for length in random_lengths(80)]
    folder = written(tmp_path, a=rows, b=rows[::-1])
    loader = packed(folder, pack=Pack("a", 48))
    next(iter(loader))
    resumed = packed(folder, **{"pack": Pack("a", 48), "on_data_change": "continue"} | change)
    resumed.load_state_dict(loader.state_dict())
    rest = [row for batch in resumed for row in batch["id"].tolist()]
    assert len(rest) == len(set(rest)) > 0


def test_a_transform_runs_on_rows_before_they_are_packed(path):
    def halve(row):
        length = -(-row["length"] // 2)
        return row | {"length": length, "tokens": row["tokens"][:length], "labels": row["labels"][:length].numpy()}

    assert epoch(packed(path, transform=halve)) == epoch(packed(path))


def test_a_skipped_row_is_left_out_and_only_an_empty_pack_gets_a_substitute(path):
    with pytest.warns(LatentsWarning, match="It is left out"):
        packs = epoch(packed(path, transform=skip_some))
    expected = [tuple(row for row in pack if row % 3) for pack in epoch(packed(path))]
    assert () in expected
    for pack, kept in zip(packs, expected, strict=True):
        assert pack == kept if kept else len(pack) == 1 and pack[0] % 3


@pytest.mark.filterwarnings("ignore:The transform skipped")
@pytest.mark.parametrize("batch_size", [1, 4])
def test_evaluation_leaves_skipped_rows_out(path, batch_size):
    batches = list(packed(path, mode="eval", eval_transform=skip_some, metadata=True, batch_size=batch_size))
    assert len(epoch(batches)) == len(epoch(packed(path, mode="eval")))
    valid = torch.cat([batch["id"][batch["_valid"]] for batch in batches])
    assert sorted(valid.tolist()) == [row for row in range(ROWS) if row % 3]


@pytest.mark.parametrize("mode", ["train", "eval"])
def test_skip_rows_are_left_out_and_move_no_other_row_in_training(path, mode):
    whole = epoch(packed(path, mode=mode))
    for skipped in [pack[0] for pack in whole if len(pack) > 1][:2]:
        packs = epoch(packed(Source(path, skip_rows=[skipped]), mode=mode, loss_weight="labels"))
        assert rows_in(packs) == [row for row in range(ROWS) if row != skipped]
        if mode == "train":
            assert packs == [tuple(row for row in pack if row != skipped) for pack in whole]


def test_collate_fn_gets_a_dict_for_each_pack(path):
    for packs, batch in zip(packed(path, collate_fn=list), packed(path), strict=True):
        for name in ("tokens", "labels", "segment_ids", "position_ids"):
            assert torch.equal(torch.stack([pack[name] for pack in packs]), batch[name])
        assert [tuple(map(int, pack["id"])) for pack in packs] == packs_of(batch)


@pytest.mark.parametrize("stage", ["batch_transforms", "device_transforms"])
def test_draws_belong_to_rows_whatever_their_companions(tmp_path, stage):
    moments = [torch.cat([torch.full((2, length), 5.0), torch.ones(2, length)]) for length in random_lengths(60)]
    folder = written(tmp_path, x=moments, label=torch.ones(60))
    transforms = [SamplePosterior("x", spread="std"), Normalize("x", mean=5), DropCondition("label", p=0.5)]

    def draws(length):
        found = {}
        for batch in packed(folder, pack=Pack("x", length, axis=1), **{stage: transforms}):
            for place, row in enumerate(batch["id"].tolist()):
                found[row] = row_in(batch, "x", place, axis=1), batch["label"][place]
        return found

    torch.testing.assert_close(draws(48), draws(100))
    noise = torch.cat([tokens.flatten() for tokens, _ in draws(48).values()])
    assert len(noise.unique()) > 0.99 * len(noise)
    assert (noise.mean(), noise.std()) == pytest.approx((0, 1), abs=0.1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_transforms": DropCondition("tokens", p=0.1)}, "'tokens' is packed.*per-row transform"),
        ({"device_transforms": RandomCrop("tokens", length=4)}, r"'tokens' is packed.*Field\(crop=\)"),
        ({"batch_transforms": SamplePosterior("tokens", spread="std")}, "packed along axis 0"),
        ({"batch_transforms": SamplePosterior("tokens", spread="std", spread_field="id")}, "only one of"),
        ({"transform": lambda row: (row["tokens"],)}, "gave a tuple for .* must give a dict"),
        ({"transform": lambda row: row | {"position_ids": 0}}, "pack adds 'position_ids'"),
        ({"transform": lambda row: row | {"labels": row["labels"][1:]}}, "must have one length"),
        (
            {"transform": lambda row: row | {name: row[name].repeat(2) for name in PACK.fields}},
            r"pack that holds row \d+ .* has grown to length \d+, over its 48",
        ),
        ({"transform": lambda row: row | {"tokens": row["tokens"].int()} if row["id"] % 2 else row}, "one dtype"),
    ],
)
def test_code_that_cannot_work_on_packs_is_refused(path, options, message):
    with pytest.raises(LatentsError, match=message):
        next(iter(packed(path, **options)))


@pytest.mark.parametrize(
    ("fields", "pack", "message"),
    [
        (None, Pack("x", 8), r"2 row\(s\) .* longer than a pack of 8\. .*row 2 .* length 30.* Pack\(length=30\)"),
        (None, Pack(["x", "y"], 32), r"In row 3 .* 'x' has length 2, but 'y' has 4"),
        (None, Pack("z", 32), "pack names 'z'"),
        (None, Pack("note", 32), "'note' holds text"),
        (None, Pack("id", 32), r"pack='id' .* axis 0, but row 0 .* has shape \(\)"),
        (None, Pack("x", 32, axis=1), r"axis 1, but row 0 .* has shape \(3,\)"),
        (None, Pack("x", 32, value=-1), "cannot hold the .*value -1"),
        (None, Pack("grid", 32), r"'grid' has the shapes .* beyond the packed axis 0"),
        ({"x": Field(pad=32)}, Pack("x", 32), "both padded and packed"),
        ({"x": None, "position_ids": "y"}, Pack("x", 32), "pack adds 'position_ids'"),
        ({"x": None, "y": Field(pad=Pad(32, mask="segment_ids"))}, Pack("x", 32), "pack adds 'segment_ids'"),
    ],
)
def test_bad_packs_are_refused_at_the_start(tmp_path, fields, pack, message):
    x, y = ([torch.ones(length, dtype=torch.uint8) for length in (3, 9, 30, last)] for last in (2, 4))
    written(tmp_path, x=x, y=y, note=list("abcd"), grid=[torch.ones(size, size) for size in (1, 2, 3, 4)])
    with pytest.raises(LatentsError, match=message):
        packed(Source(tmp_path, fields=fields), pack=pack)


def test_a_skipped_row_may_have_fields_of_unequal_length(tmp_path):
    x, y = ([torch.ones(length) for length in (3, 5, last)] for last in (2, 4))
    (batch,) = packed(Source(written(tmp_path, x=x, y=y), skip_rows=[2]), pack=Pack(["x", "y"], 16))
    assert sorted(batch["id"].tolist()) == [0, 1]


def test_settings_that_contradict_packs_are_refused(path):
    with pytest.raises(LatentsError, match="row_weight"):
        packed(Source(path, row_weight="length"))
    with pytest.raises(LatentsError, match=r"Remove Buckets\(budget=\) or pack="):
        packed(path, bucket_by={"by": "_source", "budget": 100})


def test_a_dataset_of_ones_own_is_refused_with_the_reason():
    with pytest.raises(LatentsError, match="known before any row is fetched"):
        LatentLoader(torch.utils.data.TensorDataset(torch.ones(4, 2)), batch_size=2, pack=PACK)
