import shutil

import numpy as np
import pytest

from lightning_latents import LatentLoader
from tests.dataset.helpers import FIXTURES, kept, opened, stacked, written

SHARDS = FIXTURES / "safetensors_shards"


def fingerprint(path, **arguments):
    return LatentLoader(opened(path, **arguments), batch_size=1).state_dict()["sources"][0]["fingerprint"]


@pytest.mark.parametrize(
    ("arguments", "pinned"),
    [
        ({}, "a04a08047fbf6778"),
        ({"where": "labels % 3 == 0"}, "6be6e2e109dee8bd"),
        ({"rows": [2, 7, 40]}, "12291965cfce7d4e"),
        ({"exclude": [2, 7, 40]}, "86190b58a51ae7a8"),
        ({"subsample": 0.25}, "40a8bf7928183b80"),
        ({"flatten": True, "fields": ["text"]}, "891bc483614ed352"),
        (
            {"flatten": True, "fields": ["text"], "where": "labels > 1010", "exclude": [299], "subsample": 0.5},
            "8c5b4e988be78b96",
        ),
    ],
)
def test_fingerprints_in_saved_checkpoints_stay_valid(arguments, pinned):
    assert fingerprint(SHARDS, **arguments) == pinned


def test_the_rows_of_a_subsample_and_the_fingerprint_of_a_long_list_are_pinned(tmp_path):
    assert kept(SHARDS, subsample=0.1) == [2, 18, 29, 31, 45, 51]
    assert fingerprint(stacked(tmp_path, x=np.arange(200_000, dtype="<i4")), where="x % 3 > 0") == "12d4a2d519d4ae1b"


def test_a_fingerprint_ignores_the_path_the_fields_the_joins_and_how_rows_were_chosen(tmp_path):
    table = written(tmp_path / "more.csv", "\n".join(map(str, ["number", *range(60)])))
    moved = shutil.copytree(SHARDS, tmp_path / "moved", copy_function=shutil.copy)
    assert fingerprint(moved, fields=["labels"], join=table, where="number >= 0") == fingerprint(SHARDS)
    ways = [{"rows": range(2, 60)}, {"exclude": [0, 1]}, {"where": "labels > 1001"}]
    assert len({fingerprint(SHARDS, **way) for way in ways}) == 1


def test_one_other_row_in_a_long_list_changes_the_fingerprint(tmp_path):
    folder = stacked(tmp_path, x=np.arange(500_000, dtype=np.int32))
    assert fingerprint(folder, exclude=[100_001]) != fingerprint(folder, exclude=[100_002])
