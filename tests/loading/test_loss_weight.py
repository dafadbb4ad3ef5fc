"""`loss_weight=`: the weighted mean losses of a step's batches average to the mean over the whole step."""

from copy import copy
from itertools import islice

import pytest
import torch

from lightning_latents import (
    Buckets,
    Choice,
    Field,
    LatentDataset,
    LatentLoader,
    LatentsError,
    Pack,
    Pad,
    SkipRow,
    Source,
)
from lightning_latents.transforms import RandomCrop
from tests.support.sequences import PACK, random_lengths, sequences, tokens_of

ROWS = 131
LENGTHS = random_lengths(ROWS)
LAYOUTS = [(1, 1), (3, 1), (2, 3)]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    other = [tokens_of(*row) for row in enumerate(random_lengths(ROWS, seed=1))]
    grid = [tokens_of(*row).expand(2, -1).float() for row in enumerate(LENGTHS)]
    bad = torch.arange(ROWS) - 1
    folder = tmp_path_factory.mktemp("weights") / "rows"
    return sequences(folder, LENGTHS, other=other, grid=grid, bad=bad, half=bad + 1.5, note=["a"] * ROWS)


def labels(batch):
    """Each term of the loss: here the label itself."""
    values = torch.cat([row.flatten() for row in batch["labels"]])
    return values[values != -100]


def tokens(batch):
    values = torch.cat([row.flatten() for row in batch["tokens"]])
    return values[values != 0]


def ids(batch):
    return batch["id"]


def ids_by_length(batch):
    return batch["id"].repeat_interleave(torch.tensor(LENGTHS)[batch["id"]])


def step_losses(source, terms, layout, mode="train", steps=4, **options):
    """For each step: the loss as DDP and accumulation would average it, and the plain mean of all its terms."""
    ranks, accumulate = layout
    dataset = LatentDataset(source)
    layout = {"global_batch_size": 6, "world_size": ranks, "accumulate": accumulate, "mode": mode}
    per_step = accumulate if mode == "train" else 1
    loaders = [LatentLoader(dataset, rank=rank, **layout | options) for rank in range(ranks)]
    by_rank = [list(islice(loader, steps * per_step)) for loader in loaders]
    weighted, plain = [], []
    for start in range(0, len(by_rank[0]), per_step):
        batches = [batch for own in by_rank for batch in own[start : start + per_step]]
        losses = [terms(batch).double().mean().nan_to_num() * batch["_loss_weight"] for batch in batches]
        weighted.append(float(sum(losses)) / (ranks * per_step))
        real = [terms(batch) for batch in batches if batch.get("_valid", torch.ones(1)).any()]
        plain.append(float(torch.cat(real).double().mean()))
    return weighted, plain


def with_fields(path, **fields):
    return Source(path, fields={"id": None} | fields)


EXACT = {
    "packed labels": ({"tokens": None, "labels": None}, labels, {"loss_weight": "labels", "pack": PACK}),
    "packed rows": ({"tokens": None}, ids, {"loss_weight": "rows", "pack": Pack("tokens", 48)}),
    "truncated packs": (
        {"labels": None},
        labels,
        {"loss_weight": "labels", "pack": Pack("labels", 9, value=-100, truncate=True)},
    ),
    "a list": ({"labels": None}, labels, {"loss_weight": "labels"}),
    "padded": ({"labels": Field(pad=Pad("longest", value=-100))}, labels, {"loss_weight": "labels"}),
    "truncated": ({"tokens": Field("grid", pad=Pad(7, axis=1, truncate=True))}, tokens, {"loss_weight": "tokens"}),
    "padded before a transform": ({"tokens": Field(pad=40)}, tokens, {"loss_weight": "tokens", "transform": copy}),
    "a stored count": ({"length": None}, ids_by_length, {"loss_weight": "length"}),
    "a count that is not read": ({}, ids_by_length, {"loss_weight": "length", "transform": copy}),
    "a budget": (
        {"tokens": None},
        tokens,
        {"loss_weight": "tokens", "bucket_by": Buckets("tokens", edges=[8, 40], budget=240), "global_batch_size": 18},
    ),
}


