"""Every file in configs/recipes/ trains, on a small copy of its project's layout."""

from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

from lightning_latents import LatentWriter, SkipRow
from tests.dataset import projects
from tests.dataset.helpers import named
from tests.dataset.projects import ROWS, TEXT, noise
from tests.dataset.training import fit, fit_by_command, joined
from tests.formats.indexed_support import snapshot, write_mds
from tests.support.ranks import run_ranks
from tests.test_cache_recipes import CACHE_RECIPES
from tests.test_token_recipes import TOKEN_RECIPES

RECIPES = Path(__file__).parents[1] / "configs" / "recipes"

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    return tmp_path / "data"


@pytest.fixture
def run(request, data):
    """Runs the recipe that the test is named after, with smaller steps."""
    name = request.node.name.removeprefix("test_")
    getattr(projects, name)(data)
    before = snapshot(data)
    yield lambda size=4, **options: fit(RECIPES / f"{name}.yaml", f"--data.global_batch_size={size}", **options)
    assert snapshot(data) == before


def expected(rows, shape, dtype=np.float16):
    return torch.from_numpy(np.stack([noise(i, shape, dtype) for i in rows]))


def rows_of(values, dtype=np.float16):
    """The row that each value is nearest to."""
    return (
        torch.cdist(values.flatten(1).float(), expected(range(ROWS), values.shape[1:], dtype).flatten(1).float())
        .argmin(1)
        .tolist()
    )


def labelled_rows(batches):
    rows = (joined(batches, "label") - 100).tolist()
    assert sorted(rows) == list(range(ROWS))
    return rows


def assert_sampled(latents, means):
    """The stored spread is 0.01."""
    assert (latents - means).std() == pytest.approx(0.01, rel=0.03)


def test_every_recipe_has_a_test_and_is_in_the_manual():
    manual = (RECIPES.parents[1] / "docs" / "recipes.md").read_text()
    for path in RECIPES.iterdir():
        assert f"test_{path.stem}" in globals() or path.stem in {*TOKEN_RECIPES, *CACHE_RECIPES, "trident", "clam"}
        assert f"recipes/{path.name}" in manual


def test_mosaic_diffusion(run):
    batches = run()["train"]
    rows = rows_of(joined(batches, "image_latents"))
    assert sorted(rows) == [i for i in range(ROWS) if not projects.is_too_small(i)]
    assert torch.equal(joined(batches, "image_latents"), expected(rows, (4, 32, 32)))
    assert torch.equal(joined(batches, "caption_latents"), expected(rows, TEXT))


def test_micro_diffusion(run):
    batches = run(12, epochs=10)["train"]
    rows, texts = rows_of(joined(batches, "image_latents")), joined(batches, "caption_latents")
    assert sorted(rows) == sorted(10 * list(range(ROWS)))
    assert torch.equal(joined(batches, "image_latents"), expected(range(ROWS), (4, 32, 32))[rows])
    kept = texts.flatten(1).any(1)
    assert 3 < (~kept).sum() < 24
    assert torch.equal(texts[kept], expected(range(ROWS), TEXT)[rows][kept, None])


def test_imagenet_int8(run):
    batches = run()["train"]
    stored = torch.from_numpy(np.stack([projects.quantised(i) for i in labelled_rows(batches)]))
    torch.testing.assert_close(joined(batches, "latent"), (stored / 255 - 0.5) * 24)


def test_fast_dit(run):
    batches = [{"latent": latent, "label": label} for latent, label in run()["train"]]
    assert torch.equal(joined(batches, "latent"), expected(labelled_rows(batches), (4, 32, 32), np.float32))


def test_edm2(run):
    batches = run()["train"]
    mean, std = torch.tensor([[5.81, 3.25, 0.12, -2.15], [4.17, 4.62, 3.71, 3.28]]).view(2, 4, 1, 1)
    raw = joined(batches, "latent") / 0.5 * std + mean
    assert_sampled(raw, expected(labelled_rows(batches), (4, 64, 64), np.float32))


def test_repa(run):
    batches = run()["train"]
    rows = labelled_rows(batches)
    assert_sampled(joined(batches, "latent") / 0.18215, expected(rows, (4, 32, 32), np.float32))
    assert [int(key[-8:]) for batch in batches for key in batch["key"]] == rows


def test_lightning_dit(run):
    batches = run()["train"]
    latents, stored = joined(batches, "latent"), expected(labelled_rows(batches), (32, 16, 16), np.float32)
    is_plain = (latents == stored).flatten(1).all(1)
    assert 0 < is_plain.sum() < ROWS
    assert torch.equal(latents[~is_plain], stored[~is_plain].flip(-1))


