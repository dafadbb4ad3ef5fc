"""States of version 2 are a stored format. Never edit `states_v2.json`: a change to it would refuse users' resumes.

It holds the state after one step for each config of `tests/release`, which has every format, joins, buckets and splits.
"""

import json
import shutil
from pathlib import Path

import pytest

from tests.release.running import FIXTURES, Run, summary

RELEASE = Path(__file__).parents[1] / "release" / "839d40b"
CASES = {case["name"]: case for case in map(json.loads, (RELEASE / "cases.jsonl").read_text().splitlines())}
STATES = json.loads(Path(__file__).with_name("states_v2.json").read_text())

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(scope="module")
def copy(tmp_path_factory):
    """The same bytes at another path, with other times."""
    folder = tmp_path_factory.mktemp("moved")
    shutil.copytree(RELEASE / "data", folder / "data", copy_function=shutil.copyfile)
    shutil.copytree(FIXTURES, folder / "fixtures", copy_function=shutil.copyfile)
    return folder


@pytest.mark.parametrize("name", CASES)
def test_a_stored_state_is_reproduced_and_resumes_as_the_same_data(copy, caplog, name):
    run = Run(CASES[name]["config"], copy / "data", copy / "fixtures")
    assert run.state_after(1) == STATES[name]

    with caplog.at_level("INFO", logger="lightning_latents"):
        resumed = summary(run.batches(STATES[name]))
    assert resumed["rows"].split(" | ") == CASES[name]["fresh"]["rows"].split(" | ")[1:]
    assert "Same data." in caplog.text
