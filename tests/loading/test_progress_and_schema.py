"""`progress()` and `schema`, against the batches that a loader serves."""

import random
from collections import Counter

import pytest
import torch

from lightning_latents import Buckets, LatentDataModule, LatentDataset, LatentLoader, LatentWriter, Pack, Source
from tests.support.data import ids
from tests.support.steering import edited, length_of, loaders_of, random_config, source_of, write_sources

ROWS = {"a": 66, "b": 78}


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    return write_sources(tmp_path_factory.mktemp("steered"))


@pytest.mark.parametrize("kind", ["plain", "stripes", "buckets"])
def test_progress_counts_the_rows_of_all_ranks_and_none_that_was_passed_over(paths, kind):
    rng = random.Random(kind)
    config = edited(rng, random_config(rng, paths, kind), first_step=2)
    (whole,) = loaders_of(config, (1, 1))
    *_, one_rank = loaders_of(config, (3, 1))
    counts = Counter()
    for _ in range(5):
        for batch, _ in zip(whole, one_rank, strict=True):
            counts.update(map(source_of, batch["id"].tolist()))
            expected = {name: {"rows": counts[name], "passes": counts[name] / rows} for name, rows in ROWS.items()}
            assert whole.progress() == one_rank.progress() == expected

    (resumed,) = loaders_of(config, (1, 2))
    resumed.load_state_dict(whole.state_dict())
    assert resumed.progress() == expected


@pytest.mark.parametrize("settings", [{"pack": Pack("tokens", 9)}, {"bucket_by": Buckets("tokens", edges=[4, 8])}])
def test_progress_counts_the_tokens_of_whole_passes_exactly(paths, settings):
    loader = LatentLoader(LatentDataset(paths[0]), batch_size=4, drop_last=False, **settings)
    rows = [row for _ in range(2) for batch in ids(loader) for row in batch]
    assert loader.progress() == {"a": {"rows": 132, "passes": 2, "tokens": sum(map(length_of, rows))}}


def test_sources_of_one_name_are_told_apart(paths):
    halves = [Source(paths[0], where="side == 1"), Source(paths[0], where="side == 2")]
    assert list(LatentDataModule(halves, batch_size=4).progress()) == ["a #0", "a #1"]


@pytest.fixture
def latents(tmp_path):
    with LatentWriter(tmp_path / "latents") as writer:
        text = [torch.ones(row // 30 + 1, 3) for row in range(32)]
        writer.write({"id": torch.arange(32), "latent": torch.ones(32, 8, 2), "text": text, "name": ["x"] * 32})
    return tmp_path / "latents"


def halved(batch):
    return batch | {"latent": batch["latent"][:, :4].half() + torch.rand(())}


def test_the_schema_is_that_of_a_batch_after_the_transforms_and_moves_nothing(latents):
    data = LatentDataModule(latents, batch_size=4, device_transforms=[halved])
    generator = torch.get_rng_state()
    assert {name: (field.dtype, field.shape) for name, field in data.schema.items()} == {
        "id": (torch.int64, ()),
        "latent": (torch.float16, (4, 2)),
        "text": (torch.float32, (None, 3)),
        "name": (str, None),
    }
    assert torch.equal(torch.get_rng_state(), generator)
    assert ids(data.train_dataloader()) == ids(LatentLoader(LatentDataset(latents), batch_size=4))


def test_the_schema_has_the_form_of_tuples_and_of_packs(latents, paths):
    schema = LatentLoader(LatentDataset(latents), batch_size=4, as_tuple=["latent", "id"]).schema
    assert [field.shape for field in schema] == [(8, 2), ()]
    packed = LatentLoader(LatentDataset(paths[0]), batch_size=4, pack=Pack("tokens", 9))
    assert packed.schema.keys() == next(iter(packed)).keys()
    assert packed.schema["tokens"].shape == packed.schema["segment_ids"].shape == (9,)
