import pickle
import threading
import warnings

import numpy as np
import pytest
import pytorch_lightning
import torch
from lightning.pytorch import LightningModule, Trainer, seed_everything
from lightning.pytorch.callbacks import LearningRateFinder, StochasticWeightAveraging
from lightning.pytorch.tuner import Tuner
from torch.utils.data import DataLoader

from lightning_latents import LatentDataModule, LatentDataset, LatentLoader, LatentsError, LatentsWarning
from lightning_latents.pytorch_lightning import LatentDataModule as OtherNameDataModule
from lightning_latents.trainer.internals import FitLoop
from tests.docs import runner
from tests.support.data import flat, ids, numbered
from tests.trainer.judge import QUIET, At, Judge, Judging, SaveAlways, fit, make_trainer


class Echo(Judge):
    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.history.append((dataloader_idx, batch["id"].tolist()))

    test_step = validation_step

    def predict_step(self, batch, batch_idx):
        return batch["id"].tolist()


def test_the_readmes_example_goes_on_when_it_is_run_again(tmp_path, monkeypatch):
    numbered(tmp_path / "latents" / "train", 1000), numbered(tmp_path / "latents" / "val", 9)
    monkeypatch.setenv("PL_TRAINER_ACCELERATOR", "cpu")
    for steps in (2, 5):
        monkeypatch.setenv("PL_TRAINER_MAX_STEPS", str(steps))
        model = Judge(1000)
        runner.run("README.md", given={"model": model}, replacing={"every_n_train_steps=1000": "every_n_train_steps=1"})
    assert model.trainer.ckpt_path.endswith("last.ckpt")
    assert model.steps == fit(LatentDataModule("latents/train", batch_size=256), model=Judge(1000)).steps[:5]


def test_the_trainer_follows_the_order_of_a_plain_loader(train):
    loader = LatentLoader(LatentDataset(train), batch_size=6, seed=3)
    expected = [sorted(rows) for _ in range(2) for rows in ids(loader)]
    assert fit(LatentDataModule(train, batch_size=6, seed=3)).steps == expected


@pytest.mark.parametrize("stage", ["validate", "test"])
def test_evaluation_gives_every_row_of_each_source_once(train, val, stage):
    data, model = LatentDataModule(val=[val, train], test=[val, train], eval_batch_size=20), Echo()
    getattr(make_trainer(), stage)(model, data, verbose=False)
    assert model.history[:3] == [(0, list(range(200, 207))), (1, list(range(20))), (1, list(range(20, 26)))]


def test_prediction_gives_every_row_once_and_tells_writers_the_indices(val):
    from lightning.pytorch.callbacks import BasePredictionWriter

    class Writer(BasePredictionWriter):
        def write_on_batch_end(self, trainer, module, prediction, batch_indices, *_):
            indices.append(batch_indices)

    indices = []
    predictions = make_trainer(Writer()).predict(Echo(), LatentDataModule(predict=val, batch_size=4))
    assert predictions == [[200, 201, 202, 203], [204, 205, 206]]
    assert indices == [[0, 1, 2, 3], [4, 5, 6]]


def test_val_fraction_holds_out_rows_whatever_the_seed(tmp_path):
    folder, held = numbered(tmp_path / "many", 100), []
    for seed, split_seed in ((0, 0), (1, 0), (0, 1)):
        data = LatentDataModule(folder, val_fraction=0.1, batch_size=9, seed=seed, split_seed=split_seed)
        held.append(flat(ids(data.val_dataloader())))
        assert len(held[-1]) == 10
        assert sorted(held[-1] + flat(ids(data.train_dataloader()))) == list(range(100))
    assert held[0] == held[1] != held[2]


def test_without_validation_data_lightning_sees_none(train):
    with pytest.warns(UserWarning, match="have no `val_dataloader`"):
        fit(LatentDataModule(train, batch_size=6))
    with pytest.raises(LatentsError, match="no val data"):
        LatentDataModule(train, batch_size=6).val_dataloader()
    with pytest.raises(LatentsError, match="no test data"):
        make_trainer().test(Echo(), LatentDataModule(train, batch_size=6))


def test_a_peek_from_any_hook_costs_no_batch(train, val):
    class Peek(At):
        def act(self, trainer, label):
            next(iter(trainer.datamodule.train_dataloader()), None)

    data = LatentDataModule(train, val=val, batch_size=6)
    next(iter(data.train_dataloader()))
    assert fit(data, Peek(0, None)).history == fit(LatentDataModule(train, val=val, batch_size=6)).history


