"""Rows with no header, of a declared dtype and shape."""

import numpy as np
import pytest

from lightning_latents import Field, LatentDataset, Source
from tests.formats.arrays_support import encode, latents, refused, write

pytestmark = pytest.mark.filterwarnings("error::lightning_latents.LatentsWarning")

ROWS = latents(range(5), (2, 3), "float16")
X = Field(dtype="float16", shape=(2, 3))


@pytest.mark.parametrize(("extension", "path"), [("bin", "."), ("npy", "."), ("f16", "*.f16")])
def test_one_series_of_files_takes_the_declared_name(extension, path, tmp_path):
    write(tmp_path, {f"part-2.{extension}": ROWS[:2].tobytes(), f"part-10.{extension}": ROWS[2:].tobytes(), "a.md": ""})
    batch = LatentDataset(Source(tmp_path / path, format="raw", fields={"latent": X}))[:]
    assert batch["latent"].tolist() == ROWS.tolist()


def test_files_of_other_names_are_fields_of_the_same_rows(tmp_path):
    write(tmp_path, {"features.bin": ROWS, "labels.bin": np.arange(5)})
    fields = {"features": X, "y": Field("labels", dtype="int64", shape=())}
    batch = LatentDataset(Source(tmp_path, format="raw", fields=fields, where="labels > 2"))[:]
    assert (batch["features"].tolist(), batch["y"].tolist()) == (ROWS[3:].tolist(), [3, 4])
    refused(tmp_path, "hold 'features', 'labels' by their names, and not 'x'", format="raw", fields={"x": X})


@pytest.mark.parametrize(
    ("content", "field", "message"),
    [
        (ROWS, None, "Declare both"),
        (ROWS, Field(dtype="float16"), "Declare both"),
        (ROWS, Field(dtype="float16", shape=(-1, 3)), "Declare both"),
        (ROWS, Field(dtype="float16", shape=(4,)), r"a\.bin has 60 bytes, so it ends within row 7.* takes 8"),
        (encode("a.npy", np.zeros(8, "float16")), X, 'Set format="npy"'),
    ],
)
def test_rows_that_the_declaration_does_not_fit_are_refused(content, field, message, tmp_path):
    refused(write(tmp_path, {"a.bin": content}), message, format="raw", fields=field and {"x": field})


def test_a_file_that_is_cut_anywhere_is_refused_or_gives_its_whole_rows(tmp_path):
    for size in range(1, ROWS.nbytes):
        path = write(tmp_path / str(size), {"a.bin": ROWS.tobytes()[:size]})
        if size % 12:
            refused(path, "ends within", format="raw", fields={"x": X})
        else:
            assert (
                LatentDataset(Source(path, format="raw", fields={"x": X}))[:]["x"].tolist()
                == ROWS[: size // 12].tolist()
            )
