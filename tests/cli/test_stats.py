import json
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

from lightning_latents import LatentDataset, LatentLoader, LatentWriter
from lightning_latents.cli import main
from lightning_latents.dataset.select.pieces import Pieces
from lightning_latents.order.selection import AllRows
from lightning_latents.transforms import Normalize

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture
def stored(tmp_path):
    def write(**fields):
        with LatentWriter(tmp_path / "data", allow_nonfinite=True, shard_size=20_000) as writer:
            writer.write(fields)
        return str(tmp_path / "data")

    return write


@pytest.fixture
def stats(capsys):
    def run(*arguments):
        assert main(["stats", *map(str, arguments), "--json"]) == 0
        return json.loads(capsys.readouterr().out)["fields"]

    return run


def noise(*shape):
    return torch.from_numpy(np.random.default_rng(0).normal(size=shape))


def assert_moments(field, channels, tolerance=1e-12):
    """`channels` has a line of values for each channel."""
    values = channels.double().numpy()
    np.testing.assert_allclose(field["mean"], values.mean(axis=1), rtol=tolerance)
    np.testing.assert_allclose(field["std"], values.std(axis=1), rtol=tolerance)
    np.testing.assert_allclose(list(field["overall"].values()), [values.mean(), values.std()], rtol=tolerance)
    assert field["values"] == values.size


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e4m3fn, torch.uint8])
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_channels_match_two_passes_in_float64(stored, stats, dtype, axis):
    values = (noise(300, 3, 4, 5).abs() * 20 + torch.arange(5)).to(dtype)
    field = stats(stored(z=values, caption=["text"] * 300), "--axis", axis).pop("z")
    assert_moments(field, values.double().movedim(axis % 3 + 1, 0).flatten(1))
    assert field["axis"] == axis


def test_a_large_mean_does_not_swamp_a_small_spread(stored, stats):
    values = noise(3000, 2) * 1e-3 + 1e8
    assert_moments(stats(stored(z=values))["z"], values.T, tolerance=1e-5)


def test_uneven_rows_count_by_their_values_and_padding_does_not(stored, stats):
    rows = list((noise(450, 6) + 3).split([row % 10 for row in range(100)]))
    path, values = stored(text=rows, other=noise(100, 2)), torch.cat(rows)
    fields = stats(path, "--axis", "text=-1", "--fields", "{text: {pad: 12}, other: }")
    assert_moments(fields["text"], values.T)
    assert fields["other"]["axis"] == 0
    pooled = stats(path)["text"]
    assert pooled["axis"] is None
    assert_moments(pooled, values.view(1, -1))


def test_the_selection_the_cast_and_the_choice_apply(stored, stats):
    values = noise(400, 2) + 1
    path = stored(z=values, id=torch.arange(400), low=torch.zeros(400), high=torch.ones(400))
    field = stats(path, "--where", "id >= 150", "--fields", "{z: {cast: float16}}")["z"]
    assert_moments(field, values[150:].half().T)
    drawn = stats(path, "--fields", "{z: {options: [low, high], weights: [1, 3]}}")["z"]
    assert drawn["mean"] == pytest.approx(0.75, abs=0.08)


def test_the_output_is_ready_for_normalize(stored, stats, capsys):
    values = (noise(200, 3, 4) * torch.tensor([[1], [5], [0.01]]) + 7).float()
    path = stored(z=values, tokens=torch.ones(200, 2).long())
    field = stats(path)["z"]
    assert main(["stats", path]) == 0
    (config,) = yaml.safe_load(capsys.readouterr().out.partition("under data:")[2])["device_transforms"]
    assert config["class_path"] == "lightning_latents.transforms.Normalize"
    from_json = Normalize("z", mean=field["mean"], std=field["std"], axis=field["axis"])
    for transform in (from_json, Normalize(**config["init_args"])):
        (batch,) = LatentLoader(LatentDataset(path), batch_size=200, batch_transforms=[transform])
        np.testing.assert_allclose(batch["z"].mean(dim=(0, 2)), 0, atol=1e-4)
        np.testing.assert_allclose(batch["z"].std(dim=(0, 2), correction=0), 1, atol=1e-4)


def test_a_constant_channel_is_named_and_left_unscaled(stored, stats, capsys):
    path = stored(z=torch.stack([noise(700), torch.full((700,), 0.1, dtype=torch.float64)], dim=1))
    assert stats(path)["z"]["std"][1] == 0
    assert main(["stats", path]) == 0
    out, err = capsys.readouterr()
    assert "never vary" in out and "Measuring: 700 of 700 rows" in err
    assert yaml.safe_load(out.partition("under data:")[2])["device_transforms"][0]["init_args"]["std"][1] == 1


def test_a_nonfinite_value_is_an_error_with_its_row(stored, capsys):
    values = noise(100, 3)
    values[61, 1] = torch.inf
    assert main(["stats", stored(z=values)]) == 2
    assert "'z' of row 61 " in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("mds_bytes", [], "Declare the dtype"),
        ("mds_ndarray", ["--axis", "last"], "whole number"),
        ("mds_ndarray", ["--axis", "feature=1"], "Did you mean 'features'"),
        ("mds_ndarray", ["--plot", "picture.doc"], "--plot takes"),
    ],
)
def test_bad_arguments_are_refused_before_the_pass(capsys, name, arguments, message):
    assert main(["stats", str(FIXTURES / name), *arguments]) == 2
    err = capsys.readouterr().err
    assert message in err and "Measuring" not in err


def test_the_plot_has_a_panel_for_each_field(stored, stats, tmp_path):
    stats(stored(**{"$\\few$": noise(20, 4), "many": noise(20, 100)}), "--plot", tmp_path / "plot.svg")
    picture = (tmp_path / "plot.svg").read_text()
    assert "$\\few$" in picture and "many" in picture and picture.count('id="axes_') == 2


def test_pieces_stay_within_their_bytes_after_rows_that_were_passed_over():
    pieces, sizes = Pieces(AllRows(5000), piece_bytes=100_000), []
    for rows in pieces:
        assert rows[0] == sum(sizes)
        sizes.append(len(rows))
        pieces.saw(1000 * int((rows >= 1000).sum()))
    assert (sum(sizes), max(sizes)) == (5000, 100)