@pytest.mark.parametrize("first_steps", [2, 4, 5])
@pytest.mark.parametrize("same_object", [True, False])
def test_a_second_fit_goes_on_and_a_new_trainer_starts_afresh(train, first_steps, same_object):
    data, model = LatentDataModule(train, batch_size=6), Judge()
    trainer = make_trainer(max_steps=first_steps)
    trainer.fit(model, data)
    trainer.fit_loop.epoch_loop.max_steps = -1
    trainer.fit(model, data if same_object else LatentDataModule(train, batch_size=6))
    assert len(model.steps) == 8
    assert model.steps == fit(data).steps


def test_a_second_fit_on_other_data_starts_that_data(train, val):
    model, trainer = Judge(), make_trainer(max_epochs=1)
    trainer.fit(model, LatentDataModule(train, batch_size=6))
    trainer.fit_loop.max_epochs = 2
    trainer.fit(model, LatentDataModule(val, batch_size=7))
    assert model.steps[4:] == [list(range(200, 207))]


def test_a_state_loaded_by_hand_moves_the_trainer_there(train):
    stopped, data = LatentDataModule(train, batch_size=6), LatentDataModule(train, batch_size=6)
    fit(stopped, max_steps=6)
    data.load_state_dict(stopped.state_dict())
    assert fit(data).steps == fit(stopped).steps[6:]


def test_validating_a_checkpoint_does_not_move_a_later_fit(train, val, tmp_path):
    data, saver = LatentDataModule(train, val=val, batch_size=6), SaveAlways(tmp_path, ["on_train_batch_end"])
    unstopped = fit(data, saver)
    make_trainer().validate(Judge(), data, ckpt_path=saver.paths[1], verbose=False)
    assert fit(data).steps == unstopped.steps


class Tunable(Judge):
    lr = 1.0

    def configure_optimizers(self):
        return super().configure_optimizers()[0]


def test_the_tuner_sets_the_batch_size_and_uses_up_no_rows(train, val):
    data, model, trainer = LatentDataModule(train, val=val, batch_size=2), Tunable(), make_trainer()
    tuner = Tuner(trainer)
    tuner.lr_find(model, datamodule=data, num_training=20, early_stop_threshold=None, update_attr=False)
    assert tuner.scale_batch_size(model, datamodule=data, max_trials=2, steps_per_trial=5) == data.batch_size > 2
    model.history.clear()
    trainer.fit(model, data)
    assert model.steps == fit(LatentDataModule(train, batch_size=data.batch_size)).steps


@pytest.mark.parametrize("mode", ["power", "binsearch"])
def test_the_tuner_stops_at_the_size_of_small_data(train, val, mode):
    data, model, trainer = LatentDataModule(train, val=val, batch_size=2), Tunable(), make_trainer(max_epochs=1)
    with pytest.warns(LatentsWarning, match="too small for a batch_size above 26"):
        found = Tuner(trainer).scale_batch_size(model, datamodule=data, mode=mode, steps_per_trial=1)
    assert 24 <= found == data.batch_size <= 26
    model.history.clear()
    trainer.fit(model, data)
    assert [len(rows) for rows in model.steps] == [found]


def test_the_tuner_stops_at_the_smallest_bucket(train, val, tmp_path):
    for folder, groups in ((train, [0] * 20 + [1] * 6), (val, [0] * 7)):
        np.save(f"{folder}/group.npy", groups)
    data = LatentDataModule(train, val=val, batch_size=2, bucket_by="group")
    with pytest.warns(LatentsWarning, match="too small for a batch_size above 6"):
        Tuner(make_trainer()).scale_batch_size(Tunable(), datamodule=data, mode="binsearch", max_trials=5)
    assert data.batch_size == 6


def test_the_tuner_is_refused_a_global_batch_size(train):
    with pytest.raises(LatentsError, match="Tune one with batch_size="):
        Tuner(make_trainer()).scale_batch_size(Tunable(), datamodule=LatentDataModule(train, global_batch_size=2))