@pytest.mark.parametrize("case", EXACT)
def test_a_steps_loss_is_the_mean_over_all_its_terms_on_any_layout(path, case):
    fields, terms, options = EXACT[case]
    results = [step_losses(with_fields(path, **fields), terms, layout, **options) for layout in LAYOUTS]
    for weighted, plain in results:
        assert plain == pytest.approx(results[0][1])
        assert weighted == pytest.approx(plain, rel=1e-6)


def skip_some(row):
    if row["id"] % 3 == 0:
        raise SkipRow
    return row


def mask_even(row):
    return row | {"labels": row["labels"].masked_fill(row["labels"] % 2 == 0, -100)}


UNPLANNED = {
    "substitutes": ({"labels": None}, labels, {"loss_weight": "labels", "transform": skip_some}),
    "substitutes with a count": ({}, ids_by_length, {"loss_weight": "length", "transform": skip_some}),
    "rows left out of packs": (
        {"tokens": None, "labels": None},
        labels,
        {"loss_weight": "labels", "transform": skip_some, "pack": PACK},
    ),
    "a transform that masks": ({"labels": None}, labels, {"loss_weight": "labels", "transform": mask_even}),
    "a choice": ({"labels": Choice(["labels", "other"])}, labels, {"loss_weight": "labels"}),
}


@pytest.mark.filterwarnings("ignore:The transform skipped")
@pytest.mark.parametrize("case", UNPLANNED)
def test_rows_that_turn_out_otherwise_than_planned_still_give_one_loss_on_any_layout(path, case):
    fields, terms, options = UNPLANNED[case]
    first, *others = (step_losses(with_fields(path, **fields), terms, layout, **options)[0] for layout in LAYOUTS)
    assert min(first) > 0
    for weighted in others:
        assert weighted == pytest.approx(first, rel=1e-6)


@pytest.mark.filterwarnings("ignore:The last rows")
@pytest.mark.parametrize("mode", ["train", "eval"])
def test_a_short_last_step_is_weighted_too_and_repeated_rows_count_for_nothing(path, mode):
    source = Source(path, rows=range(14), fields=["labels"])
    options = {"loss_weight": "labels", "drop_last": False, "metadata": True}
    weighted, plain = step_losses(source, labels, (3, 2), mode, steps=9, **options)
    assert weighted == pytest.approx(plain, rel=1e-6)


def test_a_step_with_nothing_to_count_has_weight_zero(tmp_path):
    loader = LatentLoader(LatentDataset(sequences(tmp_path, [1] * 4)), batch_size=2, loss_weight="labels")
    weights = [batch["_loss_weight"] for batch in loader]
    torch.testing.assert_close(weights, [torch.tensor(0.0)] * 2)


def test_ranks_get_nearly_equal_work(path):
    def spread(**options):
        dataset = LatentDataset(path)
        loaders = [LatentLoader(dataset, batch_size=8, rank=rank, world_size=4, **options) for rank in range(4)]
        work = torch.tensor([[batch["length"].sum() for batch in loader] for loader in loaders]).float()
        return (work.max(0).values / work.mean(0)).mean()

    assert spread(loss_weight="labels") < 1.1 < 1.2 < spread()


def test_the_weight_reaches_a_tuple_and_the_result_of_collate_fn(path):
    options = {"batch_size": 4, "loss_weight": "rows", "collate_fn": lambda rows: {"rows": rows}}
    rows, weight = next(iter(LatentLoader(LatentDataset(path), as_tuple=["rows", "_loss_weight"], **options)))
    assert (len(rows), weight) == (4, 1)
    with pytest.raises(LatentsError, match=r"gave a list\. Let them give a dict"):
        next(iter(LatentLoader(LatentDataset(path), **options | {"collate_fn": list})))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss_weight": "lables"}, "loss_weight names 'lables'.*'labels'"),
        ({"loss_weight": "note"}, "holds text"),
        ({"loss_weight": "bad"}, "'bad' of row 0 .* is -1"),
        ({"loss_weight": "half"}, "'half' of row 0 .* is 0.5"),
        (
            {"loss_weight": "labels", "batch_transforms": RandomCrop("labels", length=1)},
            "before RandomCrop shortens",
        ),
        ({"loss_weight": "rows", "as_tuple": ["id"]}, "Add '_loss_weight' to as_tuple"),
    ],
)
def test_bad_weights_are_refused_at_the_start(path, options, message):
    with pytest.raises(LatentsError, match=message):
        LatentLoader(LatentDataset(path), batch_size=4, **options)
