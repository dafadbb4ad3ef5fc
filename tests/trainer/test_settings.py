"""Assigning to a DataModule's settings takes effect or warns."""

import inspect
import pickle

import pytest
from lightning.fabric import Fabric

from lightning_latents import LatentDataModule, LatentDataset, LatentLoader, LatentsWarning, Source
from tests.support.data import flat, ids
from tests.trainer.judge import At, fit

pytestmark = pytest.mark.filterwarnings("error::lightning_latents.LatentsWarning")

ARGUMENTS = inspect.signature(LatentDataModule).parameters


class Saving(LatentDataModule):
    def __init__(self, train, batch_size=6, seed=0, shuffle=True):
        super().__init__(train, batch_size=batch_size, seed=seed, shuffle=shuffle)
        self.save_hyperparameters()
        self.train, self.seed, self.shuffle = train, seed, shuffle


def test_the_two_signatures_have_the_same_defaults():
    loaders = inspect.signature(LatentLoader).parameters
    assert ARGUMENTS.keys() - loaders.keys() == {
        *("train", "val", "test", "predict"),
        *("val_fraction", "split_seed", "split_by", "eval_batch_size"),
    }
    assert all(ARGUMENTS[name].default == loaders[name].default for name in ARGUMENTS.keys() & loaders.keys())


@pytest.mark.parametrize("name", sorted(ARGUMENTS.keys() - {"batch_size"}))
def test_assigning_another_value_warns_once(train, name):
    data = LatentDataModule(train, batch_size=6)
    default = ARGUMENTS[name].default
    with pytest.warns(LatentsWarning, match=rf"LatentDataModule\.{name} has no effect"):
        setattr(data, name, not default if isinstance(default, bool) else 7)
    assert ids(data.train_dataloader()) == ids(LatentLoader(LatentDataset(train), batch_size=6))


def test_a_batch_size_that_is_assigned_holds_from_the_next_epoch(train):
    data = LatentDataModule(train, batch_size=6)
    model = fit(data, At(2, lambda _: setattr(data, "batch_size", 13), ["on_train_batch_end"]))
    assert [len(rows) for rows in model.steps] == [6, 6, 6, 6, 13, 13]
    assert sorted(flat(model.steps[4:])) == list(range(26))


def test_a_subclass_may_keep_and_save_its_arguments(train):
    data = Saving(train, seed=3, shuffle="block")
    data.batch_size = 13
    assert [len(rows) for rows in fit(data).steps] == [13] * 4


@pytest.mark.parametrize(("name", "value"), [("batch_size", 13), ("seed", 1), ("num_workers", 2)])
def test_a_changed_hyperparameter_warns_once_when_a_loader_is_asked_for(train, name, value):
    data = Saving(train)
    data.hparams[name] = value
    with pytest.warns(LatentsWarning, match=rf"Assigning {value} to Saving\.hparams\.{name} has no effect"):
        data.train_dataloader()
    assert len(data.train_dataloader()) == 4


def test_a_hyperparameter_may_mean_something_else(train):
    class Global(LatentDataModule):
        def __init__(self, batch_size):
            super().__init__(train, global_batch_size=batch_size)
            self.save_hyperparameters()

    assert len(Global(13).train_dataloader()) == 2


def test_a_value_that_a_subclass_assigns_first_and_does_not_pass_on_warns(train):
    class Early(LatentDataModule):
        def __init__(self):
            self.shuffle = False
            super().__init__(train, batch_size=6)

    with pytest.warns(LatentsWarning, match="Assigning False to Early.shuffle has no effect: it stays True"):
        Early().train_dataloader()


def test_the_warning_does_not_repeat_an_assigned_url(train):
    with pytest.warns(LatentsWarning) as caught:
        LatentDataModule(train, batch_size=6).train = "s3://user:hunter2@bucket/latents"
    assert "hunter2" not in str(caught[0].message)


def test_the_repr_names_the_sources_without_opening_them():
    sources = ["absent/a", Source("absent/b", name="art"), Source(["c.npy", "d.npy"]), "absent/e"]
    assert repr(LatentDataModule(sources, val_fraction=0.1, global_batch_size=8, num_workers=2)) == (
        "LatentDataModule(train=['absent/a', 'art', '2 file(s) from c.npy', ...], val_fraction=0.1, "
        "global_batch_size=8, num_workers=2)"
    )
    assert repr(LatentDataModule(val="absent", batch_size=4)) == "LatentDataModule(val='absent', batch_size=4)"


class WithMethod(LatentDataModule):
    def __init__(self, train):
        super().__init__(train, batch_size=6, transform=self.unchanged)

    def unchanged(self, row):
        return row


def test_one_whose_transform_is_its_own_method_can_be_pickled_in_use(train):
    data = WithMethod(train)
    list(data.train_dataloader())
    assert ids(pickle.loads(pickle.dumps(data)).train_dataloader()) == ids(data.train_dataloader())


def test_the_epoch_on_fabrics_wrapper_acts_as_an_int(train):
    loader = Fabric(accelerator="cpu").setup_dataloaders(LatentLoader(LatentDataset(train), batch_size=6))
    loader.set_epoch(7)
    epoch = loader.epoch
    found = epoch * 2, 2 * epoch, epoch // 2, epoch / 2, 0.5**epoch, 10 - epoch, divmod(epoch, 4), -epoch, f"{epoch:03}"
    assert found == (14, 14, 3, 3.5, 0.5**7, 3, (1, 3), -7, "007")
    assert {7: "found"}[epoch] == "found"
    assert 6.5 < epoch <= 7 and epoch != 8 and epoch + epoch == 14 and list(range(epoch, 9)) == [7, 8]
