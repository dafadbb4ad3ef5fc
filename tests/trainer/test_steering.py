"""Schedules, skips and `set_weights` under the Trainer, where they give each epoch a length of its own."""

import json
import random
from itertools import islice
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import TQDMProgressBar
from torch.optim.lr_scheduler import LambdaLR

from lightning_latents import Buckets, LatentDataModule, LatentsError, LatentsWarning, Source
from tests.support.data import flat, ids
from tests.support.steering import KINDS, edited, mixture, random_config, source_of, write_sources
from tests.trainer.judge import HOOKS, At, CountingSGD, Judge, SaveAlways, fit, make_trainer

AFTER_STEPS = ["on_train_batch_end", "on_validation_end", "on_train_epoch_end"]
VALIDATING = [{}, {"val_check_interval": 2}, {"val_check_interval": 4, "check_val_every_n_epoch": None}]
slow = pytest.mark.slow

pytestmark = pytest.mark.filterwarnings("ignore:An epoch has only")


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    return write_sources(tmp_path_factory.mktemp("steered"))


def history(config, *callbacks, ckpt=None, **flags):
    """What a fit trains, at which learning rates, and where it validates and ends its epochs."""
    data = LatentDataModule(val=Source(config["train"][0]["path"], rows=[0, 2]), eval_batch_size=2, **config)
    model = Judge()
    model.plateau = flags.pop("plateau", False)
    return fit(data, *callbacks, model=model, ckpt=ckpt, **{"max_epochs": 5} | flags).history


def steps_in(events):
    return [event[2] for event in events if event[0] == "step"]


def global_step(path):
    return torch.load(path)["global_step"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=slow) for seed in range(1, 6))])
def test_a_fit_that_is_edited_at_a_resume_equals_one_that_had_the_edit_from_the_start(paths, tmp_path, kind, seed):
    rng = random.Random(f"{kind} {seed}")
    config = random_config(rng, paths, kind, epoch_size=52)
    flags = rng.choice(VALIDATING) | {
        "accumulate_grad_batches": rng.choice([1, 2]),
        "reload_dataloaders_every_n_epochs": rng.choice([0, 1]),
    }
    saver = SaveAlways(tmp_path / "first", AFTER_STEPS)
    history(config, saver, **flags | {"max_epochs": 2})
    path = rng.choice([path for path in saver.paths if global_step(path)])
    final = edited(rng, config, global_step(path), span=8)

    saver = SaveAlways(tmp_path / "final", AFTER_STEPS)
    whole = history(final, saver, **flags)
    assert history(final, ckpt=path, **flags) == whole
    assert history(final, ckpt=rng.choice(saver.paths), **flags) == whole

    loader = LatentDataModule(**final).train_dataloader()
    assert steps_in(whole) == [sorted(rows) for _ in range(5) for rows in ids(loader)]


SKIPPING = {"batch_size": {0: 6, 3: 12}, "skip_steps": {0: 5, 5: 5}}  # of 26 rows, epochs of 0, 3, 2, 0, 0, 1 and 2


