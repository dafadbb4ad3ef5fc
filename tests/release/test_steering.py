"""A state that a release saved can be steered, and the edit moves only what it names."""

import pytest

from tests.release.running import Run, summary
from tests.release.test_pins import CASES, HERE

pytestmark = pytest.mark.filterwarnings("ignore")


def steps_in(summed_up):
    return [rows.split() for rows in summed_up["rows"].split(" | ") if rows]


def sampled(is_fit):
    """Every twelfth of the cases that fit is quick, and the rest are slow."""
    unsteered = [each for each in CASES if each.values[0] == "839d40b"]
    fitting = [each for each in unsteered if len(steps_in(each.values[1]["resumed"])) > 2 and is_fit(each.values[1])]
    assert fitting
    return [each._replace(marks=[pytest.mark.slow] if number % 12 else []) for number, each in enumerate(fitting)]


def is_weighted_mixture(case):
    train = case["config"]["train"]
    return isinstance(train, list) and len(train) > 1 and all("weight" in source for source in train)


def resumed_with(release, case, edit):
    """`edit` gets the second step after the state, and gives the arguments that change."""
    data = HERE / release / "data"
    step = len(steps_in(case["fresh"])) - len(steps_in(case["resumed"])) + 1
    return steps_in(summary(Run(case["config"] | edit(step), data).batches(case["state"])))


@pytest.mark.parametrize(("release", "case"), sampled(lambda case: True))
def test_a_skip_takes_one_step_out_of_the_released_batches(release, case):
    first, _, *rest = steps_in(case["resumed"])
    assert resumed_with(release, case, lambda step: {"skip_steps": {step: 1}}) == [first, *rest]


@pytest.mark.parametrize(("release", "case"), sampled(is_weighted_mixture))
def test_a_source_can_be_paused(release, case):
    paused, *others = case["config"]["train"]
    first, *rest = resumed_with(
        release, case, lambda step: {"train": [paused | {"weight": {0: paused["weight"], step: 0}}, *others]}
    )
    assert first == steps_in(case["resumed"])[0]
    assert {row.partition(":")[0] for rows in rest for row in rows} - {"0"}
    assert not [row for rows in rest for row in rows if row.startswith("0:")]
