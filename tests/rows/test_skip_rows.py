"""`skip_rows` takes rows out of a run, and moves no other."""

import json
import random
from dataclasses import replace

import numpy as np
import pytest
from torch.utils.data import DataLoader

from lightning_latents import (
    BlockShuffle,
    Buckets,
    LatentDataModule,
    LatentDataset,
    LatentsError,
    LatentsWarning,
    LatentWriter,
    Pack,
    SkipRow,
    Source,
)
from lightning_latents.cli import main
from lightning_latents.dataset.select.skipped import read_past_damage
from lightning_latents.errors import Unavailable
from lightning_latents.order.selection import AllRows
from tests.dataset.helpers import named, stacked, written
from tests.rows.support import epoch, labelled, loader, steps
from tests.support.data import flat
from tests.support.states import saved

pytestmark = pytest.mark.filterwarnings("error::lightning_latents.LatentsWarning", "ignore:.*has no shard between")


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """The ids of the second are 1000 more than its rows' numbers."""
    folder = tmp_path_factory.mktemp("skips")
    return labelled(folder / "a"), labelled(folder / "b", 60, first=1000)


@pytest.fixture
def source(sources):
    return sources[0]


def random_run(rng, sources):
    """Some sources, and the settings of a loader."""
    extras = [{}, {"where": "label != 1"}, {"subsample": 0.7}, {"row_weight": "1 / count(label)"}]
    mixed = [replace(source, **rng.choice(extras)) for source in sources[: rng.choice([1, 2])]]
    how_often = rng.choice(["weight", "repeats"])
    mixed = [replace(source, **{how_often: rng.choice([1, 2, 0.5])}) for source in mixed]
    settings = {
        "seed": rng.randrange(100),
        "shuffle": rng.choice([True, False, BlockShuffle(window_blocks=2)]),
        "bucket_by": rng.choice([None, "side", Buckets("tokens", edges=2, budget=20)]),
        "metadata": True,
    }
    return mixed, settings


@pytest.mark.parametrize("seed", range(20))
def test_rows_that_are_skipped_at_a_resume_are_all_that_changes(sources, seed):
    rng = random.Random(seed)
    mixed, settings = random_run(rng, sources)
    bad = set(rng.sample(range(120), rng.choice([1, 10, 40])))
    edited = [replace(mixed[0], skip_rows=sorted(bad)), *mixed[1:]]
    cut = rng.randrange(30)

    plain = loader(mixed, **settings)
    steps(plain, cut)
    resumed = loader(edited, **settings)
    resumed.load_state_dict(saved(plain))
    before = steps(plain, 30)
    after = steps(resumed, 30)

    assert list(map(len, after)) == list(map(len, before))
    for old, new in zip(flat(before), flat(after), strict=True):
        assert new not in bad
        assert new == old or (old in bad and new < 1000)
    assert steps(loader(edited, **settings), cut + 30)[cut:] == after


def test_a_skip_may_be_taken_back(source):
    first = loader(replace(source, skip_rows=range(50)))
    steps(first, 5)
    resumed = loader(source)
    resumed.load_state_dict(saved(first))
    assert steps(resumed, 20) == steps(loader(source), 25)[5:]


def test_other_rows_keep_their_seeds(source):
    def seeds(source):
        batches = list(loader(source, metadata=True))
        return flat(zip(batch["id"].tolist(), batch["_seed"].tolist(), strict=True) for batch in batches)

    pairs = zip(seeds(source), seeds(replace(source, skip_rows=[3, 4])), strict=True)
    assert sorted(old[0] for old, new in pairs if old != new) == [3, 4]


def test_ranks_and_workers_serve_the_same_substitutes(source):
    source = replace(source, skip_rows=range(0, 120, 3))
    halves = [steps(loader(source, batch_size=4, rank=rank, world_size=2), 15) for rank in range(2)]
    assert [one + other for one, other in zip(*halves, strict=True)] == steps(loader(source), 15)
    assert epoch(loader(source, num_workers=1, timeout=60)) == epoch(loader(source))


