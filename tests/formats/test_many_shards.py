"""More shards than the process may have descriptors or maps."""

import os
import resource

import numpy as np
import pytest

from lightning_latents import LatentDataset, LatentLoader, LatentsError
from lightning_latents.storage.files import fileset
from lightning_latents.storage.memory import maps
from tests.formats.arrays_support import encode, exit_codes, write

SHARDS = 150
MOST_MAPS = 64  # stands for vm.max_map_count


def in_files_of_their_own(shard, ids):
    return {f"{field}_shard{shard}.npy": ids for field in "xyz"}


LAYOUTS = {
    "npy": in_files_of_their_own,
    "safetensors": lambda shard, ids: {f"shard{shard}.safetensors": dict.fromkeys("xyz", ids)},
    "zip": lambda shard, ids: {f"{shard}.zip": {f"{i}.{field}.npy": i for i in ids for field in "xyz"}},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_epoch_stays_within_the_limits_on_descriptors_and_maps(layout, tmp_path, monkeypatch):
    for shard in range(SHARDS):
        write(tmp_path, LAYOUTS[layout](shard, np.arange(2) + 2 * shard))

    def read():
        maps.live_addresses.clear()
        mmap = maps.libc.mmap
        monkeypatch.setattr(fileset, "map_limit", lambda: MOST_MAPS // 2)
        monkeypatch.setattr(maps.libc, "mmap", lambda *args: mmap(*args) if mapped() < MOST_MAPS else maps.MAP_FAILED)
        most_descriptors = max(map(int, os.listdir("/proc/self/fd"))) + 16
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_descriptors, most_descriptors))
        batches = list(LatentLoader(LatentDataset(tmp_path), batch_size=20, metadata=True))
        assert all(batch[field].equal(batch["_row"]) for batch in batches for field in "xyz")
        assert sorted(row for batch in batches for row in batch["x"].tolist()) == list(range(2 * SHARDS))

    def mapped():
        return len(maps.live_addresses)

    assert exit_codes(read) == [0]


def test_a_shard_that_is_read_without_a_map_is_still_checked(tmp_path, monkeypatch):
    dataset = LatentDataset(
        write(tmp_path, in_files_of_their_own(0, np.arange(4)) | in_files_of_their_own(1, np.arange(4)))
    )
    monkeypatch.setattr(fileset, "map_limit", lambda: 0)
    assert dataset[7]["y"] == 3
    write(tmp_path, {"y_shard1.npy": encode("y.npy", np.arange(4))[:-1]})
    with pytest.raises(LatentsError, match=r"y_shard1\.npy has .* truncated"):
        dataset[7]
