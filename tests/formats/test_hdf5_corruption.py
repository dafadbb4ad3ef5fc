"""A damaged HDF5 file gives a `LatentsError`, or the values that h5py reads from it. Most have no checksum to tell."""

import h5py
import numpy as np
import pytest

from lightning_latents import LatentDataset, LatentsError, Source
from tests.formats.hdf5_support import append_in_turns, bag, robomimic, write

pytestmark = pytest.mark.filterwarnings("ignore::lightning_latents.LatentsWarning")

ARRAYS = bag("TCGA-2")
WRITERS = {
    "contiguous": (lambda path: write(path, ARRAYS), "stacked"),
    "chunked": (lambda path: append_in_turns(path, ARRAYS, 1, 8), "stacked"),
    "gzip": (lambda path: write(path, {"x": np.ones((33, 2))}, compression="gzip"), "stacked"),
    "bag": (lambda path: append_in_turns(path, ARRAYS, 4, 8), "samples"),
    "groups": (lambda path: robomimic(path, 3), "groups"),
}


def damaged(content, rng):
    """Most of a small file is the zeros that fill its tables, so bytes in use are hit more often."""
    if rng.random() < 0.1:
        return content[: rng.integers(len(content))]
    result = bytearray(content)
    used = np.flatnonzero(np.frombuffer(content, np.uint8))
    for place in rng.choice(used, rng.integers(1, 4)) + rng.integers(0, 4):
        result[min(place, len(result) - 1)] = rng.choice([0, 1, 255, rng.integers(256)])
    return bytes(result)


def check(path, layout):
    """Whether the file was read."""
    try:
        dataset = LatentDataset(Source(path, format="hdf5", layout=layout))
        rows = dataset.__getitems__(range(min(len(dataset), 100)))
        if layout == "groups":
            keys = LatentDataset(Source(path, format="hdf5", layout=layout, fields=["_key"]))[:]["_key"]
    except LatentsError as error:
        assert path.name in str(error)
        return False
    with h5py.File(path) as file:
        for number, row in enumerate(rows):
            for name, value in row.items():
                stored = file[keys[number]][name] if layout == "groups" else file[name]
                np.testing.assert_array_equal(value, stored[number] if layout == "stacked" else stored[()])
    return True


@pytest.mark.parametrize(
    "seeds", [range(15), pytest.param(range(15, 100), marks=pytest.mark.slow)], ids=["few", "many"]
)
@pytest.mark.parametrize("kind", WRITERS)
def test_damage_is_an_error_or_harmless(tmp_path, kind, seeds):
    writer, layout = WRITERS[kind]
    content = writer(tmp_path / "sound.h5").read_bytes()
    outcomes = set()
    for seed in seeds:
        path = tmp_path / f"{seed}.h5"
        path.write_bytes(damaged(content, np.random.default_rng(seed)))
        outcomes.add(check(path, layout))
    assert outcomes == {True, False}