@pytest.mark.parametrize("bucket_by", [None, "label"])
def test_evaluation_leaves_skipped_rows_out(source, bucket_by):
    bad = [0, 5, *range(9, 120, 10)]  # all of the last class
    served = epoch(loader(replace(source, skip_rows=bad), mode="eval", bucket_by=bucket_by))
    assert served == [row for row in epoch(loader(source, mode="eval", bucket_by=bucket_by)) if row not in bad]


@pytest.mark.parametrize("split_by", [None, "id"])
def test_the_validation_split_stays(source, split_by):
    settings = {"val_fraction": 0.2, "split_by": split_by, "batch_size": 8, "drop_last": False}
    first = LatentDataModule(source, **settings)
    held = epoch(first.val_dataloader())
    trained = epoch(first.train_dataloader())
    bad = {held[0], held[5], trained[0]}

    data = LatentDataModule(replace(source, skip_rows=bad), **settings)
    data.load_state_dict(saved(first))
    assert epoch(data.val_dataloader()) == [row for row in held if row not in bad]
    assert set(epoch(data.train_dataloader())) == set(trained) - bad
    with pytest.raises(LatentsError, match="names every row that val_fraction holds out"):
        LatentDataModule(replace(source, skip_rows=held), **settings).val_dataloader()


@pytest.mark.parametrize(("mode", "argument"), [("train", "transform"), ("eval", "eval_transform")])
def test_a_transform_never_gets_a_skipped_row_as_a_substitute(source, mode, argument):
    seen = set()

    def skip_most(row):
        seen.add(int(row["id"]))
        if row["id"] < 116:
            raise SkipRow
        return row

    source = replace(source, skip_rows=range(100))
    with pytest.warns(LatentsWarning, match="skip"):
        epoch(loader(source, mode=mode, max_skipped=1, **{argument: skip_most}))
    assert seen == set(range(100, 120))


def test_rows_are_named_as_for_exclude(tmp_path):
    source = named(tmp_path, ["a", "b", "c", "d"])
    listed = written(tmp_path / "bad.txt", "b\nd\n")
    for given in (["d", "b", "b"], [1, 3], [False, True, False, True], listed):
        (batch,) = loader(replace(source, skip_rows=given), mode="eval")
        assert batch["x"][:, 0].tolist() == [0, 2]
    with pytest.raises(LatentsError, match=r"skip_rows lists the rows 4, but .* has the rows 0 to 3"):
        loader(replace(source, skip_rows=[4]))
    with pytest.raises(LatentsError, match="skip_rows names all 2 selected rows"):
        loader(replace(source, rows=[0, 1], skip_rows=[0, 1]))


def test_the_state_lists_few_rows_and_digests_many(tmp_path):
    source = labelled(tmp_path, 6000)
    (few,) = saved(loader(replace(source, exclude=[2], skip_rows=[7, 2, 5])))["sources"]
    assert few["skip_rows"]["listed"] == [5, 7]
    many = loader(replace(source, skip_rows=list(range(5000))), batch_size=500)
    assert list(saved(many)["sources"][0]["skip_rows"]) == ["digest"]
    assert set(epoch(many)) == set(range(5000, 6000))


@pytest.mark.parametrize("bucket_by", [None, "x", Buckets("x", edges=2)], ids=str)
@pytest.mark.parametrize("mode", ["train", "eval"])
def test_a_damaged_file_can_be_skipped(tmp_path, mode, bucket_by):
    (tmp_path / "x").mkdir()
    for row in range(24):
        np.save(tmp_path / "x" / f"{row:02}.npy", np.full(2 + row % 2, row))
    written(tmp_path / "x" / "05.npy", b"\x93NUMPY")
    source = Source(tmp_path / "x", layout="samples")
    with pytest.raises(LatentsError, match=r"05\.npy"):
        list(loader(source, mode=mode, bucket_by=bucket_by))
    batches = loader(replace(source, skip_rows=["05"]), mode=mode, bucket_by=bucket_by)
    assert {int(row[0]) for batch in batches for row in batch["x"]} == set(range(24)) - {5}