def test_mar(run):
    batches = run()["train"]
    latents, stored = joined(batches, "latent") / 0.2325, expected(range(ROWS), (16, 16, 16), np.float32)
    variants = torch.cat([stored, stored.flip(-1)])
    nearest = torch.cdist(latents.flatten(1), variants.flatten(1)).argmin(1)
    assert sorted((nearest % ROWS).tolist()) == list(range(ROWS))
    assert 0 < (nearest < ROWS).sum() < ROWS
    assert torch.equal(joined(batches, "label"), nearest % ROWS // 4)
    assert_sampled(latents, variants[nearest])


def test_nanogpt(run):
    batches = run()
    tokens = joined(batches["train"], "tokens")
    assert tokens.dtype == torch.int64
    assert torch.equal(tokens[tokens[:, 0].argsort()], 40_000 + torch.arange(ROWS * 1025).view(ROWS, 1025))
    assert torch.equal(joined(batches["val"], "tokens"), torch.arange(2050).view(2, 1025))


def test_litgpt(run):
    batches = run()
    tokens = joined(batches["train"], "tokens")
    assert (tokens.dtype, tokens.shape) == (torch.int64, (40, 2049))
    assert tokens[:, 0].bincount().tolist() in ([27, 13], [28, 12])
    assert joined(batches["val"], "tokens").unique().tolist() == [2]


def test_quoted_keys_and_revisions_in_yaml_stay_text(data):
    named(data, ["005", "002", "000"])
    with LatentWriter("data/latents", provenance={"revision": "0012", "version": "1.10"}) as writer:
        writer.write({"x": torch.tensor([[7, 7]])})
    Path("config.yaml").write_text("""
        data:
          train: {path: data/x, layout: samples, rows: ["002", "005"], exclude: ["002"]}
          val: {path: data/latents, expect: {revision: "0012", version: "1.10"}}
          batch_size: 1
    """)
    batches = fit("config.yaml")
    assert [joined(batches[stage], "x").tolist() for stage in ("train", "val")] == [[[0, 0]], [[7, 7]]]


def shift(row, rng):
    return row | {"points": row["points"] + 100, "angle": rng.random()}


def halve(row):
    return row | {"points": row["points"] / 2}


def test_point_clouds(data):
    """With workers, which must survive the sanity check, and a transform on each side."""
    projects.point_clouds(data)
    config = yaml.safe_load((RECIPES / "point_clouds.yaml").read_text())
    config["data"] |= {"transform": f"{__name__}.shift", "eval_transform": f"{__name__}.halve"}
    config["data"] |= {"batch_size": 4, "num_workers": 2}
    Path("config.yaml").write_text(yaml.safe_dump(config))

    batches = fit_by_command("config.yaml", epochs=2)
    for stage, rows, change in [
        ("sanity", range(8, 12), lambda points: points / 2),
        ("train", 2 * list(range(8)), lambda points: points + 100),
        ("val", 2 * list(range(8, 12)), lambda points: points / 2),
    ]:
        assert sorted(joined(batches[stage], "target").tolist()) == [[i, i / 4] for i in sorted(rows)]
        for batch in batches[stage]:
            for points, mask, target in zip(batch["points"], batch["points_mask"], batch["target"], strict=True):
                i = int(target[0])
                assert torch.equal(points[mask], change(expected([i], (3 + i, 3), np.float32)[0]))
    assert len(joined(batches["train"], "angle").unique()) == 16


FEATURES = f"""
data:
  train:
    path: data/train
    where: height >= 32
    fields: [features, class]
  val:
    path: data/val
    where: height >= 32
  batch_size: 4
  eval_batch_size: 2
  transform: {__name__}.skip_undecodable
  eval_transform: {__name__}.skip_undecodable
trainer:
  strategy: ddp
  devices: 3
"""


def skip_undecodable(row):
    if row["class"] % 5 == 0:
        raise SkipRow
    return row


def fit_and_list_classes(config):
    batches = fit_by_command(config, epochs=2)
    assert all(torch.equal(batch["features"][:, 0].long(), batch["class"]) for batch in batches["train"])
    return {stage: [batch["class"].tolist() for batch in batches[stage]] for stage in ("train", "val")}


@pytest.mark.timeout(180)
def test_ranks_stay_in_step_on_mds_with_a_filter_and_skipped_rows(data):
    """The filter leaves one row of the first shard, and the row counts divide by nothing."""
    columns = {"class": ("int", 8), "features": ("ndarray:float32:2", 8), "height": ("int", 8)}
    for split, count in (("train", 67), ("val", 42)):
        rows = [[np.int64(i), np.full(2, i, np.float32), np.int64(13 + i)] for i in range(count)]
        rows = [[value.tobytes() for value in row] for row in rows]
        write_mds(data / split, columns, [rows[:20], rows[20:23], rows[23:]])
    Path("config.yaml").write_text(FEATURES)
    before = snapshot(data)

    ranks = run_ranks(fit_and_list_classes, 3, "config.yaml")
    assert [[len(batch) for batch in rank["train"]] for rank in ranks] == [[4] * 8] * 3
    seen = {stage: [i for rank in ranks for batch in rank[stage] for i in batch] for stage in ("train", "val")}
    assert set(seen["train"]) == {i for i in range(19, 67) if i % 5}
    assert len({len(rank["val"]) for rank in ranks}) == 1
    assert sorted(seen["val"]) == sorted(2 * [i for i in range(19, 42) if i % 5])
    assert snapshot(data) == before
