"""`PrecomputeLatents` on real gloo ranks."""

import json
import os
import random
import signal

import pytest
from torch.utils.data import DataLoader

from lightning_latents import LatentDataModule, LatentDataset, LatentsError, PrecomputeLatents, Source
from lightning_latents.formats.latents.manifest import MANIFEST
from tests.support.ranks import launch, run_ranks
from tests.writing.encoding import Encoder, Numbers, encode, trainer_for
from tests.writing.rows import expected_rows, read_rows, snapshot, write_rows


def stored_rows(path):
    shards = [json.loads(record.read_text())["shard"] for record in path.glob(".latents-progress/*.json")]
    return {row for shard in shards for row in range(shard["first_row"], shard["first_row"] + shard["rows"])}


def assert_rerun_encodes_only_the_rest(path, count, world_size):
    missing = [] if (path / MANIFEST).exists() else sorted(set(range(count)) - stored_rows(path))
    results = run_ranks(encode, world_size, path, count)
    assert [row for loaded, _ in results for row in loaded] == missing
    assert [row for _, batches in results for batch in batches for row in batch] == missing
    assert read_rows(path) == expected_rows(range(count))
    return missing


@pytest.mark.parametrize(("world_size", "nodes", "count"), [(3, 1, 41), (4, 2, 5)])
def test_each_row_is_encoded_and_stored_once_in_input_order(tmp_path, world_size, nodes, count):
    results = run_ranks(encode, world_size, tmp_path, count, nodes=nodes)
    whole_run = [list(range(start, min(start + 4, count))) for start in range(0, count, 4)]
    assert [batch for _, batches in results for batch in batches] == whole_run
    counts = [len(batches) for _, batches in results]
    assert max(counts) - min(counts) == 1
    assert read_rows(Source(tmp_path, expect={"encoder": "ramp"})) == expected_rows(range(count))
    assert all(name == MANIFEST or name.endswith(".safetensors") for name in snapshot(tmp_path))


def test_a_finished_folder_is_left_as_it_is(tmp_path):
    run_ranks(encode, 1, tmp_path, 9)
    before = snapshot(tmp_path)
    assert run_ranks(encode, 2, tmp_path, 9) == [([], [])] * 2
    assert all("for 9 rows, but this run has 10" in rank.error for rank in launch(encode, 2, tmp_path, 10))
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("seed", range(4))
def test_after_a_kill_at_a_random_moment_other_ranks_encode_only_the_rest(tmp_path, seed):
    rng = random.Random(seed)
    first, second = rng.sample([1, 2, 3], 2)
    victim = rng.randrange(first)
    outcomes = launch(encode, first, tmp_path, 93, ("kill", victim, rng.randrange(12, 40), 0))
    assert outcomes[victim].exit_code == -signal.SIGKILL
    with pytest.raises(LatentsError, match="unfinished"):
        LatentDataset(tmp_path)
    assert assert_rerun_encodes_only_the_rest(tmp_path, 93, second)


def test_after_a_full_disk_other_ranks_encode_only_the_rest(tmp_path):
    outcomes = launch(encode, 2, tmp_path, 61, ("full disk", 40))
    assert "No space left on device" in outcomes[1].error
    assert outcomes[0].error
    missing = assert_rerun_encodes_only_the_rest(tmp_path, 61, 3)
    assert missing[:4] == [40, 41, 42, 43]


def test_sigterm_stores_what_was_encoded(tmp_path):
    (outcome,) = launch(encode, 1, tmp_path, 30, ("sigterm", 9), {"shard_size": "1MB"})
    assert "SystemExit: 143" in outcome.error
    assert stored_rows(tmp_path) == set(range(12))


def test_ranks_that_disagree_stop_early(tmp_path):
    outcomes = launch(encode, 2, tmp_path / "a", 40, ("other length",))
    assert "Rank 1 has 41 rows in batches of 4, but rank 0 has 40" in outcomes[1].error
    outcomes = launch(encode, 2, tmp_path / "b", 40, ("other dtype",))
    assert "'id' is int32 of shape () in rank 1, but int64" in outcomes[1].error
    assert outcomes[0].error
    assert not list(tmp_path.glob(f"*/{MANIFEST}"))


def encode_with_forked_ranks(path):
    for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK", "TORCHELASTIC_RUN_ID"):
        del os.environ[name]
    trainer = trainer_for(PrecomputeLatents(path), devices=2, strategy="ddp_fork")
    trainer.predict(Encoder(), DataLoader(Numbers(11), batch_size=2, num_workers=1))


def test_ranks_that_lightning_starts_itself(tmp_path):
    run_ranks(encode_with_forked_ranks, 1, tmp_path)
    assert read_rows(tmp_path) == expected_rows(range(11))


def encode_stored_rows(path):
    data = LatentDataModule(predict=path / "in", batch_size=4)
    trainer = trainer_for(PrecomputeLatents(path / "out"), devices=3, strategy="ddp", enable_progress_bar=True)
    trainer.predict(encoder := Encoder(), data)
    return encoder.batches


def test_our_datamodule_as_the_input(tmp_path):
    write_rows(tmp_path / "in", 7)
    assert run_ranks(encode_stored_rows, 3, tmp_path) == [[[0, 1, 2, 3]], [[4, 5, 6]], []]
    assert read_rows(tmp_path / "out") == expected_rows(range(7))
