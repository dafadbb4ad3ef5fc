"""A `LatentDataset` on its own: in a notebook, and in a stock `DataLoader`."""

import warnings

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from lightning_latents import Field, LatentDataset, LatentLoader, LatentsWarning, Source
from tests.dataset.helpers import FIXTURES, everything, opened, stacked
from tests.formats.indexed_support import assert_same
from tests.support.data import numbered

pytestmark = pytest.mark.filterwarnings("error::lightning_latents.LatentsWarning")

VARLEN = FIXTURES / "litdata_varlen"


@pytest.fixture
def weighted(tmp_path):
    return [Source(numbered(tmp_path / "a", 6), weight=3), Source(numbered(tmp_path / "b", 4, 100), weight=1)]


@pytest.mark.parametrize("rows", [slice(3), slice(4, 8), slice(-2, None), slice(None, None, -3), slice(8, 99)])
def test_a_slice_is_a_batch_of_the_rows_that_a_list_would_give(weighted, rows):
    batch = LatentDataset(weighted)[rows]
    assert batch["id"].tolist() == [*range(6), *range(100, 104)][rows]
    assert torch.equal(batch["x"], batch["id"][:, None].expand(-1, 3).float())


def test_a_slice_pads_and_lists_as_a_loader_does():
    dataset = opened(VARLEN, fields={"latent": None, "text": Field(pad="longest")}, rows=range(10))
    batch = everything(dataset)
    assert_same(dataset[:10], {name: batch[name] for name in ("latent", "text", "text_mask")})
    assert dataset[5:5] == {"latent": [], "text": [], "text_mask": []}


def test_the_repr_shows_sources_rows_and_fields_and_stays_short(tmp_path):
    assert repr(opened(VARLEN, fields=["latent", "label"])) == (
        "LatentDataset(['litdata_varlen'], rows=60, fields={latent: float16[2, ?, ?], label: int64})"
    )
    wide = stacked(tmp_path, **{name: np.zeros(3) for name in "abcdefghijkl"})
    shown = repr(LatentDataset([Source(wide, name=str(number), layout="stacked") for number in range(20)]))
    assert shown.startswith("LatentDataset(['0', '1', '2', '3', ...], rows=60, fields={a: float64, ")
    assert shown.endswith("h: float64, and 4 more})")


def test_a_stock_loader_that_ignores_the_weights_gets_one_warning(weighted):
    loader = DataLoader(LatentDataset(weighted), batch_size=2)
    with pytest.warns(LatentsWarning, match="stock DataLoader ignores them") as warned:
        served = [row for _ in range(2) for batch in loader for row in batch["id"].tolist()]
    assert len(warned) == 1
    assert served == [*range(6), *range(100, 104)] * 2


def test_a_worker_of_a_stock_loader_warns_too(weighted):
    def raise_warnings(_):
        warnings.simplefilter("error", LatentsWarning)

    loader = DataLoader(
        LatentDataset(weighted), None, num_workers=1, worker_init_fn=raise_warnings, multiprocessing_context="fork"
    )
    with pytest.raises(LatentsWarning, match="stock DataLoader ignores them"):
        list(loader)


def test_a_look_at_rows_our_own_loader_and_weights_that_do_nothing_get_no_warning(weighted):
    dataset = LatentDataset(weighted)
    assert [int(row["id"]) for row in dataset] == dataset[:]["id"].tolist()
    (batch,) = LatentLoader(dataset, batch_size=8)
    assert int((batch["id"] < 100).sum()) == 6
    for sources in (weighted[0], [source.path for source in weighted]):
        assert next(iter(DataLoader(LatentDataset(sources), batch_size=2)))["id"].tolist() == [0, 1]