@pytest.mark.parametrize("flags", [{}, {"limit_train_batches": 3}, {"overfit_batches": 2}], ids=str)
def test_the_datamodules_step_is_the_trainers_in_every_hook_and_after_every_resume(train, flags, tmp_path):
    class Comparing(SaveAlways):
        def act(self, trainer, label):
            assert trainer.datamodule.step == trainer.global_step, label
            super().act(trainer, label)

    def run(saver, ckpt=None):
        data = LatentDataModule(train, batch_size=4, drop_last=False)
        model = fit(data, saver, ckpt=ckpt, accumulate_grad_batches=2, **flags)
        assert data.step == len(model.steps)

    saver = Comparing(tmp_path)
    run(saver)
    for path in saver.paths[3::7]:
        run(Comparing(tmp_path / "again", ["on_train_batch_end"]), path)


def test_a_learning_rate_finder_within_the_fit_uses_up_no_rows(train):
    finder = LearningRateFinder(num_training_steps=20, early_stop_threshold=None, update_attr=False)
    found = fit(LatentDataModule(train, batch_size=6), finder, model=Tunable())
    assert found.steps == fit(LatentDataModule(train, batch_size=6)).steps


def test_overfit_batches_repeats_the_same_shuffled_batches_and_resumes(train, val, tmp_path):
    saver = SaveAlways(tmp_path, ["on_train_batch_end"])
    model = fit(LatentDataModule(train, val=val, batch_size=6), saver, overfit_batches=2, max_epochs=3)
    assert model.steps == fit(LatentDataModule(train, batch_size=6)).steps[:2] * 3
    for path in saver.paths:
        resumed = fit(LatentDataModule(train, val=val, batch_size=6), ckpt=path, overfit_batches=2, max_epochs=3)
        assert resumed.history == model.history


@pytest.mark.parametrize("size", ["batch_size", "global_batch_size"])
def test_weight_averaging_gets_a_whole_epoch_for_its_batch_norm_statistics(train, val, size):
    class Normed(LightningModule):
        def __init__(self):
            super().__init__()
            self.norm = torch.nn.BatchNorm1d(3)

        def training_step(self, batch):
            seen.append(batch["id"].tolist())
            return self.norm(batch["x"]).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    seen, loader = [], LatentLoader(LatentDataset(train), batch_size=4)
    averaging = StochasticWeightAveraging(0.1, swa_epoch_start=1)
    Trainer(**QUIET, max_epochs=2, callbacks=averaging).fit(Normed(), LatentDataModule(train, **{size: 4}))
    assert seen == ids(loader) + ids(loader) + ids(loader)


def test_a_training_loader_without_its_datamodule_is_warned_of(train):
    for loader in (LatentLoader(LatentDataset(train), batch_size=6), LatentDataModule(train, batch_size=6)):
        with pytest.warns(UserWarning, match="without its DataModule"):
            fit(loader if isinstance(loader, LatentLoader) else loader.train_dataloader())


def test_fast_dev_run(train, val):
    model = fit(LatentDataModule(train, val=val, batch_size=6), fast_dev_run=2)
    assert [event[0] for event in model.history] == ["step", "step", "validation", "epoch"]


@pytest.mark.parametrize("bar", ["TQDMProgressBar", "RichProgressBar"])
def test_progress_bars_follow_a_resumed_epoch(train, val, tmp_path, capsys, bar):
    from lightning.pytorch import callbacks

    saver = SaveAlways(tmp_path, ["on_train_batch_end"])
    fit(LatentDataModule(train, val=val, batch_size=6), saver)
    for path in (saver.paths[1], saver.paths[3]):
        data = LatentDataModule(train, val=val, batch_size=2)
        fit(data, getattr(callbacks, bar)(), ckpt=path, enable_progress_bar=True, max_epochs=1)
    # Lightning 2.3's Rich bar counts from zero after any resume.
    counts_from_zero = bar == "RichProgressBar" and pytorch_lightning.__version__.startswith("2.3")
    assert ("7/13" if counts_from_zero else "13/13") in capsys.readouterr().out


