"""Packs from an object store, with a cache that cannot hold it all."""

import re
from collections import Counter

import pytest

from lightning_latents import BlockShuffle, LatentsError, LatentsWarning
from tests.remote.support import Data, cache_size, loader_of
from tests.support.sequences import PACK, packs_of, random_lengths, sequences

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def rows(server, tmp_path_factory):
    """Each region of 64 packs spans several shards."""
    folder = tmp_path_factory.mktemp("packs") / "rows"
    sequences(folder, random_lengths(2400), shard_size="20KB")
    return Data(folder, server.upload(folder, "packs"))


@pytest.mark.parametrize("loading", [{"shuffle": BlockShuffle(window_blocks=1)}, {"mode": "eval"}], ids=str)
def test_the_advised_cache_gives_the_local_batches_with_one_download_of_each_shard(
    rows, proxy, tmp_path, caplog, loading
):
    loading = loading | {"pack": PACK, "loss_weight": "labels", "batch_size": 4}
    with pytest.warns(LatentsWarning, match="has to download every shard .* keep that folder"):
        too_small = loader_of(rows.url, loading, cache_limit=rows.size // 8)
    assert cache_size(tmp_path / "cache") <= rows.size // 8
    with pytest.raises(LatentsError, match="Set cache_limit to") as refusal:
        next(iter(too_small))
    limit = int(re.search(r"Set cache_limit to (\d+)", str(refusal.value))[1])
    assert limit < rows.size / 2

    remote = loader_of(rows.url, loading, cache_limit=limit)
    earlier = Counter(proxy.downloads())
    for batch, expected in zip(remote, loader_of(rows.folder, loading), strict=True):
        assert packs_of(batch) == packs_of(expected)
        assert batch["_loss_weight"] == expected["_loss_weight"]
        assert cache_size(tmp_path / "cache") <= limit
    remote.close()
    assert "no room" not in caplog.text
    assert (Counter(proxy.downloads()) - earlier).total() <= len(rows.shards) + 8  # and the next epoch's start
