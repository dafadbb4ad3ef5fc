"""What users stored with a release still gives the batches that it gave then. Never edit the pinned files."""

import json
import shutil
from pathlib import Path

import pytest

from tests.release.running import FIXTURES, Run, summary

HERE = Path(__file__).parent

# A reading that is only likely may come to warn. It must stay the same.
pytestmark = pytest.mark.filterwarnings("ignore")


def pinned_cases():
    for path in sorted(HERE.glob("*/cases.jsonl")):
        release = path.parent.name
        for line in path.read_text().splitlines():
            case = json.loads(line)
            yield pytest.param(release, case, id=f"{release}-{case['name']}")


CASES = list(pinned_cases())
assert CASES, f"{HERE} holds no pins."


@pytest.fixture(scope="module")
def copy(tmp_path_factory):
    """The same bytes at another path, with other times."""
    folder = tmp_path_factory.mktemp("moved")
    shutil.copytree(HERE, folder / "release", copy_function=shutil.copyfile)
    shutil.copytree(FIXTURES, folder / "fixtures", copy_function=shutil.copyfile)
    return folder


@pytest.mark.parametrize(("release", "case"), CASES)
def test_a_released_config_and_its_state_give_the_released_batches(copy, release, case):
    in_place = Run(case["config"], HERE / release / "data")
    assert summary(in_place.batches()) == case["fresh"]
    assert summary(in_place.evaluation()) == case["evaluation"]
    assert summary(in_place.batches(case["state"])) == case["resumed"]

    moved = Run(case["config"], copy / "release" / release / "data", copy / "fixtures")
    assert summary(moved.batches(case["state"], world_size=2)) == case["resumed_on_2_ranks"]