def test_the_pytorch_lightning_name_resumes_exactly_and_shares_checkpoints(train, tmp_path):
    class OtherNameJudge(Judging, pytorch_lightning.LightningModule):
        pass

    def other_fit(ckpt=None):
        model, saver = OtherNameJudge(), pytorch_lightning.callbacks.ModelCheckpoint(tmp_path, every_n_train_steps=3)
        flags = QUIET | {"enable_checkpointing": not ckpt, "callbacks": [] if ckpt else [saver], "devices": 1}
        trainer = pytorch_lightning.Trainer(max_epochs=2, **flags)
        trainer.fit(model, OtherNameDataModule(train, batch_size=6), ckpt_path=ckpt)
        return model.steps, saver.best_model_path

    unstopped, path = other_fit()
    assert other_fit(path)[0] == unstopped == fit(LatentDataModule(train, batch_size=6), ckpt=path).steps


def test_a_subclass_that_skips_setup_is_told(train):
    class Forgetful(LatentDataModule):
        def setup(self, stage):
            pass

    with pytest.raises(LatentsError, match=r"Forgetful.setup must call super\(\).setup"):
        fit(Forgetful(train, batch_size=6))


def test_a_subclass_that_returns_another_loader_is_warned_and_saves_no_state(train, tmp_path):
    class Other(LatentDataModule):
        def train_dataloader(self):
            return DataLoader(super().train_dataloader().dataset, batch_size=13)

    saver = SaveAlways(tmp_path, ["on_train_batch_end"])
    with pytest.warns(UserWarning, match="cannot resume it exactly"):
        assert len(fit(Other(train, batch_size=6), saver).steps) == 4
    assert "lightning_latents" not in torch.load(saver.paths[0])


def test_changing_the_accumulation_within_an_epoch_is_warned_of(train):
    change = At(1, lambda trainer: setattr(trainer, "accumulate_grad_batches", 3), ["on_train_batch_end"])
    with pytest.warns(UserWarning, match="changed within an epoch"):
        fit(LatentDataModule(train, batch_size=6), change)


def test_an_ordinary_resume_warns_of_nothing_of_ours(train, tmp_path):
    saver = SaveAlways(tmp_path, ["on_train_batch_end"])
    fit(LatentDataModule(train, batch_size=6), saver)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fit(LatentDataModule(train, batch_size=6), ckpt=saver.paths[1])
    assert [item for item in caught if "lightning_latents" in item.filename or "resum" in str(item.message)] == []


def test_a_lightning_without_a_part_that_we_need_is_named():
    trainer = make_trainer()
    del trainer.fit_loop.epoch_loop._batches_that_stepped
    with pytest.raises(LatentsError, match=r"has no `Trainer\.fit_loop\.epoch_loop\._batches_that_stepped`"):
        FitLoop(trainer)


def test_a_fit_leaves_no_thread_or_wrapper_and_all_can_be_pickled(train, val):
    data, trainer = LatentDataModule(train, val=val, batch_size=6), make_trainer(max_steps=2)
    earlier = threading.enumerate()
    trainer.fit(Judge(), data)
    assert [thread for thread in threading.enumerate() if "latents" in thread.name and thread not in earlier] == []
    assert "run" not in vars(trainer.fit_loop) | vars(trainer.fit_loop.epoch_loop)
    data.trainer = None
    assert ids(pickle.loads(pickle.dumps(data)).train_dataloader()) == ids(data.train_dataloader())
    pickle.dumps(trainer.callbacks)


def numpy_draw(row):
    import numpy as np

    return row | {"id": torch.tensor(np.random.randint(256))}


def test_seed_everything_reaches_the_workers(train, monkeypatch):
    monkeypatch.setenv("PL_GLOBAL_SEED", "0")
    monkeypatch.setenv("PL_SEED_WORKERS", "0")
    seed_everything(1, workers=True)
    data = LatentDataModule(train, batch_size=6, num_workers=2, transform=numpy_draw)
    steps = fit(data).steps
    assert data.train_dataloader().worker_init_fn.func.__name__ == "pl_worker_init_function"
    assert len(set(map(tuple, steps))) == 8
    assert steps == fit(data).steps


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"batch_size": 1}, "has no data"),
        ({"train": "a"}, "not neither"),
        ({"train": "a", "batch_size": 1, "global_batch_size": 1}, "not both"),
        ({"train": "a", "val": "b", "val_fraction": 0.1, "batch_size": 1}, "give train and no val"),
        ({"train": {"path": "a", "wieght": 1}, "batch_size": 1}, "Did you mean 'weight'"),
    ],
)
def test_settings_that_cannot_work_are_refused_at_once(arguments, message):
    with pytest.raises(LatentsError, match=message):
        LatentDataModule(**arguments)