class Lengths(TQDMProgressBar):
    """Notes what hooks are told of each epoch, and the total that the bar ends with."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def on_train_epoch_end(self, trainer, model):
        self.seen.append((*model.told, self.train_progress_bar.total))
        super().on_train_epoch_end(trainer, model)


class Telling(Judge):
    def configure_optimizers(self):
        self.estimate = self.trainer.estimated_stepping_batches
        return super().configure_optimizers()

    def on_train_epoch_start(self):
        self.told = len(self.trainer.train_dataloader), self.trainer.num_training_batches


def test_the_bar_validation_and_schedulers_follow_epochs_that_differ_or_are_empty(train, val):
    bar = Lengths()
    data = LatentDataModule(train, val=val, **SKIPPING)
    model = fit(data, bar, model=Telling(), max_epochs=7, enable_progress_bar=True)
    lengths = [0, 3, 2, 0, 0, 1, 2]
    assert bar.seen == [(length, length, length) for length in lengths]

    expected = []
    step = 0
    for epoch, length in enumerate(lengths):
        expected += [("step", epoch, pytest.approx(0.97 ** (step + n) * 0.7**epoch)) for n in range(length)]
        step += length
        expected += [("validation", epoch, length - 1)] * bool(length) + [("epoch", epoch, epoch)]
    assert [(*event[:2], event[-1]) for event in model.history] == expected
    assert model.estimate == 8
    assert type(model.trainer) is pl.Trainer


@pytest.mark.parametrize(
    "flags",
    [
        {"max_epochs": 12, "accumulate_grad_batches": 2},
        {"max_epochs": 12, "limit_train_batches": 3},
        {"max_epochs": 12, "limit_train_batches": 0.5},
        {"max_epochs": 12, "max_steps": 9},
        {"max_epochs": 3, "max_steps": 99},
    ],
    ids=str,
)
def test_estimated_stepping_batches_is_the_number_of_steps(train, tmp_path, flags):
    settings = {"global_batch_size": {0: 4, 7: 8, 14: 6}, "skip_steps": {2: 3, 10: 7}, "drop_last": False}
    saver = SaveAlways(tmp_path, ["on_train_epoch_end"])
    model = fit(LatentDataModule(train, **settings), saver, model=Telling(), **flags)
    assert model.estimate == len(model.steps)
    resumed = fit(LatentDataModule(train, **settings), model=Telling(), ckpt=saver.paths[1], **flags)
    assert resumed.estimate == len(resumed.steps) == len(model.steps)


@slow
@pytest.mark.parametrize("flags", [{}, {"val_check_interval": 0.5, "reload_dataloaders_every_n_epochs": 1}], ids=str)
def test_every_checkpoint_of_a_run_with_empty_epochs_resumes_exactly(train, val, tmp_path, flags):
    def run(*callbacks, ckpt=None):
        data = LatentDataModule(train, val=val, **SKIPPING)
        return fit(data, *callbacks, model=Judge(plateau=True), ckpt=ckpt, max_epochs=7, **flags).history

    saver = SaveAlways(tmp_path)
    whole = run(saver)
    for path in saver.paths:
        assert run(ckpt=path) == whole, path


def test_an_epoch_too_short_for_the_validation_interval_warns(train, val):
    data = LatentDataModule(train, val=val, batch_size=6, skip_steps={5: 2})
    with pytest.warns(LatentsWarning, match="only 2 batches, fewer than val_check_interval=3.*check_val_every_n_epoch"):
        fit(data, val_check_interval=3)


class Reweigh(At):
    """Notes the first step of which the model has had no batch, and sets weights from there on."""

    def __init__(self, call, weights, hooks=HOOKS):
        super().__init__(call, self.reweigh, hooks)
        self.weights = weights
        self.next_step = 0
        self.step = None

    def on_train_batch_start(self, trainer, *arguments):
        self.next_step = trainer.global_step + 1
        super().on_train_batch_start(trainer, *arguments)

    def reweigh(self, trainer):
        self.step = self.next_step
        trainer.datamodule.set_weights(self.weights)


def with_weight(config, weight):
    return config | {"train": [config["train"][0] | {"weight": weight}, *config["train"][1:]]}


def two_sizes(paths):
    """Source a gives steps of 4 rows, and b of 18."""
    train = [{"path": path, "weight": 1} for path in paths[:2]]
    buckets = Buckets("_source", sizes={"a": 4})
    return {"train": train, "global_batch_size": 18, "epoch_size": 40, "bucket_by": buckets}


@pytest.mark.parametrize("weight", [0, 9])
@pytest.mark.parametrize("calls", [range(1, 40, 13), pytest.param(range(1, 52), marks=slow)], ids=["some", "all"])
def test_set_weights_in_any_hook_gives_the_fit_that_had_the_stage_from_the_start(paths, tmp_path, weight, calls):
    config = two_sizes(paths)
    flags = {"max_epochs": 2, "accumulate_grad_batches": 2}
    expected = {}
    for call in calls:
        reweigh = Reweigh(call, {"a": weight})
        saver = At(call, lambda trainer: trainer.save_checkpoint(tmp_path / "after.ckpt"))
        found = history(config, reweigh, saver, **flags)
        if reweigh.step not in expected:
            expected[reweigh.step] = history(with_weight(config, {0: 1, reweigh.step: weight}), **flags)
        assert found == expected[reweigh.step], call
        assert history(config, ckpt=tmp_path / "after.ckpt", **flags) == found, call


def test_set_weights_passes_over_an_iterator_that_a_hook_has_used_up(paths):
    kept = []

    def peek(trainer):
        kept.append(iter(trainer.train_dataloader))
        list(islice(kept[0], len(trainer.train_dataloader)))

    config = {"train": [{"path": path, "weight": 1} for path in paths[:2]], "global_batch_size": 4, "epoch_size": 12}
    hooks = ["on_train_batch_end"]
    runs = [history(config, *more, Reweigh(4, {"a": 0}, hooks), max_epochs=2) for more in ([], [At(1, peek, hooks)])]
    assert kept and steps_in(runs[0]) == steps_in(runs[1])


def test_the_bar_follows_an_epoch_that_set_weights_makes_longer(paths):
    bar = Lengths()
    data = LatentDataModule(**two_sizes(paths))
    reweigh = Reweigh(1, {"b": 0}, ["on_train_batch_end"])
    model = fit(data, reweigh, bar, model=Telling(), max_epochs=1, enable_progress_bar=True)
    assert bar.seen == [(6, 6, len(model.steps))]
    assert len(model.steps) > 6


def test_workers_serve_nothing_that_they_read_under_the_old_weights(paths):
    reading = {"num_workers": 1, "prefetch_factor": 8, "multiprocessing_context": "fork"}
    data = LatentDataModule(mixture(paths, 1, 1), batch_size=12, **reading)
    steps = fit(data, Reweigh(2, {"a": 0}, ["on_train_batch_end"]), max_epochs=1).steps
    assert steps == fit(LatentDataModule(mixture(paths, {0: 1, 2: 0}, 1), batch_size=12), max_epochs=1).steps
    assert {source_of(row) for row in flat(steps[2:])} == {"b"}


def test_weights_that_are_set_before_a_fit_hold_in_it_and_after_a_resume(paths, tmp_path):
    class Early(pl.Callback):
        def setup(self, trainer, *_, **__):
            trainer.datamodule.set_weights({"b": 7}, step=5)

    def run(*callbacks, ckpt=None):
        data = LatentDataModule(mixture(paths, 1, 1), batch_size=12)
        data.set_weights({"a": 3})
        return fit(data, Early(), *callbacks, ckpt=ckpt, max_epochs=1).steps

    expected = fit(LatentDataModule(mixture(paths, 3, {0: 1, 5: 7}), batch_size=12), max_epochs=1).steps
    saver = SaveAlways(tmp_path, ["on_train_batch_end"])
    assert run(saver) == expected
    assert run(ckpt=saver.paths[7]) == expected


def test_a_scheduler_that_reads_the_progress_is_not_stepped_twice_at_a_resume(train, tmp_path):
    class ByRows(Judge):
        def configure_optimizers(self):
            data = self.trainer.datamodule
            optimizer = CountingSGD(self)
            scheduler = LambdaLR(optimizer, lambda step: 1 / (1 + step + data.progress()["train"]["rows"]))
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    saver = SaveAlways(tmp_path, ["on_train_batch_end"])
    whole = fit(LatentDataModule(train, batch_size=6), saver, model=ByRows()).history
    assert [event[3] for event in whole[:3]] == pytest.approx([1, 1 / 8, 1 / 15])
    assert fit(LatentDataModule(train, batch_size=6), model=ByRows(), ckpt=saver.paths[1]).history == whole


def test_a_later_size_that_does_not_divide_is_refused_before_the_first_step(train):
    model = Judge()
    data = LatentDataModule(train, global_batch_size={0: 6, 900: 9})
    with pytest.raises(LatentsError, match="global_batch_size=9, from step 900 on, does not divide"):
        make_trainer(accumulate_grad_batches=2).fit(model, data)
    assert model.history == []


def test_a_checkpoint_of_version_1_can_be_steered(tmp_path):
    fixtures = Path(__file__).parents[1] / "fixtures"
    pinned = json.loads(Path(__file__).with_name("checkpoint_v1.json").read_text())

    def run(*callbacks, weight=2, ckpt=None, **settings):
        train = [
            Source(fixtures / "mds_ndarray", fields={"id": "class"}, where="`class` < 1040", weight=weight),
            Source(fixtures / "litdata_dict", fields={"id": "label"}, subsample=0.5, weight=1),
            Source(fixtures / "safetensors_shards", fields={"id": "labels"}, weight=0.5),
        ]
        data = LatentDataModule(train, val_fraction=0.1, epoch_size=20, seed=7, **{"global_batch_size": 6} | settings)
        flags = {"accumulate_grad_batches": 2, "val_check_interval": 4, "max_epochs": 4}
        return fit(data, *callbacks, model=Judge(1060), ckpt=ckpt, **flags).history

    saver = SaveAlways(tmp_path, ["on_train_batch_end"])
    plain = run(saver)
    torch.save(torch.load(saver.paths[3]) | {"lightning_latents": pinned["entry"]}, tmp_path / "pinned.ckpt")
    edits = {"weight": {0: 2, 4: 0}, "skip_steps": {2: 2}, "global_batch_size": {0: 6, 5: 4}}
    resumed = run(ckpt=tmp_path / "pinned.ckpt", **edits)
    assert resumed == run(**edits)
    assert steps_in(resumed)[:3] == [*steps_in(pinned["history"])[:2], steps_in(plain)[4]]
