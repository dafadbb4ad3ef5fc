"""A program written against a release keeps working. Names, parameters and flags may be added, and nothing else."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

from lightning_latents import LatentDataset, LatentLoader, LatentsError, SkipRow, Source
from lightning_latents.cli import main
from tests.release.interface import describe_command, describe_member, parameters_of, public_bases, public_object

HERE = Path(__file__).parent

# tests/remote checks what those of the stores do.
VARIABLES = """
    LIGHTNING_LATENTS_CACHE RANK WORLD_SIZE AWS_ACCESS_KEY_ID AWS_SECRET_ACCESS_KEY AWS_SESSION_TOKEN AWS_PROFILE
    AWS_ENDPOINT_URL AWS_REGION S3_ENDPOINT_URL GOOGLE_APPLICATION_CREDENTIALS GOOGLE_SERVICE_ACCOUNT
    AZURE_STORAGE_ACCOUNT_NAME AZURE_STORAGE_ACCOUNT_KEY AZURE_STORAGE_SAS_KEY
"""


def pinned(part):
    cases = []
    for path in sorted(HERE.glob("*/interface.json")):
        for name, released in json.loads(path.read_text())[part].items():
            cases.append(pytest.param(name, released, id=f"{path.parent.name}-{name}"))
    assert cases, f"{HERE} holds no pins."
    return cases


def check_parameters(released, today, label):
    released_names = {name for name, *_ in released}
    kept = [parameter for parameter in today if parameter[0] in released_names]
    assert kept == released, f"The parameters of {label} have changed."
    for place, (name, kind, *default) in enumerate(today):
        if name in released_names or kind.startswith("variadic"):
            continue
        assert default, f"The new parameter {name} of {label} needs a default."
        later_positionals = [other for other in kept if other in today[place:] and other[1].startswith("positional")]
        assert not later_positionals, f"The new parameter {name} of {label} moves released ones."


@pytest.mark.parametrize(("path", "released"), pinned("names"))
def test_a_released_name_keeps_its_parameters_and_members(path, released):
    value = public_object(path)
    if "members" not in released:
        check_parameters(released["parameters"], parameters_of(value), path)
        return
    assert set(released["bases"]) <= set(public_bases(value))
    for name, member in released["members"].items():
        today = describe_member(value, name)
        if isinstance(member, list) and isinstance(today, list):
            check_parameters(member, today, f"{path}.{name}")
        else:
            assert today == member, f"{path}.{name} has gone or changed."


@pytest.mark.parametrize("exception", [LatentsError, SkipRow])
def test_a_released_exception_takes_a_message_or_none(exception):
    assert str(exception("not finite")) == "not finite"
    assert str(exception()) == ""


@pytest.mark.parametrize(("command", "released"), pinned("commands"))
def test_a_released_command_keeps_its_flags(command, released):
    today = describe_command(command)
    for name, argument in released.items():
        assert name in today, f"{command} has lost {name}."
        if argument["choices"] and today[name]["choices"]:
            today[name]["choices"] = [choice for choice in argument["choices"] if choice in today[name]["choices"]]
        assert today[name] == argument, f"{name} of {command} has changed."
    assert [name for name, argument in today.items() if argument["required"] and name not in released] == []


@pytest.mark.filterwarnings("ignore:.*args parameter")
@pytest.mark.parametrize("command", ["fit", "validate", "test", "predict"])
def test_a_trainer_command_keeps_its_flags(command, capsys):
    """The rest are Lightning's, or follow from the parameters of `LatentDataModule`."""
    with pytest.raises(SystemExit, match=r"^0$"):
        main([command, "--help"])
    flags = set(re.findall(r"--([a-z_]+)", capsys.readouterr().out))
    assert {"config", "print_config", "seed_everything", "trainer", "model", "data", "ckpt_path"} <= flags


def test_the_released_variables_stay_in_the_manual():
    pages = (HERE.parents[1] / "docs").rglob("*.md")
    words = {word for page in pages for word in re.findall(r"\w+", page.read_text())}
    assert set(VARIABLES.split()) <= words


def test_a_variable_names_the_cache_folder_unless_the_source_does(tmp_path, monkeypatch):
    table = tmp_path / "table.csv"
    table.write_text("label\n3\n4\n")
    monkeypatch.setenv("LIGHTNING_LATENTS_CACHE", str(tmp_path / "from_variable"))
    LatentDataset(Source(table, cache_dir=tmp_path / "from_source"))
    assert any((tmp_path / "from_source").iterdir())
    assert not (tmp_path / "from_variable").exists()
    LatentDataset(table)
    assert any((tmp_path / "from_variable").iterdir())


def test_variables_give_the_rank_outside_a_process_group(tmp_path, monkeypatch):
    np.save(tmp_path / "id.npy", np.arange(8))
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    loader = LatentLoader(LatentDataset(tmp_path / "id.npy"), batch_size=2, shuffle=False)
    assert [batch["id"].tolist() for batch in loader] == [[2, 3], [6, 7]]
