"""What only shows on a cluster: a slow node, SLURM's collectives, and strategies that wrap or shard."""

import os
import signal
import time
from collections import Counter
from datetime import timedelta
from unittest.mock import patch

import pytest
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.environments import SLURMEnvironment, TorchElasticEnvironment
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy
from torch.utils.data import DataLoader

from lightning_latents import LatentDataModule, LatentsError, LatentsWarning
from lightning_latents.trainer import splits
from tests.support.data import ids
from tests.support.ranks import launch, run_ranks
from tests.trainer.judge import At, Judge, SaveAlways, fit

COLLECTIVES = ("all_reduce", "barrier", "broadcast", "all_gather", "all_gather_object")
TIMEOUT = timedelta(seconds=6)


def opening_after(delay):
    """Rank 1 stands for a node with a cold cache."""
    open_split = splits.Splits.open

    def slowly(self, split):
        if os.environ["RANK"] == "1":
            delay()
        return open_split(self, split)

    return patch.object(splits.Splits, "open", slowly)


def fit_with_a_slow_node(train):
    dist.init_process_group("gloo")
    dist.barrier()
    dist.distributed_c10d._set_pg_timeout(TIMEOUT)
    with opening_after(lambda: time.sleep(TIMEOUT.seconds + 2)):
        return fit(LatentDataModule(train, batch_size=3), devices=2).steps


def test_a_node_may_take_longer_to_open_its_data_than_a_collective_may_wait(train):
    expected = fit(LatentDataModule(train, batch_size=6)).steps
    assert run_ranks(fit_with_a_slow_node, 2, train) == [expected] * 2


def set_up_beside_a_slow_node(path, dies):
    with opening_after(lambda: os._exit(1) if dies else time.sleep(600)):
        LatentDataModule(path, batch_size=3).setup("fit")


def test_nobody_waits_for_a_slow_node_after_an_error_nor_for_a_dead_one(train, tmp_path):
    failed, slow = launch(set_up_beside_a_slow_node, 2, str(tmp_path / "nowhere"), False, group=True, timeout=60)
    assert "nowhere" in failed.error
    assert "Rank 0 could not set up its data" in slow.error
    survivor, dead = launch(set_up_beside_a_slow_node, 2, train, True, group=True, timeout=60)
    assert survivor.error and dead.exit_code == 1


class Slurm(TorchElasticEnvironment, SLURMEnvironment):
    __init__ = object.__init__
    auto_requeue = True
    requeue_signal = signal.SIGUSR1


class UnevenValidation(LatentDataModule):
    def val_dataloader(self):
        return DataLoader(range(1 + 3 * self.trainer.global_rank))


class Stock(LatentDataModule):
    def train_dataloader(self):
        return DataLoader(super().train_dataloader().dataset, batch_size=2)


class Unlogged(Judge):
    def validation_step(self, batch, batch_idx):
        self.history.append(("validated",))


def collectives_of_a_batch(data):
    """Those that Python starts from one batch's end to the next one's. DDP reduces the gradients from C++."""
    calls = Counter()
    seen = []

    def counting(name, function):
        def call(*args, **kwargs):
            calls[name] += 1
            return function(*args, **kwargs)

        return call

    notes = [At(batch, lambda _: seen.append(calls.total()), ["on_train_batch_end"]) for batch in (3, 4)]
    with patch.multiple(dist, **{name: counting(name, getattr(dist, name)) for name in COLLECTIVES}):
        fit(data, *notes, strategy=DDPStrategy(cluster_environment=Slurm()), devices=2, max_epochs=1)
    return seen[1] - seen[0]


def under_slurm(train):
    ours = collectives_of_a_batch(LatentDataModule(train, batch_size=2))
    stock = collectives_of_a_batch(Stock(train, batch_size=2))
    flags = {"plugins": [Slurm()], "devices": 2, "use_distributed_sampler": False}
    model = fit(UnevenValidation(train, batch_size=2), model=Unlogged(), **flags)
    return ours, stock, model.history.count(("validated",))


def test_under_slurm_a_batch_costs_one_collective_and_the_users_uneven_validation_none(train):
    for rank, (ours, stock, validated) in enumerate(run_ranks(under_slurm, 2, train, timeout=60)):
        assert stock <= ours == 1
        assert validated == 2 * (1 + 3 * rank)


class Prefetching:
    """Like XLA's loader, it has a length and no state, and reads ahead of the loop."""

    def __init__(self, loader):
        self._loader = loader

    def __len__(self):
        return len(self._loader)

    def __iter__(self):
        return iter(list(self._loader))


class Wrapping(SingleDeviceStrategy):
    def process_dataloader(self, dataloader):
        return Prefetching(dataloader)


