"""`pad_eval`: evaluation batches of one size, in which every real row comes once."""

import numpy as np
import pytest
from torch.utils.data import default_collate

from lightning_latents import (
    LatentDataModule,
    LatentDataset,
    LatentLoader,
    LatentsError,
    LatentsWarning,
    SkipRow,
    Source,
)
from tests.dataset.helpers import stacked
from tests.support.data import flat, numbered

pytestmark = pytest.mark.filterwarnings("error::lightning_latents.LatentsWarning")


def batches_of_ranks(dataset, world_size, **options):
    options = {"batch_size": 4, "mode": "eval", "pad_eval": True, "world_size": world_size} | options
    return [list(LatentLoader(dataset, rank=rank, **options)) for rank in range(world_size)]


def valid_ids(batches):
    return sorted(flat(batch["id"][batch["_valid"]].tolist() for batch in batches))


@pytest.mark.parametrize("world_size", [1, 2, 3, 30])
@pytest.mark.parametrize("options", [{}, {"metadata": True}, {"collate_fn": default_collate}], ids=list)
def test_every_batch_is_full_and_every_row_is_valid_once(dataset, world_size, options):
    ranks = batches_of_ranks(dataset, world_size, **options)
    assert len(set(map(len, ranks))) == 1
    assert {batch["x"].shape for batch in flat(ranks)} == {(4, 3)}
    assert valid_ids(flat(ranks)) == list(range(23))


def test_a_batch_is_filled_from_its_own_bucket_also_in_workers(tmp_path):
    folder = stacked(tmp_path, id=np.arange(23), group=np.arange(23) % 3)
    batches = flat(
        batches_of_ranks(LatentDataset(Source(folder, layout="stacked")), 2, bucket_by="group", num_workers=1)
    )
    assert all(batch["group"].tolist() == [batch["group"][0]] * 4 for batch in batches)
    assert valid_ids(batches) == list(range(23))


def skip_low_and_odd(row):
    if row["id"] < 4 or row["id"] % 2:
        raise SkipRow
    return {"id": row["id"]}


def test_skipped_rows_are_replaced_by_filling(dataset):
    with pytest.warns(LatentsWarning, match="The transform skipped"):
        batches = flat(batches_of_ranks(dataset, 2, eval_transform=skip_low_and_odd, max_skipped=1))
    assert {len(batch["id"]) for batch in batches} == {4}
    assert valid_ids(batches) == list(range(4, 23, 2))


def test_training_is_left_alone_and_a_tuple_must_hold_the_mark(tmp_path):
    path = numbered(tmp_path / "rows", 10)
    data = LatentDataModule(path, val=path, batch_size=4, drop_last=False, pad_eval=True)
    assert [(len(batch["id"]), "_valid" in batch) for batch in data.train_dataloader()][-1] == (2, False)
    assert list(data.val_dataloader())[-1]["_valid"].tolist() == [True, True, False, False]
    with pytest.raises(LatentsError, match="Add '_valid' to as_tuple"):
        LatentDataModule(val=path, batch_size=4, pad_eval=True, as_tuple=["x"]).val_dataloader()


def only_ids(rows):
    return {"id": default_collate([row["id"] for row in rows])}


@pytest.mark.parametrize(
    "options",
    [
        {"collate_fn": only_ids},
        {"collate_fn": only_ids, "num_workers": 1},
        {"batch_transforms": [lambda batch: {"id": batch["id"]}]},
        {"device_transforms": [lambda batch: {"id": batch["id"]}]},
    ],
    ids=list,
)
def test_the_mark_survives_code_that_drops_it(dataset, options):
    assert valid_ids(flat(batches_of_ranks(dataset, 2, **options))) == list(range(23))


def test_a_batch_that_cannot_hold_the_mark_is_refused(dataset):
    with pytest.raises(LatentsError, match="collate_fn gave a Tensor"):
        batches_of_ranks(dataset, 1, collate_fn=lambda rows: only_ids(rows)["id"])
