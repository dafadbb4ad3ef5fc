"""No control character in a user's path or name reaches a terminal."""

import logging
import pickle

import numpy as np
import pytest
from torch.utils.data import DataLoader

from lightning_latents import LatentDataset, LatentsError, LatentsWarning, Source
from lightning_latents.errors import warn

ODD = "a\nb\x1b[2J\x9b\u202e[red]é猫"
ESCAPED = r"a\nb\x1b[2J\x9b\u202e[red]é猫"


def test_an_error_escapes_a_path_once_and_keeps_its_letters(tmp_path):
    with pytest.raises(LatentsError) as raised:
        LatentDataset(tmp_path / ODD)
    message = str(raised.value)
    assert message.isprintable()
    assert ESCAPED in message
    assert str(pickle.loads(pickle.dumps(raised.value))) == message


def test_the_lines_of_an_error_stay_lines():
    error = LatentsError("Changed:", f"  - {ODD}")
    assert str(pickle.loads(pickle.dumps(error))) == f"Changed:\n  - {ESCAPED}"


def test_a_workers_traceback_keeps_its_lines(tmp_path):
    (tmp_path / ODD).mkdir()
    for row in range(3):
        np.save(tmp_path / ODD / f"{row}.npy", np.zeros(2))
    dataset = LatentDataset(Source(tmp_path / ODD, layout="samples"))
    (tmp_path / ODD / "0.npy").unlink()
    with pytest.raises(LatentsError) as raised:
        next(iter(DataLoader(dataset, num_workers=1, timeout=120)))
    lines = str(raised.value).strip().split("\n")
    assert lines[1].startswith("Original Traceback")
    assert ESCAPED in lines[-1]


def test_warnings_and_log_lines_are_escaped(caplog):
    with pytest.warns(LatentsWarning) as warned:
        warn(ODD)
    logging.getLogger("lightning_latents").warning("In %s", ODD)
    assert str(warned[0].message) == ESCAPED
    assert caplog.messages == [f"In {ESCAPED}"]
