"""`PrecomputeLatents` in one process: its inputs, outputs and refusals."""

import os
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch import LightningDataModule
from torch.utils.data import DataLoader, IterableDataset, SubsetRandomSampler

from lightning_latents import LatentDataset, LatentLoader, LatentsError, PrecomputeLatents, SkipRow, Source
from lightning_latents.cli import main
from lightning_latents.formats.latents.manifest import MANIFEST
from lightning_latents.trainer.precompute.batches import Batches
from tests.writing.encoding import Encoder, Numbers, predict, trainer_for
from tests.writing.rows import batch_of, expected_rows, read_rows, rows_of, snapshot, write_rows


def numbers(count=10, **options):
    return DataLoader(Numbers(count), **{"batch_size": 4} | options)


@given(ends=st.sets(st.integers(0, 60)), size=st.integers(1, 9), world_size=st.integers(1, 7))
def test_ranks_share_the_missing_rows_evenly(ends, size, world_size):
    ends = sorted(ends)
    runs = list(map(range, ends[::2], ends[1::2]))
    shares = [Batches(runs, size).share(rank, world_size) for rank in range(world_size)]
    batches = [batch for share in shares for batch in share]
    assert [row for batch in batches for row in batch] == [row for run in runs for row in run]
    assert all(batch[0] // size == batch[-1] // size for batch in batches)
    assert [len(share) for share in shares] == [len(list(share)) for share in shares]
    assert max(map(len, shares)) - min(map(len, shares)) <= 1


@pytest.mark.parametrize("options", [{}, {"shuffle": True, "drop_last": True}, {"num_workers": 2}])
def test_every_row_is_stored_in_the_order_of_the_dataset(tmp_path, options):
    predict(tmp_path, numbers(**options))
    assert read_rows(tmp_path) == expected_rows(range(10))


def test_a_loader_without_batches_keeps_its_collate_fn(tmp_path):
    predict(tmp_path, numbers(batch_size=None, collate_fn=lambda index: torch.tensor([index + 5])))
    assert read_rows(tmp_path) == expected_rows(range(5, 15))


def test_a_lone_tensor_from_a_datamodule_is_the_field_latent(tmp_path):
    data = LightningDataModule.from_datasets(predict_dataset=Numbers(5), batch_size=2)
    trainer_for(PrecomputeLatents(tmp_path)).predict(Encoder(torch.tensor), datamodule=data)
    assert read_rows(tmp_path) == rows_of({"latent": torch.arange(5)})


def test_a_rerun_with_another_batch_size_goes_on_after_an_error(tmp_path):
    def fail_at_eight(ids):
        return batch_of(ids) | {"latent": batch_of(ids)["latent"] / (ids[0] != 8)}

    with pytest.raises(LatentsError, match="'latent' of row 8 holds NaN"):
        predict(tmp_path, numbers(20), fail_at_eight)
    assert predict(tmp_path, numbers(20, batch_size=5)) == [[8, 9], [*range(10, 15)], [*range(15, 20)]]
    assert read_rows(tmp_path) == expected_rows(range(20))


def test_a_limit_on_batches_leaves_the_folder_unfinished(tmp_path):
    with pytest.warns(UserWarning, match="left 6 of 10 rows"):
        predict(tmp_path, numbers(), trainer={"limit_predict_batches": 1})
    assert not (tmp_path / MANIFEST).exists()
    assert predict(tmp_path, numbers(), trainer={"limit_predict_batches": 2}) == [[4, 5, 6, 7], [8, 9]]
    assert read_rows(tmp_path) == expected_rows(range(10))


def test_save_interval_stores_shards_that_are_not_full(tmp_path):
    predict(tmp_path, numbers(), save_interval=0)
    assert len(list(tmp_path.glob("*.safetensors"))) == 3


def test_only_overwrite_replaces_another_dataset(tmp_path):
    predict(tmp_path, numbers(), provenance={"encoder": "a"})
    before = snapshot(tmp_path)
    with pytest.raises(LatentsError, match=r"'a'.*'b'.*overwrite=True"):
        predict(tmp_path, numbers(), provenance={"encoder": "b"})
    assert snapshot(tmp_path) == before
    predict(tmp_path, numbers(3), provenance={"encoder": "b"}, overwrite=True)
    assert read_rows(Source(tmp_path, expect={"encoder": "b"})) == expected_rows(range(3))


def test_a_finished_folder_that_lost_a_shard_is_not_called_finished(tmp_path):
    predict(tmp_path, numbers())
    next(tmp_path.glob("*.safetensors")).unlink()
    with pytest.raises(LatentsError, match="went missing"):
        predict(tmp_path, numbers())


def test_the_trainer_is_left_as_it_was(tmp_path):
    trainer = trainer_for(callback := PrecomputeLatents(tmp_path))
    trainer.predict(Encoder(), numbers())
    trainer.predict(Encoder(), numbers())
    trainer.callbacks.remove(callback)
    assert len(trainer.predict(Encoder(), numbers())) == 3


class Stream(IterableDataset):
    def __iter__(self):
        yield 0


class OwnIteration(DataLoader):
    def __iter__(self):
        return (batch + 1 for batch in super().__iter__())


@pytest.mark.parametrize(
    ("loader", "message"),
    [
        (DataLoader(Stream()), "map-style"),
        (numbers(0), "no rows"),
        ([numbers(), numbers()], "one DataLoader"),
        (numbers(sampler=SubsetRandomSampler([1, 2])), "cannot follow a SubsetRandomSampler"),
        (DataLoader(Numbers(4), batch_sampler=[[0, 4], [1, 2]]), r"from 0 to 3, but the list gives the batch \[0, 4\]"),
        (DataLoader(Numbers(4), batch_sampler=[[(0, 256)]]), "needs row numbers"),
        (OwnIteration(Numbers(4)), "its own __iter__"),
    ],
)
def test_an_input_that_cannot_be_resumed_is_refused(tmp_path, loader, message):
    with pytest.raises(LatentsError, match=message):
        predict(tmp_path, loader)
    assert not snapshot(tmp_path)


@pytest.mark.parametrize(
    ("step", "message"),
    [(lambda ids: batch_of(ids[1:]), "4 rows as input, but 3 as output"), (tuple, "returned a tuple at row 0")],
)
def test_an_output_that_does_not_match_the_input_is_refused(tmp_path, step, message):
    with pytest.raises(LatentsError, match=message):
        predict(tmp_path, numbers(), step)


def doubled(row):
    return {"id": row["id"] * 2}


@pytest.mark.parametrize("num_workers", [0, 1])
def test_a_latent_loader_gives_the_missing_rows_of_several_sources(tmp_path, num_workers):
    path = write_rows(tmp_path / "in", 30)
    dataset = LatentDataset([Source(path, where="10 <= id and id < 17"), Source(path, where="id >= 17")])
    options = {"mode": "eval", "eval_transform": doubled, "num_workers": num_workers}
    with pytest.warns(UserWarning, match="unfinished"):
        predict(tmp_path / "out", LatentLoader(dataset, batch_size=4, **options), trainer={"limit_predict_batches": 1})
    batches = predict(tmp_path / "out", LatentLoader(dataset, batch_size=5, **options))
    assert batches == [[28], *(list(range(start, start + 10, 2)) for start in (30, 40, 50))]
    assert read_rows(tmp_path / "out") == expected_rows(range(20, 60, 2))


def test_a_row_that_a_transform_skips_is_left_out(tmp_path):
    def skip_five(row):
        if row["id"] == 5:
            raise SkipRow
        return row

    dataset = LatentDataset(write_rows(tmp_path / "in", 8))
    predict(tmp_path / "out", LatentLoader(dataset, batch_size=4, mode="eval", eval_transform=skip_five))
    assert read_rows(tmp_path / "out") == expected_rows([0, 1, 2, 3, 4, 6, 7])


def test_the_command_encodes_from_a_config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["lightning-latents", "predict", "--config", "encode.yaml"])
    monkeypatch.setattr("sys.path", list(sys.path))
    monkeypatch.setattr("os.environ", os.environ.copy())
    write_rows(tmp_path / "in", 10)
    (tmp_path / "encode.yaml").write_text(
        """
        model: tests.writing.encoding.Encoder
        data: {predict: in, batch_size: 4}
        trainer:
          accelerator: cpu
          logger: false
          callbacks:
          - class_path: lightning_latents.PrecomputeLatents
            init_args: {path: out, shard_size: 1kB, provenance: {encoder: ramp, scale: 0.5}}
        """
    )
    assert main() == 0
    assert read_rows(Source("out", expect={"encoder": "ramp", "scale": 0.5})) == expected_rows(range(10))


def test_the_other_import_name_of_lightning(tmp_path):
    import pytorch_lightning

    from lightning_latents.pytorch_lightning import PrecomputeLatents

    class Module(pytorch_lightning.LightningModule):
        def predict_step(self, batch):
            return batch_of(batch.tolist())

    callbacks = [PrecomputeLatents(tmp_path)]
    pytorch_lightning.Trainer(accelerator="cpu", logger=False, callbacks=callbacks).predict(Module(), numbers())
    assert read_rows(tmp_path) == expected_rows(range(10))
