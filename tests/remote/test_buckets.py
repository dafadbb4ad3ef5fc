"""Ranges with a budget, through the cache."""

from itertools import islice

import torch

from lightning_latents import BlockShuffle, Buckets, Field
from tests.remote.support import loader_of
from tests.support.clips import write_clips
from tests.support.states import saved


def test_a_run_with_a_budget_moves_from_a_disk_to_a_store(server, tmp_path):
    folder = write_clips(tmp_path / "clips", range(400))
    url = server.upload(tmp_path / "clips", "clips")
    fields = {"id": None, "tokens": Field(pad="bucket")}
    loading = {"bucket_by": Buckets("tokens", edges=3, budget=144), "shuffle": BlockShuffle(window_blocks=2)}
    local = loader_of(folder, loading, fields=fields)
    assert len(list(islice(local, 9))) == 9

    remote = loader_of(url, loading, fields=fields)
    remote.load_state_dict(saved(local))
    rest = list(remote)
    assert len({len(batch["id"]) for batch in rest}) == 3
    torch.testing.assert_close(rest, list(local))
