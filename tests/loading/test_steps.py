"""The loader's count of steps, and the check of a loop's count against it."""

from itertools import islice

import pytest

from lightning_latents import LatentDataModule, LatentLoader, LatentsError, LatentsWarning
from tests.support.data import ids, numbered
from tests.support.states import as_version_1, saved

pytestmark = pytest.mark.filterwarnings("error::lightning_latents.LatentsWarning")


def test_steps_count_whole_accumulations_over_epochs_and_a_short_last_one(dataset):
    loader = LatentLoader(dataset, batch_size=5, accumulate=2, drop_last=False)
    assert loader.step == 0
    assert [loader.step for _ in range(2) for _ in loader] == [0, 1, 1, 2, 3, 3, 4, 4, 5, 6]
    assert LatentLoader(dataset, batch_size=5, mode="eval").step == 0


@pytest.mark.parametrize("changes", [{}, {"seed": 1, "on_data_change": "restart"}, {"global_batch_size": 2}], ids=str)
def test_the_count_goes_on_after_a_resume_with_any_change(dataset, changes):
    first = LatentLoader(dataset, global_batch_size=4)
    list(first)
    list(islice(first, 2))
    second = LatentLoader(dataset, **{"global_batch_size": 4, "rank": 1, "world_size": 2} | changes)
    second.load_state_dict(saved(first))
    second.check_ranks(step=7)
    next(iter(second))
    assert second.step == 8


def test_a_jump_to_another_epoch_takes_no_steps(dataset):
    loader = LatentLoader(dataset, batch_size=4)
    list(islice(loader, 2))
    loader.set_epoch(5)
    next(iter(loader))
    loader.set_epoch(1)
    assert loader.step == 3


@pytest.mark.parametrize(
    ("batches", "step", "cause"),
    [(0, 3, "state was not restored"), (2, 3, "trained on twice"), (4, 3, "would be lost")],
)
def test_a_loop_with_another_count_is_told_the_likely_cause(dataset, batches, step, cause):
    loader = LatentLoader(dataset, batch_size=4)
    list(islice(loader, batches))
    with pytest.raises(LatentsError, match=f"has done {step} step.*handed out {batches}.*{cause}"):
        loader.check_ranks(step=step)
    with pytest.raises(LatentsError, match="counts no steps"):
        LatentLoader(dataset, batch_size=4, mode="eval").check_ranks(step=step)


def test_a_state_of_version_1_gets_its_count_by_arithmetic_until_the_loop_gives_it(dataset):
    first = LatentLoader(dataset, batch_size=4)
    list(first)
    list(islice(first, 2))
    second = LatentLoader(dataset, batch_size=4)
    second.load_state_dict(as_version_1(saved(first)))
    assert second.step == 7
    second.check_ranks(step=40)
    assert ids(second) == ids(first)
    assert second.step == saved(second)["step"] == 43


def test_a_state_taken_within_an_accumulation_says_so(dataset):
    loader = LatentLoader(dataset, batch_size=2, accumulate=3)
    list(islice(loader, 3))
    at_the_step = loader.state_dict()
    list(islice(loader, 2))
    with pytest.warns(LatentsWarning, match="within a step, after 2 of its 3 batches"):
        assert loader.state_dict() == at_the_step


def test_a_step_of_the_users_own_stays_theirs(dataset, tmp_path):
    for owner in (LatentLoader(dataset, batch_size=4), LatentDataModule(numbered(tmp_path / "a", 9), batch_size=4)):
        with pytest.warns(LatentsWarning, match="step does not move the data"):
            owner.step = 10
        owner.step += 1
        assert owner.step == 11
        assert owner.state_dict()["step"] == 0