def test_a_run_goes_on_without_a_shard_that_was_lost(tmp_path):
    with LatentWriter(tmp_path, shard_size=800) as writer:
        writer.write({"id": np.arange(2000)})
    first = loader(tmp_path, batch_size=100)
    steps(first, 3)
    state = saved(first)
    before = epoch(first)
    sorted(tmp_path.glob("*.safetensors"))[2].unlink()

    resumed = loader(Source(tmp_path, skip_rows=range(200, 300)), batch_size=100)
    resumed.load_state_dict(state)
    assert all((new == old) != (200 <= old < 300) for old, new in zip(before, epoch(resumed), strict=True))


class Fragile:
    def __len__(self):
        return 20

    def __getitem__(self, row):
        assert row != 3
        return {"id": row}


def test_a_dataset_of_ones_own_is_never_asked_for_a_skipped_row():
    assert set(epoch(loader(Source(Fragile(), skip_rows=[3])))) == set(range(20)) - {3}


@pytest.mark.parametrize("setting", [{"skip_rows": [1]}, {"repeats": 2}, {"row_weight": "label"}], ids=str)
def test_a_stock_loader_warns_of_what_it_ignores(source, setting):
    dataset = LatentDataset(replace(source, **setting))
    assert dataset[1]["id"] == 1
    with pytest.warns(LatentsWarning, match=f"has {next(iter(setting))}, which a stock DataLoader ignores") as caught:
        assert epoch(DataLoader(dataset, batch_size=50)) == list(range(120))
    assert len(caught) == 1


@pytest.mark.parametrize("mode", ["train", "eval"])
def test_a_damaged_row_is_left_out_of_its_pack(tmp_path, mode):
    (tmp_path / "x").mkdir()
    for row in range(24):
        np.save(tmp_path / "x" / f"{row:02}.npy", np.full(1 + row % 4, row + 1))
    written(tmp_path / "x" / "05.npy", b"\x93NUMPY")
    source = Source(tmp_path / "x", layout="samples", skip_rows=["05"])
    batches = loader(source, mode=mode, pack=Pack("x", 12), loss_weight="x")
    tokens = flat(batch["x"][batch["segment_ids"] > 0].tolist() for batch in batches)
    assert sorted(tokens) == [row + 1 for row in range(24) if row != 5 for _ in range(1 + row % 4)]


@pytest.mark.parametrize("seed", range(4))
def test_a_skip_at_a_resume_takes_rows_out_of_their_packs_and_moves_no_other(source, seed):
    rng = random.Random(seed)
    source = replace(source, fields=["id", "tokens"], repeats=rng.choice([1, 1.5]))
    settings = {"pack": Pack("tokens", 24), "batch_size": 2, "seed": seed, "shuffle": rng.choice([True, "block"])}
    bad = rng.sample(range(120), 3)
    plain = loader(source, **settings)
    steps(plain, rng.randrange(20))
    resumed = loader(replace(source, skip_rows=bad), **settings)
    resumed.load_state_dict(saved(plain))
    assert steps(resumed, 20) == [[row for row in batch if row not in bad] for batch in steps(plain, 20)]


def test_stats_and_pack_leave_skipped_rows_out(tmp_path, capsys):
    folder = stacked(tmp_path / "data", x=np.array([[1.0], [np.nan], [3.0]]))
    config = str(written(tmp_path / "source.yaml", f"{{path: {folder}, layout: stacked, skip_rows: [1]}}"))
    assert main(["stats", config, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["rows"] == 2
    assert main(["pack", config, str(tmp_path / "packed")]) == 0
    assert LatentDataset(tmp_path / "packed")[:]["x"].tolist() == [[1], [3]]


def test_a_store_that_does_not_answer_is_not_taken_for_damage():
    def read(rows):
        if 2 in rows:
            raise Unavailable("no answer")
        return rows

    with pytest.raises(Unavailable):
        read_past_damage(read, np.arange(4), np.array([2]), AllRows(4))
