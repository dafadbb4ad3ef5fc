"""Batch samplers and `bucket_by` as the input of `PrecomputeLatents`."""

import json
import os
import random
import resource
import signal
from itertools import cycle

import pytest
import torch
from torch.utils.data import DataLoader

from lightning_latents import (
    LatentDataModule,
    LatentDataset,
    LatentLoader,
    LatentsError,
    LatentsWarning,
    LatentWriter,
    PrecomputeLatents,
    SkipRow,
)
from lightning_latents.formats.latents.manifest import MANIFEST
from tests.support.ranks import launch, run_ranks
from tests.writing.corpus import SHAPES, buckets, precompute_with, skipped_in, stored, undisturbed
from tests.writing.encoding import Encoder, Numbers, predict, trainer_for
from tests.writing.rows import batch_of, expected_rows, read_rows, snapshot


def test_the_model_gets_the_samplers_batches_and_rows_are_stored_in_input_order(tmp_path):
    batches = buckets(50, seed=0)
    assert predict(tmp_path, DataLoader(Numbers(50), batch_sampler=batches), shard_size=1000) == batches
    assert read_rows(tmp_path) == expected_rows(range(50))
    assert json.loads((tmp_path / MANIFEST).read_text())["version"] == 1
    assert all(name == MANIFEST or name.endswith(".safetensors") for name in snapshot(tmp_path))


@pytest.mark.parametrize(
    ("options", "batches"),
    [
        ({"batch_sampler": [[3, 1], [], [0, 2, 3]]}, [[3, 1], [0, 2]]),
        ({"batch_sampler": cycle([[3, 1], [0, 2]])}, [[3, 1], [0, 2]]),
        ({"batch_sampler": [torch.tensor([2, 0, 1, 3])]}, [[2, 0, 1, 3]]),
        ({"sampler": [3, 0, 2, 1], "batch_size": 3, "drop_last": True}, [[3, 0, 2], [1]]),
    ],
)
def test_each_row_is_encoded_once_whatever_the_sampler_repeats(tmp_path, options, batches):
    assert predict(tmp_path, DataLoader(Numbers(4), **options)) == batches
    assert read_rows(tmp_path) == expected_rows(range(4))


def test_rows_that_the_sampler_drops_are_encoded_alone(tmp_path):
    with pytest.warns(LatentsWarning, match=r"leaves out 2 of the 4 rows \(0, 2\).*drop_last"):
        assert predict(tmp_path, DataLoader(Numbers(4), batch_sampler=[[3, 1]])) == [[3, 1], [0], [2]]
    assert read_rows(tmp_path) == expected_rows(range(4))


@pytest.mark.parametrize("then", [{"batch_sampler": buckets(30, 5, seed=1)}, {"batch_size": 7}])
def test_a_rerun_with_other_batches_encodes_only_what_is_missing(tmp_path, then):
    with pytest.warns(LatentsWarning, match="left 16 of 30 rows"):
        loader = DataLoader(Numbers(30), batch_sampler=buckets(30, seed=0))
        first = predict(tmp_path, loader, trainer={"limit_predict_batches": 4})
    second = predict(tmp_path, DataLoader(Numbers(30), **then))
    assert sorted(row for batch in first + second for row in batch) == list(range(30))
    assert read_rows(tmp_path) == expected_rows(range(30))


def write_pictures(path, rows):
    with LatentWriter(path) as writer:
        writer.write({"id": torch.arange(rows), "image": [torch.ones(SHAPES[row % 3]) for row in range(rows)]})
    return path


class OneShape(Encoder):
    def predict_step(self, batch, batch_idx):
        assert batch["image"].shape == (len(batch["id"]), *SHAPES[batch["id"][0] % 3])
        return super().predict_step(batch, batch_idx)


def without_nine(row):
    if row["id"] == 9:
        raise SkipRow("nine")
    return row


def not_four(ids):
    if 4 in ids:
        raise SkipRow("four")
    return batch_of(ids)


