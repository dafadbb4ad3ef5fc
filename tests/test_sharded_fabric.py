"""Fabric with a real sharded checkpoint and a real device mesh, on gloo."""

import os
import warnings

import pytest
import torch
from lightning.fabric import Fabric
from lightning.fabric.strategies import ModelParallelStrategy
from torch.distributed.fsdp import fully_shard

from lightning_latents import LatentDataModule, LatentsError, LatentsWarning
from tests.support.data import flat, numbered
from tests.support.ranks import run_ranks
from tests.trainer.judge import fit

ROWS = 52
STEPS = 10  # of 12 rows, so the third epoch has begun


def launch_mesh(tensor_parallel_size):
    def shard(model, mesh):
        return fully_shard(model, mesh=mesh["data_parallel"])

    devices = int(os.environ["WORLD_SIZE"])
    strategy = ModelParallelStrategy(shard, devices // tensor_parallel_size, tensor_parallel_size)
    fabric = Fabric(accelerator="cpu", devices=devices, strategy=strategy)
    fabric.launch()
    return fabric


def train(path, checkpoint, tensor_parallel_size, stop):
    """Each row has a weight, which falls by one each time that the row reaches an update. Returns the steps' rows."""
    warnings.simplefilter("error", LatentsWarning)
    fabric = launch_mesh(tensor_parallel_size)
    ranks = fabric.strategy.distributed_sampler_kwargs
    counts = torch.nn.Embedding.from_pretrained(torch.zeros(ROWS, 1), freeze=False)
    model = fabric.setup_module(counts)
    optimizer = fabric.setup_optimizers(torch.optim.SGD(model.parameters(), lr=1.0))
    data = LatentDataModule(path, global_batch_size=12, rank=ranks["rank"], world_size=ranks["num_replicas"])
    data.setup("fit")
    loader = fabric.setup_dataloaders(data.train_dataloader())

    state = {"model": model, "optimizer": optimizer, "data": None, "step": 0}
    if os.path.exists(checkpoint):
        fabric.load(checkpoint, state)
        loader.load_state_dict(state["data"])
    loader.check_ranks(step=state["step"])

    steps = []
    while loader.step < stop:
        for batch in loader:
            before = counts.weight.full_tensor().clone()
            fabric.backward(model(batch["id"]).sum() * ranks["num_replicas"])
            optimizer.step()
            optimizer.zero_grad()
            fallen = (before - counts.weight.full_tensor()).flatten().round().long()
            steps.append(torch.repeat_interleave(fallen).tolist())
            state["step"] += 1
            if state["step"] == stop:
                break
    state["data"] = loader.state_dict()
    fabric.save(checkpoint, state)
    return steps, (-counts.weight.full_tensor()).flatten().round().long().tolist()


def test_a_sharded_checkpoint_resumes_exactly_on_other_meshes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = numbered(tmp_path / "train", ROWS)
    unstopped = fit(LatentDataModule(path, global_batch_size=12), max_epochs=3, max_steps=STEPS).steps
    steps = []
    for world_size, tensor_parallel_size, stop in ((4, 2, 3), (2, 1, 8), (3, 1, STEPS)):
        new_steps, totals = run_ranks(train, world_size, path, "saved", tensor_parallel_size, stop)[-1]
        steps += new_steps
    assert any(name.endswith(".distcp") for name in os.listdir("saved"))
    assert steps == unstopped
    assert totals == torch.bincount(torch.tensor(flat(unstopped)), minlength=ROWS).tolist()


def make_both_mistakes(path, checkpoint):
    fabric = launch_mesh(tensor_parallel_size=2)
    model = fabric.setup_module(torch.nn.Linear(3, 2))
    first, second = (LatentDataModule(path, batch_size=4).train_dataloader() for _ in range(2))
    with pytest.warns(LatentsWarning, match="several ranks work on one batch.* Pass the data-parallel rank="):
        next(iter(fabric.setup_dataloaders(first)))

    fabric.save(checkpoint, {"model": model, "loader": first, "step": 1})
    state = {"model": model, "loader": second, "step": 0}
    fabric.load(checkpoint, state)
    with pytest.raises(LatentsError, match=r"state was not restored.* A sharded checkpoint"):
        second.check_ranks(step=state["step"])


def test_the_worlds_rank_on_a_mesh_and_a_loader_saved_as_an_object_are_both_noticed(tmp_path):
    run_ranks(make_both_mistakes, 2, numbered(tmp_path / "train", ROWS), tmp_path / "saved")
