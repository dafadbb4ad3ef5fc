"""A resume on a dataset that was appended to carries on with the old rows, and then takes in the new ones."""

import json
from itertools import islice

import pytest
import torch
import yaml

from lightning_latents import BlockShuffle, LatentDataModule, LatentsError, LatentWriter, Pack, Source
from lightning_latents.cli import main

SETTINGS = {
    "plain": {},
    "unshuffled": {"shuffle": False},
    "shards": {"shuffle": BlockShuffle(window_blocks=2)},
    "stripes": {"shuffle": BlockShuffle(4, window_blocks=2, stripes=2)},
    "buckets": {"bucket_by": "side", "shuffle": "block"},
    "held out": {"val_fraction": 0.2},
}


def write(folder, ids):
    with LatentWriter(folder, append=True, shard_size=200) as writer:
        tokens = [torch.ones(1 + row % 3) for row in ids]
        writer.write({"id": list(ids), "side": [row // 7 % 2 for row in ids], "tokens": tokens})


def resumed(folder, state=None, **settings):
    settings = {"batch_size": 1, "on_data_change": "continue"} | settings
    loader = LatentDataModule(folder, **settings).train_dataloader()
    if state:
        loader.load_state_dict(json.loads(json.dumps(state)))
    return loader


def ids(loader, steps=None):
    return [row for batch in islice(loader, steps) for row in batch["id"].tolist()]


@pytest.mark.parametrize("epoch", [0, 2])
@pytest.mark.parametrize("settings", SETTINGS.values(), ids=SETTINGS)
def test_an_epoch_with_two_appends_has_each_row_once(tmp_path, settings, epoch):
    write(tmp_path, range(40))
    loader = resumed(tmp_path, **settings)
    loader.set_epoch(epoch)
    seen = ids(loader, 9)
    state = loader.state_dict()
    planned = ids(loader)

    write(tmp_path, range(40, 55))
    loader = resumed(tmp_path, state, **settings)
    assert loader.progress()[tmp_path.name]["rows"] == 9
    seen += ids(loader, 5)
    write(tmp_path, range(55, 64))
    loader = resumed(tmp_path, loader.state_dict(), **settings)
    seen += ids(loader, 20)
    loader = resumed(tmp_path, loader.state_dict(), **settings, on_data_change="error")
    seen += ids(loader)

    everything = sorted(ids(resumed(tmp_path, **settings)))
    assert sorted(seen) == everything
    for side in (0, 1):
        old = [row for row in seen[9:] if row < 40 and row // 7 % 2 == side]
        assert old == [row for row in planned if row // 7 % 2 == side]
    assert sorted(ids(loader)) == everything
    assert "earlier" not in json.dumps(loader.state_dict()["lanes"])


@pytest.mark.timeout(120)
@pytest.mark.parametrize("shuffle", [True, BlockShuffle(4, window_blocks=2, stripes=2)], ids=["full", "stripes"])
def test_a_grown_mixture_has_the_same_steps_on_other_ranks_and_with_workers(tmp_path, shuffle):
    write(tmp_path / "a", range(40))
    write(tmp_path / "b", range(100, 120))
    sources = [tmp_path / "a", tmp_path / "b"]
    settings = {"batch_size": None, "global_batch_size": 4, "shuffle": shuffle}
    loader = resumed(sources, **settings)
    seen = ids(loader, 3)
    state = loader.state_dict()
    write(tmp_path / "a", range(40, 52))

    alone = [sorted(batch["id"].tolist()) for batch in resumed(sources, state, **settings)]
    ranks = [resumed(sources, state, rank=rank, world_size=2, num_workers=rank, **settings) for rank in (0, 1)]
    assert [sorted(ids(step)) for step in zip(*ranks, strict=True)] == alone
    assert sorted(seen + [row for step in alone for row in step]) == [*range(52), *range(100, 120)]


def test_the_order_after_an_append_is_pinned(tmp_path):
    write(tmp_path, range(10))
    loader = resumed(tmp_path)
    ids(loader, 3)
    write(tmp_path, range(10, 25))
    later = ids(resumed(tmp_path, loader.state_dict()))
    assert later == [2, 8, 7, 3, 9, 4, 5, 16, 24, 23, 10, 11, 12, 18, 21, 17, 13, 19, 14, 15, 22, 20]


def test_a_new_seed_with_the_append_repeats_no_row(tmp_path):
    write(tmp_path, range(40))
    loader = resumed(tmp_path)
    seen = ids(loader, 9)
    write(tmp_path, range(40, 50))
    assert sorted(seen + ids(resumed(tmp_path, loader.state_dict(), seed=1))) == list(range(50))


def test_a_weighted_source_ends_its_pass_first(tmp_path):
    write(tmp_path, range(40))
    source = Source(tmp_path, weight=1)
    loader = resumed(source, epoch_size=200)
    seen = ids(loader, 50)[40:]
    write(tmp_path, range(40, 50))
    later = ids(resumed(source, loader.state_dict(), epoch_size=200))
    assert len(later) == 150
    assert sorted(seen + later[:40]) == sorted(later[40:90]) == list(range(50))


def test_growth_is_a_change_and_packs_start_anew(tmp_path):
    write(tmp_path, range(40))
    pack = Pack("tokens", 6)
    plain, packed = resumed(tmp_path), resumed(tmp_path, pack=pack)
    ids(plain, 3), ids(packed, 3)
    write(tmp_path, range(40, 50))
    with pytest.raises(LatentsError, match="has grown from 40 to 50 rows"):
        resumed(tmp_path, plain.state_dict(), on_data_change="error")
    with pytest.raises(LatentsError, match="counts as new"):
        resumed(tmp_path, packed.state_dict(), pack=pack, on_data_change="error")


def test_trace_sees_across_the_append(tmp_path, capsys):
    folder = tmp_path / "data"
    write(folder, range(40))
    loader = resumed(folder)
    seen = ids(loader, 9)
    write(folder, range(40, 50))
    loader = resumed(folder, loader.state_dict())
    seen += ids(loader) + ids(loader, 20)
    torch.save({"loader": loader.state_dict()}, tmp_path / "last.pt")
    (tmp_path / "config.yaml").write_text(yaml.dump({"train": str(folder), "batch_size": 1}))

    def trace(*flags):
        assert main(["trace", str(tmp_path / "config.yaml"), str(tmp_path / "last.pt"), "--json", *flags]) == 0
        return json.loads(capsys.readouterr().out)

    assert [batch["rows"][0]["row"] for batch in trace("--step", "0", "--count", "70")["batches"]] == seen
    for row in (seen[3], seen[20], 45):
        steps = [entry["step"] for entry in trace("--row", str(row))["steps"]]
        assert steps == [step for step, found in enumerate(seen) if found == row]