@pytest.mark.filterwarnings("error::lightning_latents.LatentsWarning")
def test_a_loader_that_the_strategy_wraps_resumes_exactly(train, val, tmp_path):
    def run(*callbacks, ckpt=None):
        return fit(LatentDataModule(train, val=val, batch_size=6), *callbacks, strategy=Wrapping(), ckpt=ckpt).history

    saver = SaveAlways(tmp_path, ["on_train_batch_end"])
    unstopped = run(saver)
    assert unstopped == fit(LatentDataModule(train, val=val, batch_size=6)).history
    for path in saver.paths:
        assert run(ckpt=path) == unstopped


def test_the_users_own_loader_is_not_taken_for_ours_under_such_a_strategy(train):
    with pytest.warns(LatentsWarning, match="does not return LatentDataModule's own loader"):
        fit(Stock(train, batch_size=2), strategy=Wrapping())


class Growing(Judge):
    def on_train_epoch_start(self):
        self.trainer.datamodule.batch_size = 4 + 2 * self.current_epoch

    def configure_optimizers(self):
        assert self.trainer.estimated_stepping_batches  # which loads the loader before any checkpoint is restored
        return super().configure_optimizers()


@pytest.mark.parametrize("reload", [0, 2])
def test_a_batch_size_that_a_hook_has_set_holds_after_a_resume(train, reload, tmp_path):
    def run(*callbacks, ckpt=None):
        flags = {"max_epochs": 3, "reload_dataloaders_every_n_epochs": reload}
        return fit(LatentDataModule(train, batch_size=4), *callbacks, model=Growing(), ckpt=ckpt, **flags).steps

    saver = SaveAlways(tmp_path, ["on_train_batch_end"])
    unstopped = run(saver)
    assert [len(rows) for rows in unstopped] == [4] * 6 + [6] * 4 + [8] * 3
    for path in saver.paths:
        assert run(ckpt=path) == unstopped


def test_a_batch_size_that_is_assigned_within_an_epoch_waits_for_the_next_one_after_a_resume_too(train, val, tmp_path):
    class Midway(Judge):
        def on_train_batch_start(self, *_):
            if self.global_step == 1:
                self.trainer.datamodule.batch_size = 8

    def run(*callbacks, ckpt=None):
        data = LatentDataModule(train, val=val, batch_size=4)
        return fit(data, *callbacks, model=Midway(), ckpt=ckpt, val_check_interval=2).steps

    saver = SaveAlways(tmp_path, ["on_train_batch_end", "on_train_epoch_end"])
    unstopped = run(saver)
    assert [len(rows) for rows in unstopped] == [4] * 6 + [8] * 3
    for path in saver.paths:
        again = SaveAlways(tmp_path / "again", ["on_train_start", "on_validation_end"])
        assert run(again, ckpt=path) == unstopped
        for second_path in again.paths[:2]:
            assert run(ckpt=second_path) == unstopped


def test_a_batch_size_that_the_user_changes_for_the_resume_is_kept(train, tmp_path):
    grow = At(1, lambda trainer: setattr(trainer.datamodule, "batch_size", 6), ["on_train_epoch_start"])
    saver = ModelCheckpoint(tmp_path, "saved", every_n_train_steps=1)
    fit(LatentDataModule(train, batch_size=4), grow, saver, max_steps=1)
    resumed = fit(LatentDataModule(train, batch_size=5), ckpt=saver.best_model_path, max_epochs=1)
    assert [len(rows) for rows in resumed.steps] == [6, 5, 5, 5, 5]


def test_the_datamodule_takes_its_rank_with_and_without_a_trainer(train):
    def module(rank):
        return LatentDataModule(train, val=train, global_batch_size=8, rank=rank, world_size=2)

    first, second = (ids(module(rank).train_dataloader()) for rank in range(2))
    whole = ids(LatentDataModule(train, global_batch_size=8).train_dataloader())
    assert [one + other for one, other in zip(first, second, strict=True)] == whole
    assert sum(map(len, ids(module(1).val_dataloader()))) == 13
    assert fit(module(1), max_epochs=1).steps == list(map(sorted, second))
    with pytest.raises(LatentsError, match="Give both rank and world_size"):
        LatentDataModule(train, batch_size=2, rank=1)


def set_up_as_rank_0(train):
    with pytest.warns(LatentsWarning, match="no process was given rank=1, so nobody reads those rows"):
        LatentDataModule(train, batch_size=2, rank=0, world_size=2).setup("fit")


def test_one_rank_in_the_config_of_all_processes_gets_a_warning(train):
    run_ranks(set_up_as_rank_0, 2, train, group=True)
