import os
import threading
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

from lightning_latents import BlockShuffle, LatentDataset, LatentLoader, LatentWriter, Source

SERVER = os.environ.get("TEST_S3_SERVER", "moto")
FIXTURES = Path(__file__).parents[1] / "fixtures"
SHARD_ROWS = 64
WINDOW = BlockShuffle(window_blocks=2)

heavy = pytest.mark.skipif(SERVER == "moto", reason="runs against SeaweedFS: make test-remote")


@dataclass
class Data:
    folder: Path
    url: str

    @property
    def shards(self):
        return sorted(self.folder.glob("*.safetensors"))

    @property
    def size(self):
        return sum(path.stat().st_size for path in self.shards)

    @property
    def rows(self):
        return len(self.shards) * SHARD_ROWS

    def shards_of(self, ids):
        names = [path.name for path in self.shards]
        return {names[row // SHARD_ROWS] for row in ids}


def latents(ids, width):
    return (ids[:, None] * 7 + torch.arange(width)).float()


def write_shards(folder, count, *, width=128, first=0):
    with LatentWriter(folder, shard_size=SHARD_ROWS * (4 * width + 8)) as writer:
        for start in range(first, first + count * SHARD_ROWS, SHARD_ROWS):
            ids = torch.arange(start, start + SHARD_ROWS)
            writer.write({"id": ids, "latent": latents(ids, width)})
    assert len(list(folder.glob("*.safetensors"))) == count
    return folder


def loader_of(path, loading=None, **source):
    return LatentLoader(
        LatentDataset(Source(path, **source)), **{"batch_size": 16, "shuffle": WINDOW} | (loading or {})
    )


def checked_ids(batches):
    """Each batch's ids, once its content is known to be right."""
    found = []
    for batch in batches:
        assert torch.equal(batch["latent"], latents(batch["id"], batch["latent"].shape[1]))
        found.append(batch["id"].tolist())
    return found


def flat(batches):
    return [row for batch in batches for row in batch]


def cached_files(cache):
    """The size of each whole shard, by name."""
    sizes = {}
    for path in (Path(cache) / "fetched").glob("[!.]*"):
        with suppress(FileNotFoundError):
            sizes[path.name] = path.stat().st_size
    return sizes


def partial_files(cache):
    return list(Path(cache).glob("fetched/.work/*.partial"))


def cache_size(cache):
    """With the room reserved for downloads. A listing is not atomic, so it looks twice."""

    def look():
        reserved = (path.name.split(".") for path in partial_files(cache))
        return {name: int(size) for *_, name, size, _ in reserved} | cached_files(cache)

    first, second = look(), look()
    return sum(size for name, size in first.items() if name in second)


def wait_for_fetchers():
    """Downloads that are under way go on after an epoch."""
    for name in ("lightning-latents-planner", "lightning-latents-fetcher"):
        for thread in threading.enumerate():
            if thread.name == name and thread.is_alive():
                thread.join(60)
