"""Captions and labels beside a row's array are never passed over in silence."""

import pytest

from tests.formats.arrays_support import column, latent, opened, write, write_one
from tests.formats.indexed_support import assert_same

ROWS = range(3)


@pytest.fixture(params=["folder", "zip"])
def store(request, tmp_path):
    """Writes files as a folder or a zip, whose bare arrays are both named "data"."""
    if request.param == "zip":
        return lambda files: write_one(tmp_path, "data.zip", files)
    return lambda files: write(tmp_path / "data", files)


def captioned(array_role, caption_role):
    arrays = {f"{i:05}.{array_role}": latent(i) for i in ROWS}
    return arrays | {f"{i:05}.{caption_role}": f"caption {i}" for i in ROWS}


@pytest.mark.parametrize("roles", [("latent.npy", "txt"), ("latent.npy", "caption.txt"), ("npy", "caption.txt")])
def test_captions_under_other_names_get_the_fields_that_read_them(store, roles):
    path = store(captioned(*roles))
    fields = ["data", roles[1]]
    for _ in range(2):  # The second time, the index comes from the cache.
        dataset, (warning,) = opened(path, layout="samples")
        assert_same(list(dataset), [{"data": latent(i)} for i in ROWS])
        assert f"set fields={fields}, and otherwise fields=['data']" in warning

    dataset, warnings = opened(path, layout="samples", fields=fields)
    assert not warnings
    assert_same(list(dataset), [{"data": latent(i), roles[1]: f"caption {i}"} for i in ROWS])
    assert not opened(path, layout="samples", fields=["data"])[1]


def test_a_joined_column_takes_the_name_of_a_loose_file(store, tmp_path):
    path = store(captioned("latent.npy", "txt"))
    table = write_one(tmp_path, "table.csv", "_key,txt\n" + "".join(f"{i:05}.latent,joined {i}\n" for i in ROWS))
    assert column(path, "txt", layout="samples", join=table) == [f"joined {i}" for i in ROWS]


def test_a_note_beside_one_row_is_no_caption(store):
    path = store({f"{i}.latent.npy": latent(i) for i in ROWS} | {"1.txt": "a note", "README.txt": "another"})
    assert not opened(path, layout="samples")[1]


def test_files_that_every_row_has_and_that_cannot_be_read_are_named(tmp_path):
    folder = write(tmp_path / "data", captioned("npy", "cls"))
    dataset, (warning,) = opened(folder, layout="samples")
    assert_same(dataset[1], {"data": latent(1)})
    assert "The .cls files" in warning and "no whole number" in warning
    assert not opened(folder, layout="samples", fields=["data"])[1]
