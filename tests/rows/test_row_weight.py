"""`row_weight` and `repeats` say how often each row comes."""

import pickle
import random
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from lightning_latents import BlockShuffle, LatentDataModule, LatentsError, LatentsWarning, Pack, Source
from lightning_latents.dataset.lanes.rows import weights as weights_module
from tests.dataset.helpers import stacked, written
from tests.rows.support import CLASS_OF, epoch, labelled, loader, steps
from tests.support.data import flat
from tests.support.states import saved

pytestmark = pytest.mark.filterwarnings("error::lightning_latents.LatentsWarning", "ignore:.*has no shard between")

IDS = np.arange(120)
LABELS = CLASS_OF[IDS % 10]
BALANCED = 1 / np.bincount(LABELS)[LABELS]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return labelled(tmp_path_factory.mktemp("weights"))


def deviation(served, weights):
    """How far the rows' counts are from their shares, at most."""
    return np.abs(np.bincount(served, minlength=len(weights)) - len(served) * weights / weights.sum()).max()


@pytest.mark.parametrize("shuffle", [True, False, BlockShuffle(window_blocks=2)], ids=str)
@pytest.mark.parametrize(
    ("expression", "weights"),
    [
        ("1 / count(label)", BALANCED),
        ("count(name) ** -0.5", BALANCED**0.5),
        ("(id < 60) / count(label) / count(side)", (IDS < 60) * BALANCED),
        ("label == 1", 1.0 * (LABELS == 1)),
        ("id * 1e300", 1.0 * IDS),
        ("size(tokens)", 1.0 + IDS % 5),
        ("3", np.ones(120)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_row_comes_its_share_of_times_in_every_pass(source, expression, weights, shuffle):
    weighted = loader(replace(source, row_weight=expression), shuffle=shuffle, batch_size=60)
    for _ in range(3):
        served = epoch(weighted)
        assert len(served) == 120
        assert deviation(served, weights) <= 1
        assert weights[served].all()
    assert len(saved(weighted)["lanes"]) == 1


def test_rounding_evens_out_over_the_passes(source):
    served = flat(steps(loader(replace(source, row_weight="1 / count(label)"), batch_size=120), 100))
    assert deviation(served, BALANCED) < 4


def test_buckets_divide_a_pass_by_their_weights(source):
    batches = steps(loader(replace(source, row_weight="label / count(label)"), bucket_by="label"), 15)
    assert all(len(set(LABELS[batch])) == 1 for batch in batches)
    assert Counter(LABELS[flat(batches)].tolist()) == {1: 40, 2: 80}
    assert deviation(flat(batches), LABELS * BALANCED) <= 1


def test_a_source_keeps_its_share_of_a_mixture(source, tmp_path):
    other = replace(labelled(tmp_path, 60, first=1000), weight=1)
    plain = epoch(loader([replace(source, weight=2), other]))
    weighted = epoch(loader([replace(source, weight=2, row_weight="1 / count(label)"), other]))
    assert [max(row, 999) for row in weighted] == [max(row, 999) for row in plain]
    assert deviation([row for row in weighted if row < 1000], BALANCED) <= 1


def test_the_rows_to_train_on_are_counted_and_validation_is_not_weighted(source):
    source = replace(source, where="id >= 27", row_weight="1 / count(label)")
    settings = {"val_fraction": 0.25, "batch_size": 8, "drop_last": False}
    plain = LatentDataModule(replace(source, row_weight=None), **settings)
    data = LatentDataModule(source, **settings)
    assert epoch(data.val_dataloader()) == epoch(plain.val_dataloader())
    trained = epoch(plain.train_dataloader())
    served = epoch(data.train_dataloader())
    assert set(served) <= set(trained)
    assert deviation(served, np.isin(IDS, trained) / np.bincount(LABELS[trained])[LABELS]) <= 1


@pytest.mark.parametrize("bucket_by", [None, "side"])
def test_many_rows_and_classes_are_weighted_once_and_mapped(tmp_path, monkeypatch, bucket_by):
    labels = np.random.default_rng(0).zipf(1.3, 300_000) % 10_000
    folder = stacked(tmp_path, id=np.arange(len(labels)), label=labels.astype(np.float32), side=labels % 2)
    source = Source(folder, layout="stacked", fields=["id"], row_weight="1 / count(label)")
    first = loader(source, batch_size=50_000, bucket_by=bucket_by)
    served = epoch(first)
    assert deviation(served, 1 / np.bincount(labels)[labels]) < 1.001
    assert len(pickle.dumps(first)) < 50_000

    monkeypatch.setattr(weights_module, "_weights", lambda *_: pytest.fail("weighed again"))
    assert epoch(loader(source, batch_size=50_000, bucket_by=bucket_by, num_workers=1, timeout=60)) == served


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("score", r"row_weight='score' gives row 1 of source 'rows.csv' .* the weight -2\."),
        ("gaps", "gives row 2 of source .* no weight, since a value is missing"),
        ("1 / count(gaps)", "gives row 2 .* no weight"),
        ("1 / count(kind)", "gives row 3 .* no weight"),
        ("1 / id", "gives row 0 .* the weight inf"),
        ("id * 0", "is 0 for every row"),
        ("kind", "computes with the text 'kind'"),
        ("1 / count(knd)", "row_weight=.* names 'knd', which is not a stored field. Did you mean 'kind'"),
        ("count('kind')", "needs the name of one stored field in count"),
        ("count(kind, id)", "needs the name of one stored field in count"),
    ],
)
def test_a_bad_weight_is_refused(tmp_path, expression, message):
    table = written(tmp_path / "rows.csv", "id,score,gaps,kind\n0,1,1,a\n1,-2,1,a\n2,1,,b\n3,1,2,\n")
    with pytest.raises(LatentsError, match=message):
        loader(Source(table, fields=["id"], row_weight=expression))


def test_count_in_a_filter_and_weights_with_packs_are_refused(source):
    with pytest.raises(LatentsError, match="only row_weight knows"):
        loader(replace(source, where="count(label) > 3"))
    with pytest.raises(LatentsError, match="row_weight"):
        loader(replace(source, fields=["tokens"], row_weight="label"), pack=Pack("tokens", 16))


@pytest.mark.parametrize("seed", range(8))
def test_a_resume_on_other_ranks_goes_on_with_the_same_rows(source, seed):
    rng = random.Random(seed)
    source = replace(source, row_weight=rng.choice([None, "1 / count(name)"]), repeats=rng.choice([0.4, 1, 2.2]))
    settings = {"seed": seed, "shuffle": rng.choice([True, "block"]), "bucket_by": rng.choice([None, "side"])}
    first = loader(source, drop_last=True, **settings)
    steps(first, rng.randrange(40))
    halves = [loader(source, drop_last=True, batch_size=4, rank=rank, world_size=2, **settings) for rank in range(2)]
    for half in halves:
        half.load_state_dict(saved(first))
    together = zip(*(steps(half, 20) for half in halves), strict=True)
    assert [sorted(one + other) for one, other in together] == list(map(sorted, steps(first, 20)))


def test_other_weights_are_a_change_of_data_and_the_same_proportions_are_not(source):
    state = saved(loader(replace(source, row_weight="1 / count(label)")))
    loader(replace(source, row_weight="2 / count(name)")).load_state_dict(state)
    for other in ("label", None):
        with pytest.raises(LatentsError, match="has other weights for its rows"):
            loader(replace(source, row_weight=other)).load_state_dict(state)


@pytest.mark.parametrize("setting", [{"repeats": 3}, {"row_weight": "label == 2"}], ids=str)
def test_each_copy_of_a_row_has_a_seed_of_its_own(source, setting):
    (batch,) = loader(replace(source, **setting), batch_size=360, metadata=True)
    assert len(batch["id"].unique()) < len(batch["id"]) == len(batch["_seed"].unique())


def test_repeats_may_be_fractions_that_even_out_over_the_epochs(source, tmp_path):
    mixed = loader([replace(source, repeats=2.5), replace(labelled(tmp_path, 60, first=1000), repeats=0.5)])
    first = epoch(mixed)
    assert len(first) == 330
    assert {count for row, count in Counter(first).items() if row < 1000} == {2, 3}
    assert Counter(first + epoch(mixed)) == dict.fromkeys(range(120), 5) | dict.fromkeys(range(1000, 1060), 1)
    assert epoch(loader(replace(source, repeats=3), mode="eval")) == list(range(120))


def test_with_epoch_size_repeats_only_set_proportions(source, tmp_path):
    served = epoch(loader([source, replace(labelled(tmp_path, 60, first=1000), repeats=6)], epoch_size=80))
    assert sum(row >= 1000 for row in served) == 60
    with pytest.warns(LatentsWarning, match="repeats=2 has no effect"):
        loader(replace(source, repeats=2), epoch_size=80)
    with pytest.raises(LatentsError, match="weight and repeats both say"):
        replace(source, repeats=2, weight=1)


@pytest.mark.parametrize("bucket_by", [None, "side"])
def test_a_row_of_weight_0_stands_in_for_no_skipped_row(source, bucket_by):
    heavy_rows = [0, 10, 60]
    weighted = replace(source, row_weight="1e6 * (id in [0, 10, 60]) + (id == 5) + 3 * (id == 65)")
    counts = Counter(epoch(loader(replace(weighted, skip_rows=heavy_rows), bucket_by=bucket_by, drop_last=False)))
    assert counts.keys() == {5, 65}
    assert counts[65] > 1.5 * counts[5]


def test_skipping_every_row_that_has_a_weight_is_refused(source):
    with pytest.raises(LatentsError, match=r"every row .* whose row_weight is above 0"):
        loader(replace(source, row_weight="id < 2", skip_rows=[0, 1]))


def test_progress_counts_the_rows_that_weighted_buckets_served(source):
    weighted = loader(replace(source, row_weight="1 / count(label)"), bucket_by="label", batch_size=4)
    for served, _ in enumerate(weighted, 1):
        (progress,) = weighted.progress().values()
        assert progress["rows"] == 4 * served


def test_an_epoch_that_cannot_be_counted_is_refused(source):
    with pytest.raises(LatentsError, match="Lower epoch_size or repeats"):
        len(loader(replace(source, repeats=1e30)))
