"""Seeded corruption of arrays, archives, tokens and Arrow columns.

A damaged file is refused, or gives its old values. It may give others only if its format's own library reads the same
from it, or if `verify` finds the damage.
"""

import io
import json
import os
import tarfile
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors.numpy

from lightning_latents import LatentDataset, LatentsError, Source
from lightning_latents.cli.verify.checks import check_source
from tests.formats.arrays_support import arrow_of, deflated_npz, encode, latent, latents, refused, write, zip_of
from tests.formats.indexed_support import assert_same, pick, read_all

pytestmark = pytest.mark.filterwarnings("error")

TRIALS = int(os.environ.get("CORRUPTION_TRIALS", "24"))  # raise it after a change to a parser
NUMBERS = [0, 1, 2, 255, 2**16 - 1, 2**31 - 1, 2**31, 2**32 - 1]

ARRAYS = {"x": latents(range(3), (2,)), "y": np.arange(3)}
MEMBERS = {"0.npy": latent(0, (2,)), "1.npy": latent(1, (3,))}
LABELS = {"dataset.json": json.dumps({"labels": [["0.npy", 1], ["1.npy", 2]]})}
COLUMNS = {"x": [[[1.0, 2.0]], [[3.0, 4.0]]], "t": ["a", "é"], "s": [{"on": True}] * 2, "l": [["a"], []]}
FILES = {
    "plain.npy": ARRAYS["x"],
    "fortran.npy": np.asfortranarray(ARRAYS["x"].astype(">f4")),
    "text.npy": np.array(["a", "é猫"]),
    "stored.npz": ARRAYS,
    "deflated.npz": deflated_npz(ARRAYS),
    "a.safetensors": ARRAYS,
    "a.pt": ARRAYS | {"names": ["a", "b", "c"]},
    "stored.zip": MEMBERS | LABELS,
    "deflated.zip": zip_of(MEMBERS | LABELS, zipfile.ZIP_DEFLATED),
    "a.tar": encode("a.tar", {"0.npy": latent(0), "0.cls": "1", "0.json": "[1]", "0.txt": "é"})[:4608],
    "a.tgz": MEMBERS,
    "llmc.bin": np.array([20240520, 1, 8, *[0] * 253, 1, 2, 3, 4], "<i4"),
    "a.parquet": COLUMNS,
    "a.arrow": COLUMNS,
    "stream.arrow": arrow_of(COLUMNS, pa.ipc.new_stream),
    "zstd.arrow": arrow_of(COLUMNS, compression="zstd"),
}


def corrupt(data, rng):
    """Mostly the size stays, so that the damage gets past the first check. Zeros are mostly padding."""
    if rng.random() < 0.1:
        return data[: rng.integers(len(data))]
    places, data = np.flatnonzero(np.frombuffer(data, np.uint8)), bytearray(data)
    for at in rng.choice(places, rng.integers(1, 3)).tolist():
        number, digit = pick(rng, NUMBERS).to_bytes(4, "little"), b"%d" % rng.integers(10)
        new = pick(rng, [bytes([data[at] ^ 1 << rng.integers(8)]), rng.bytes(4), number, digit])
        data[at : at + len(new)] = new[: len(data) - at]
    return bytes(data)


def load_npy(data):
    return np.load(io.BytesIO(data)).tolist()


def load_tar(path):
    parsers = {"npy": load_npy, "cls": int, "json": json.loads, "txt": bytes.decode}
    with tarfile.open(path) as archive:
        return [[parsers[member.name[2:]](archive.extractfile(member).read())] for member in archive]


def load_tokens(path):
    """With neither its magic number nor its count, an llm.c file is a sound file of nanoGPT's bare tokens."""
    magic, _, count = np.fromfile(path, "<i4", 3).tolist()
    has_header = magic == 20240520 or count == 8
    return [np.fromfile(path, "<u2", offset=1024 if has_header else 0).reshape(-1, 4).tolist()]


def load_table(table):
    table.validate(full=True)
    return table.flatten().to_pydict().values()


# The columns as each format's own library reads them. Zips are not here, since their CRCs show any change.
LIBRARIES = {
    ".npy": lambda path: [load_npy(path.read_bytes())],
    ".safetensors": lambda path: [array.tolist() for array in safetensors.numpy.load_file(path).values()],
    ".tar": load_tar,
    ".bin": load_tokens,
    ".parquet": lambda path: load_table(pq.read_table(path)),
    "a.arrow": lambda path: load_table(pa.ipc.open_file(path).read_all()),
    "zstd.arrow": lambda path: load_table(pa.ipc.open_file(path).read_all()),
    "stream.arrow": lambda path: load_table(pa.ipc.open_stream(path).read_all()),
}


def as_text(columns):
    """Text lets a NaN equal itself. Names are left out, since they can be damaged too."""
    return sorted(map(repr, columns))


def as_plain(value):
    return value.tolist() if hasattr(value, "tolist") else value


def columns_of(rows):
    return [[as_plain(row[name]) for row in rows] for name in rows[0]]


def check_trials(folder, name, read, **options):
    """`read` gives the columns of the file `name`, which is damaged in each trial."""
    path = folder / name
    original = path.read_bytes()
    sound = as_text(read())
    library = next((load for ending, load in LIBRARIES.items() if name.endswith(ending)), None)
    rng = np.random.default_rng(list(name.encode()))
    refusals = 0
    for trial in range(TRIALS):
        path.write_bytes(corrupt(original, rng))
        os.utime(path, (trial, trial))
        try:
            found = as_text(read())
        except LatentsError as error:
            assert folder.name in str(error)
            refusals += 1
            continue
        if found == sound:
            continue
        if library:
            assert found == as_text(library(path)), trial
        else:
            assert check_source(Source(folder, **options), allow_nonfinite=True).problems, trial
    assert refusals


@pytest.mark.parametrize("name", FILES)
def test_a_corrupt_file_gives_no_values_but_those_that_it_holds(name, tmp_path):
    write(tmp_path, {name: FILES[name]})
    block_size = 4 if name.endswith(".bin") else None
    check_trials(tmp_path, name, lambda: columns_of(read_all(tmp_path, block_size=block_size)))


@pytest.mark.parametrize("name", ["plain.npy", "text.npy", "stored.npz", "deflated.npz", "a.safetensors", "a.pt"])
def test_a_corrupt_file_among_rows_gives_no_other_values_and_spoils_no_other_row(name, tmp_path):
    write(tmp_path, {f"0{name}": FILES[name], f"1{name}": FILES[name]})
    sound = read_all(tmp_path, layout="samples")[0]

    def read_second_row():
        dataset = LatentDataset(Source(tmp_path, layout="samples"))
        assert_same(dataset[0], sound)
        return [value for (value,) in columns_of([dataset[1]])]

    check_trials(tmp_path, f"1{name}", read_second_row, layout="samples")


@pytest.mark.parametrize("damaged", [b"1.npx", b"1.np/"])
@pytest.mark.parametrize("name", ["a.zip", "a.npz"])
def test_a_damaged_name_in_a_zips_directory_does_not_lose_a_row(name, damaged, tmp_path):
    before, _, after = zip_of(MEMBERS).rpartition(b"1.npy")
    refused(write(tmp_path, {name: before + damaged + after}), "not a valid zip", layout="samples")


def test_a_number_that_is_no_character_is_not_read_as_another(tmp_path):
    content = encode("a.npy", np.array(["a", "b"]))[:-1] + b"\xa8"
    refused(write(tmp_path, {"a.npy": content}), "not valid text")
