"""A loader's settings are read once, and nobody is left to believe otherwise."""

import inspect
import warnings

import pytest
import torch

from lightning_latents import BlockShuffle, LatentLoader, LatentsWarning, Pack
from tests.support.data import ids

OTHER_VALUES = {
    "global_batch_size": 8,
    "mode": "eval",
    "accumulate": 2,
    "rank": 1,
    "world_size": 2,
    "device": "meta",
    "shuffle": False,
    "seed": 1,
    "epoch_size": 8,
    "bucket_by": "id",
    "pack": Pack("x", 8),
    "loss_weight": "rows",
    "skip_steps": {1: 2},
    "transform": print,
    "eval_transform": print,
    "collate_fn": list,
    "batch_transforms": [print],
    "device_transforms": [print],
    "as_tuple": ["id"],
    "max_skipped": 0.1,
    "pad_eval": True,
    "num_workers": 2,
    "pin_memory": True,
    "prefetch_factor": 7,
    "timeout": 9,
    "metadata": True,
    "reseed": True,
    "on_data_change": "restart",
}
REFUSED_AS_BY_PYTORCH = {
    "dataset": [],
    "batch_size": 8,
    "drop_last": False,
    "persistent_workers": True,
    "multiprocessing_context": "spawn",
    "sampler": range(3),
    "batch_sampler": [[0]],
}


def test_these_tests_cover_every_argument():
    assert set(inspect.signature(LatentLoader).parameters) == {*OTHER_VALUES, *REFUSED_AS_BY_PYTORCH, "worker_init_fn"}


@pytest.mark.parametrize("name", OTHER_VALUES)
def test_assigning_another_value_warns_once_and_changes_no_batch(dataset, name):
    loader = LatentLoader(dataset, batch_size=4)
    with pytest.warns(LatentsWarning, match=rf"LatentLoader\.{name} has no effect.*Pass {name}=") as caught:
        setattr(loader, name, OTHER_VALUES[name])
        setattr(loader, name, OTHER_VALUES[name])
    assert len(caught) == 1
    assert ids(loader) == ids(LatentLoader(dataset, batch_size=4))


@pytest.mark.parametrize("name", REFUSED_AS_BY_PYTORCH)
def test_what_a_dataloader_refuses_to_have_assigned_is_refused(dataset, name):
    with pytest.raises(ValueError, match=name):
        setattr(LatentLoader(dataset, batch_size=4), name, REFUSED_AS_BY_PYTORCH[name])


def test_assigning_to_its_samplers_warns_with_both_values(dataset):
    loader = LatentLoader(dataset, batch_size=4)
    with pytest.warns(LatentsWarning, match="Assigning 8 to LatentLoader.batch_sampler.batch_size .* stays 4"):
        loader.batch_sampler.batch_size = 8
    with pytest.warns(LatentsWarning, match="Assigning False to LatentLoader.sampler.shuffle .* stays True"):
        loader.sampler.shuffle = False


def test_a_subclass_may_keep_its_arguments_as_attributes(dataset):
    given = {"shuffle": "block", "seed": 3, "device": "cpu", "rank": None, "batch_transforms": [print], "mode": "train"}
    loader = LatentLoader(dataset, batch_size=4, **given)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for name, value in given.items():
            setattr(loader, name, value)
        loader.shuffle = BlockShuffle()
        loader.device = torch.device("cpu")
        loader.collate_fn = loader.collate_fn
        loader.anything_else = 1


def test_an_assigned_worker_init_fn_takes_effect(dataset, tmp_path):
    loader = LatentLoader(dataset, batch_size=4, num_workers=1, multiprocessing_context="fork")
    loader.worker_init_fn = lambda number: (tmp_path / f"worker {number}").touch()
    list(loader)
    assert (tmp_path / "worker 0").exists()


def test_the_repr_gives_the_data_the_batch_size_and_the_place(dataset):
    loader = LatentLoader(dataset, batch_size=4)
    list(loader)
    assert repr(loader) == f"LatentLoader({dataset!r}, batch_size=4, epoch=1)"
    loader = LatentLoader(dataset, global_batch_size=6, mode="eval", num_workers=2)
    assert repr(loader) == f"LatentLoader({dataset!r}, global_batch_size=6, mode='eval', num_workers=2)"
