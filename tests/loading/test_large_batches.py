"""Large batches are copied into recycled memory. They still come in order, and stay the caller's."""

import threading

import numpy as np
import pytest
import torch

from lightning_latents import Field, LatentDataset, LatentLoader, Pack, Pad, Source
from lightning_latents.dataset.batch.tensors import as_tensor
from lightning_latents.loading.memory import Recycler
from lightning_latents.loading.prefetch import Prefetch
from tests.support.data import flat, ids, numbered

WIDTH = 2**20

KEEPERS = {
    "the tensor": lambda wide: wide,
    "a view": lambda wide: wide[:, 7:9].detach(),
    "an array": lambda wide: wide.numpy()[:, :2],
    "DLPack": lambda wide: np.from_dlpack(wide),
}


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wide")
    np.save(folder / "wide.npy", np.repeat(np.arange(48, dtype=np.float32)[:, None], WIDTH, axis=1))
    return LatentDataset(numbered(folder, 48))


@pytest.mark.parametrize("keeper", KEEPERS)
@pytest.mark.parametrize("num_workers", [0, 1])
def test_whatever_is_kept_of_a_batch_never_changes(dataset, keeper, num_workers):
    loader, kept, rows = LatentLoader(dataset, batch_size=4, num_workers=num_workers), [], []
    expected = list(loader.sampler)
    for number, batch in enumerate(loader):
        rows += batch["id"].tolist()
        assert (batch["wide"] == batch["id"][:, None]).all()
        if number % 3:
            batch["wide"].fill_(-1)
        else:
            kept.append((batch["id"].numpy(), KEEPERS[keeper](batch["wide"])))
    assert rows == expected
    assert all((np.asarray(wide) == labels[:, None]).all() for labels, wide in kept)


def test_a_break_ends_every_thread_and_the_epoch_goes_on(dataset):
    loader, before = LatentLoader(dataset, batch_size=4), threading.active_count()
    first = next(iter(loader))
    assert threading.active_count() <= before
    assert sorted(flat(ids([first, *loader]))) == list(range(48))


@pytest.mark.parametrize("dtype", [torch.float32, torch.uint8, torch.bfloat16])
def test_a_block_is_used_again_only_when_its_last_view_has_gone(dtype):
    allocate = Recycler()
    view = as_tensor(allocate(2**20), dtype, (4, 2**18 // dtype.itemsize))[1:]
    address = view.untyped_storage().data_ptr()
    other = allocate(2**20)
    assert other.ctypes.data != address
    del view
    assert allocate(2**20).ctypes.data == address


def test_batches_of_nearly_one_size_share_a_block():
    allocate = Recycler()
    address = allocate(2**20).ctypes.data
    for size in range(2**20 - 32, 2**20):
        block = allocate(size)
        assert (block.ctypes.data, len(block)) == (address, size)
        del block


@pytest.mark.parametrize(
    ("field", "pack"),
    [
        (Field(), None),
        (Field(cast="float64"), None),
        (Field(pad=Pad(5000, mask=False)), None),
        (Field(pad=Pad(5000, axis=-1, mask=False), cast="float32"), None),
        (Field(), Pack("x", 5000)),
    ],
)
def test_reading_ahead_goes_by_the_size_of_a_batch_and_not_of_its_stored_rows(tmp_path, monkeypatch, field, pack):
    np.save(tmp_path / "x.npy", np.ones((2000, 10, 3), np.float16))
    estimates, suited_to = [], Prefetch.suited_to
    monkeypatch.setattr(Prefetch, "suited_to", lambda *given: estimates.append(given[:2]) or suited_to(*given))
    batch = next(iter(LatentLoader(LatentDataset(Source(tmp_path, fields={"x": field})), batch_size=2, pack=pack)))
    size = sum(value.nbytes for value in batch.values() if isinstance(value, torch.Tensor))
    assert estimates == [(pytest.approx(size, rel=0.02), len(batch))]
