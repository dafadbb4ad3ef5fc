"""`verify` compares the CRCs of `.npz`, `.pt` and `.zip` files, wherever they lie."""

import json

import numpy as np
import pytest
import torch

from lightning_latents.cli import main
from tests.formats.arrays_support import latent, latents, numbers, write

DAMAGED = 400  # the number of the row whose bytes are changed
ROWS = range(0, 600, 100)
SHARDS = [ROWS[:3], ROWS[3:]]

# The files, their layout, and the rows that the damaged CRC covers.
SOURCES = {
    "stacked npz": ({f"{n}.npz": {"x": latents(rows)} for n, rows in enumerate(SHARDS)}, "stacked", [3, 4, 5]),
    "stacked pt": ({f"{n}.pt": {"x": latents(rows)} for n, rows in enumerate(SHARDS)}, "stacked", [3, 4, 5]),
    "npz per row": ({f"{i}.npz": {"x": latent(i)} for i in ROWS}, "samples", [4]),
    "pt per row": ({f"{i}.pt": latent(i) for i in ROWS}, "samples", [4]),
    "lone npz": ({"a.npz": {str(i): latent(i) for i in ROWS}}, "samples", [4]),
    "lone pt": ({"a.pt": {str(i): latent(i) for i in ROWS}}, "samples", list(range(6))),
    "zips": ({f"{n}.zip": {f"{i}.npy": latent(i) for i in rows} for n, rows in enumerate(SHARDS)}, "samples", [4]),
    "npz in a tar": ({"a.tar": {f"{i}.npz": {"x": latent(i)} for i in ROWS}}, "samples", [4]),
}


@pytest.fixture
def verify(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(folder, layout):
        main(["verify", str(folder), "--layout", layout, "--json"])
        return json.loads(capsys.readouterr().out)

    return run


@pytest.mark.parametrize("kind", SOURCES)
def test_a_flipped_bit_is_found_and_its_rows_can_be_left_out(verify, kind, tmp_path):
    files, layout, bad_rows = SOURCES[kind]
    folder = write(tmp_path / "data", files)
    report = verify(folder, layout)
    assert report["ok"] and report["checksums"]

    (path,) = [path for path in folder.iterdir() if latent(DAMAGED).tobytes() in path.read_bytes()]
    content = bytearray(path.read_bytes())
    content[content.index(latent(DAMAGED).tobytes()) + 8] ^= 1
    path.write_bytes(content)
    report = verify(folder, layout)
    (problem,) = report["problems"]
    assert path.name in problem["message"] and "CRC-32" in problem["message"]
    assert np.loadtxt(report["bad_rows_file"], int, skiprows=1, ndmin=1).tolist() == bad_rows
    if len(bad_rows) < len(ROWS):
        kept = numbers(folder, layout=layout, exclude=report["bad_rows_file"])
        assert kept == [number for row, number in enumerate(ROWS) if row not in bad_rows]


def test_a_pt_file_from_before_the_zip_format_has_no_checksum_and_passes(verify, tmp_path):
    torch.save(torch.ones(3, 2), tmp_path / "a.pt", _use_new_zipfile_serialization=False)
    report = verify(tmp_path / "a.pt", "stacked")
    assert (report["ok"], report["checksums"]) == (True, 0)


@pytest.mark.skipif(not hasattr(torch.serialization, "set_crc32_options"), reason="This torch always writes CRCs.")
def test_a_pt_file_that_was_saved_without_crcs_passes(verify, tmp_path):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(torch.ones(3, 2), tmp_path / "a.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    report = verify(tmp_path / "a.pt", "stacked")
    assert (report["ok"], report["checksums"]) == (True, 0)
