"""The path for pinned memory, with ordinary memory in its place. `tests/test_gpu.py` needs a device for the rest."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch

from lightning_latents import LatentDataset, LatentLoader
from tests.support.data import numbered


@pytest.mark.parametrize("num_workers", [0, 1])
def test_each_tensor_is_gathered_into_a_block_of_its_own_from_the_pinned_allocator(tmp_path, monkeypatch, num_workers):
    folder, blocks = numbered(tmp_path, 40), []
    np.save(tmp_path / "wide.npy", np.arange(40 * 50, dtype=np.float32).reshape(40, 50))
    dataset = LatentDataset(folder)
    expected = list(LatentLoader(dataset, batch_size=4))

    empty = torch.empty

    def allocate(*shape, pin_memory=False, **options):
        block = empty(*shape, **options)
        if pin_memory:
            blocks.append(block)
        return block

    monkeypatch.setattr(torch, "empty", allocate)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)
    batches = list(LatentLoader(dataset, batch_size=4, pin_memory=True, num_workers=num_workers))
    torch.testing.assert_close(batches, expected, rtol=0, atol=0)
    addresses = [tensor.data_ptr() for batch in batches for tensor in batch.values()]
    assert len(set(addresses)) == len(addresses)
    assert set(addresses) <= {block.data_ptr() for block in blocks}  # others may hold the next epoch's first batch