@pytest.mark.parametrize("num_workers", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_bucket_by_gives_full_batches_of_one_shape_also_after_a_stop(tmp_path, num_workers):
    dataset = LatentDataset(write_pictures(tmp_path / "in", 18))
    options = {"mode": "eval", "bucket_by": "image", "eval_transform": without_nine, "num_workers": num_workers}
    first, second = OneShape(), OneShape(not_four)
    callback = PrecomputeLatents(tmp_path / "out")
    with pytest.warns(LatentsWarning, match="unfinished"):
        trainer_for(callback, limit_predict_batches=1).predict(first, LatentLoader(dataset, batch_size=2, **options))
    trainer_for(callback).predict(second, LatentLoader(dataset, batch_size=3, **options))
    assert first.batches == [[0, 3]]
    assert second.batches == [[6], [12, 15], [1, 4, 7], [1], [4], [7], [10, 13, 16], [2, 5, 8], [11, 14, 17]]
    assert read_rows(tmp_path / "out") == expected_rows(row for row in range(18) if row not in (4, 9))


def encode_buckets_of_a_datamodule(path):
    data = LatentDataModule(predict=path / "in", global_batch_size=6, bucket_by="image")
    trainer_for(PrecomputeLatents(path / "out"), devices=2, strategy="ddp").predict(encoder := OneShape(), data)
    return encoder.batches


@pytest.mark.slow
def test_ranks_share_the_buckets_of_a_datamodule(tmp_path):
    write_pictures(tmp_path / "in", 11)
    batches = run_ranks(encode_buckets_of_a_datamodule, 2, tmp_path)
    assert batches == [[[0, 3, 6], [9], [1, 4, 7]], [[10], [2, 5, 8]]]
    assert read_rows(tmp_path / "out") == expected_rows(range(11))


def encode_own_share(path):
    batches = buckets(30, seed=0)[int(os.environ["RANK"]) :: 2]
    return predict(path, DataLoader(Numbers(30), batch_sampler=batches), trainer={"devices": 2, "strategy": "ddp"})


@pytest.mark.slow
def test_a_sampler_may_give_each_rank_only_its_share(tmp_path):
    first, second = run_ranks(encode_own_share, 2, tmp_path)
    assert sorted(first + second) == sorted(buckets(30, seed=0))
    assert read_rows(tmp_path) == expected_rows(range(30))


def recorded_rows(path):
    """The rows that a rerun need not load, read from the writer's records."""
    rows = set()
    for file in path.glob(".latents-progress/*.json"):
        record = json.loads(file.read_text())
        skipped = {entry["input"] for entry in record["skipped"]}
        rows |= skipped | set(record.get("pile", {}).get("rows", ()))
        if record.get("shard"):
            after = [row for row in range(record["shard"]["first_row"], 1000) if row not in skipped]
            rows.update(after[: record["shard"]["rows"]])
    return rows


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_after_a_kill_other_ranks_end_in_the_rows_of_an_undisturbed_run(tmp_path, seed):
    rng = random.Random(seed)
    first, second = rng.sample([1, 2, 3], 2)
    old_rows = 30 * (seed % 2)
    options = {"bucketed": seed % 3 > 0, "append": bool(old_rows), "shard_size": 600}
    if old_rows:
        precompute_with(tmp_path, old_rows, options)
    victim = rng.randrange(first)
    fault = (victim, rng.randrange(10, 80 if options["bucketed"] else 30) + old_rows * (victim == 0), 0)
    outcomes = launch(precompute_with, first, tmp_path, 120, options | {"fault": fault})
    assert outcomes[victim].exit_code == -signal.SIGKILL
    if old_rows:
        assert stored(tmp_path) == undisturbed(old_rows)
    else:
        with pytest.raises(LatentsError, match="unfinished"):
            LatentDataset(tmp_path)

    missing = set(range(old_rows, 120)) - recorded_rows(tmp_path)
    results = run_ranks(precompute_with, second, tmp_path, 120, options)
    assert {row for loaded, _ in results for row in loaded} - {old_rows - 1} == missing
    assert stored(tmp_path) == undisturbed(120)
    assert json.loads((tmp_path / MANIFEST).read_text())["skipped"] == skipped_in(120)


def precompute_on_a_small_disk(path, largest_file, options):
    """The kernel refuses to let a file grow beyond a size, as a full disk would."""
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (largest_file, largest_file))
    precompute_with(path, 90, options)


@pytest.mark.slow
@pytest.mark.parametrize(("largest_file", "is_encoded"), [(800, False), (1700, True)])
def test_after_a_full_disk_other_ranks_end_in_the_rows_of_an_undisturbed_run(tmp_path, largest_file, is_encoded):
    outcomes = launch(precompute_on_a_small_disk, 2, tmp_path, largest_file, {})
    assert any("Cannot write to" in outcome.error for outcome in outcomes)
    assert not (tmp_path / MANIFEST).exists()
    results = run_ranks(precompute_with, 3, tmp_path, 90, {})
    assert all(not loaded for loaded, _ in results) == is_encoded
    assert stored(tmp_path) == undisturbed(90)
