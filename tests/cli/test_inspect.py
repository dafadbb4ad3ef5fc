import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

from lightning_latents import LatentWriter
from lightning_latents.cli import main
from tests.dataset import projects
from tests.dataset.helpers import FIXTURES, opened, stacked, written
from tests.dataset.training import fit, fit_by_command
from tests.formats.indexed_support import write_mds

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")

HALF, SINGLE, WHOLE = torch.float16, torch.float32, torch.int64
TEXT_TO_IMAGE = {"caption": str, "caption_latents": (HALF, 77, 1024), "latents_256": (HALF, 4, 32, 32)}
FAST_DIT = {"imagenet256_features": (SINGLE, 4, 32, 32), "imagenet256_labels": (WHOLE,)}


@pytest.fixture
def inspect(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(path, *flags, code=0):
        capsys.readouterr()
        assert main(["inspect", str(path), *map(str, flags)]) == code
        printed = capsys.readouterr()
        return printed.err if code else json.loads(printed.out) if "--json" in flags else printed.out

    return run


def pasted(text):
    """The end of the output, in a file."""
    return written(Path("pasted.yaml"), text[text.index("\n# A config") :])


def first_batch(config, train=fit):
    return train(config, "--data.batch_size=2")["train"][0]


@pytest.mark.parametrize(
    ("project", "path", "fields"),
    [
        ("mosaic_diffusion", "laion", TEXT_TO_IMAGE),
        ("micro_diffusion", "cc12m", TEXT_TO_IMAGE),
        ("imagenet_int8", "vae_mds", {"label": (WHOLE,), "label_as_text": str, "vae_output": (torch.uint8, 4, 32, 32)}),
        ("fast_dit", "features", FAST_DIT),
        ("fast_dit", "features/imagenet256_features", FAST_DIT),
        ("edm2", "img512-sd.zip", {"img512-sd": (SINGLE, 4, 64, 64), "label": (WHOLE,)}),
        ("repa", "imagenet", {"vae-sd": (SINGLE, 4, 32, 32), "label": (WHOLE,)}),
        ("lightning_dit", "imagenet_train_256", {"labels": (WHOLE,), "latents": (SINGLE, 32, 16, 16)}),
        ("mar", "cached", {"moments": (SINGLE, 16, 16, 16), "label": (WHOLE,)}),
        ("nanogpt", "openwebtext", {"tokens": (WHOLE, 1025)}),
        ("litgpt", "slimpajama", {"tokens": (WHOLE, 1025)}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_suggested_config_trains_as_it_is_pasted(inspect, tmp_path, project, path, fields):
    getattr(projects, project)(tmp_path)
    found = {
        name: type(value[0]) if isinstance(value, list) else (value.dtype, *value.shape[1:])
        for name, value in first_batch(pasted(inspect(path))).items()
    }
    assert found == fields


def test_suggestions_tell_the_spread_pair_the_flips_and_find_the_splits(inspect, tmp_path):
    for write in (projects.edm2, projects.mar, projects.nanogpt, projects.mosaic_diffusion):
        write(tmp_path)
    edm2, mar, tokens, laion = (
        inspect(path, "--json")["config"]["data"] for path in ("img512-sd.zip", "cached", "openwebtext", "laion")
    )
    assert [data["device_transforms"][0]["init_args"]["spread"] for data in (edm2, mar)] == ["std", "logvar"]
    assert mar["train"]["fields"]["moments"]["options"] == ["moments", "moments_flip"]
    assert (tokens["train"]["path"], tokens["val"]["path"]) == ("openwebtext/train.bin", "openwebtext/val.bin")
    assert laion["train"]["where"] == "size(latents_256) > 0"


@pytest.mark.parametrize(
    "folder", sorted(path.name for path in FIXTURES.iterdir() if path.is_dir() and "__" not in path.name)
)
def test_every_fixture_gets_a_config_that_reads_all_of_its_rows(inspect, folder):
    report = inspect(FIXTURES / folder, "--json", *(["--block-size", 16] if "tokens" in folder else []))
    dataset = opened(**report["config"]["data"]["train"])
    assert report["rows"] == (38 if "tokens" in folder else 60)
    rows = dataset.__getitems__(range(len(dataset)))
    assert rows[-1].keys() == report["batch"].keys()


def test_the_report_gives_format_rows_shards_and_fields(inspect):
    folder = FIXTURES / "safetensors_shards"
    report = inspect(folder, "--json", "--where", "labels >= 1050")
    assert (report["format"], report["rows"], report["selected_rows"], report["shards"]) == ("safetensors", 60, 10, 3)
    assert report["bytes"] == sum(path.stat().st_size for path in folder.glob("*.safetensors"))
    text = {
        "dtype": "bfloat16",
        "shape": [5, 6],
        "bytes": [60, 60],
        "example": "9.25 9.375 9.5 ...",
        "by_default": True,
    }
    assert report["fields"]["text"] == text
    lines = [" ".join(line.split()) for line in inspect(folder, "--where", "labels >= 1050").splitlines()]
    assert {"format safetensors", "rows 60 (10 selected)", "labels int64 () 8 1050"} <= set(lines)


def test_a_file_per_row_has_no_size_and_only_a_token_stream_gets_the_note_on_its_dtype(inspect):
    Path("rows").mkdir()
    for row in range(3):
        np.save(f"rows/{row}.npy", np.zeros(4))
    assert inspect("rows", "--json", "--layout", "samples")["bytes"] is None
    np.arange(64, dtype=np.uint16).tofile("train.bin")
    np.save("tokens.npy", np.arange(64, dtype=np.uint16).reshape(8, 8))
    assert "The tokens are read as uint16" in " ".join(inspect("train.bin", "--json", "--block-size", 8)["notes"])
    assert "The tokens are read as" not in " ".join(inspect("tokens.npy", "--json")["notes"])


def test_provenance_is_shown_and_a_table_has_its_own_size(inspect):
    with LatentWriter("latents", provenance={"encoder": "vae"}) as writer:
        writer.write({"z": torch.zeros(3, 2)})
    assert inspect("latents", "--json")["provenance"] == {"encoder": "vae"}
    assert inspect(written(Path("y.csv"), "y\n1\n2\n"), "--json")["bytes"] == 6


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize("scale", [0.05, 1, 30])
def test_the_dtype_of_raw_bytes_is_guessed_and_called_a_guess(inspect, dtype, scale):
    values = torch.from_numpy(projects.noise(0, (4, 16, 16), np.float32) * scale).to(getattr(torch, dtype))
    write_mds(Path("raw"), {"latent": ("bytes", None)}, [[[values.view(torch.uint8).numpy().tobytes()]]])
    report = inspect("raw", "--json")
    assert report["config"]["data"]["train"]["fields"] == {"latent": {"dtype": dtype, "shape": [4, 16, 16]}}
    assert "guessed" in report["notes"][0]


ODD_NAMES = ["a b", "a.b", "in", "no", "null", "007", "1e3", "x: [y", "# z", "${HOME}", "[red]é猫", "a`b", 'q"\\']
ODD_NAMES += ["\x1b[2J", "two\nlines", "\u202eevil", "options", "init_args", "name", "items", "k+"]


def test_odd_field_names_reach_neither_the_terminal_nor_the_config_as_anything_but_text(inspect):
    values = [projects.noise(i, (64,)).tobytes() for i in range(len(ODD_NAMES))]
    write_mds(Path("odd name #1"), dict.fromkeys(ODD_NAMES, ("bytes", None)), [[values, [b""] * len(values), values]])
    text = inspect("odd name #1")
    assert text.replace("\n", "").isprintable()
    assert list(inspect("odd name #1", "--json")["fields"]) == ODD_NAMES
    batch = first_batch(pasted(text), fit_by_command)
    assert {name: value[1].numpy().tobytes() for name, value in batch.items()} == dict(
        zip(ODD_NAMES, values, strict=True)
    )


class Tripwire:
    def __reduce__(self):
        return Path("unpickled").touch, ()


def test_a_pickle_is_named_but_never_loaded(inspect):
    write_mds(Path("mds"), {"extra": ("pkl", None), "y": ("int", 8)}, [[[pickle.dumps(Tripwire()), bytes(8)]]])
    report = inspect("mds", "--json")
    assert (report["fields"]["extra"]["dtype"], list(report["batch"])) == ("pickle", ["y"])
    assert not Path("unpickled").exists()


@pytest.mark.parametrize(
    "config",
    [
        "path: data\nwhere: x >= 2\n",
        "\ufeffdata:\r\n  train:\r\n    - {path: data, where: x >= 2}\r\n",
        "data: {class_path: a.B, init_args: {train: {path: data, where: x >= 2}}}".encode("utf-16"),
    ],
)
def test_a_yaml_file_names_the_source_and_flags_override_it(inspect, config):
    stacked(Path("data"), x=np.arange(5), y=np.arange(5))
    written(Path("source.YML"), config)
    assert inspect("source.YML", "--json")["selected_rows"] == 3
    report = inspect("source.YML", "--json", "--where", "x >= 4", "--fields", "{z: {name: y, cast: uint8}}")
    assert (report["selected_rows"], report["batch"]) == (1, {"z": {"dtype": "uint8", "shape": []}})
    assert yaml.safe_load(pasted(inspect("source.YML")).read_text())["data"]["train"]["where"] == "x >= 2"


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("path: nowhere", "nowhere"),
        ("path: data\nfields: [lable]", "Did you mean 'label'"),
        ("path: data\nwehre: x", "Did you mean 'where'"),
        ("path: data\n\tfields: [x]", "not valid YAML at line 2"),
        ("data: {train: [data, {fields: [x]}]}", "holds only 'fields'"),
        ("", "holds no settings"),
    ],
)
def test_bad_input_gives_one_line_and_exit_code_2(inspect, config, message):
    stacked(Path("data"), label=[1, 2], x=[1, 2])
    error = inspect(written(Path("source.yaml"), config), code=2)
    assert error.startswith("error: ")
    assert error.count("\n") == 1
    assert message in error
