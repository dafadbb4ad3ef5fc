"""The caches of other trainers train and resume from their recipes, and from the config that `inspect` prints."""

from pathlib import Path

import numpy as np
import pytest
import torch

from lightning_latents.cli import main
from tests.dataset import caches
from tests.dataset.caches import ROWS, latent, rows_in, values, video_of
from tests.dataset.helpers import written
from tests.dataset.test_cells import saved, table
from tests.dataset.training import data_module, fit_with_a_stop
from tests.formats.indexed_support import snapshot

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "error::lightning_latents.LatentsWarning")

RECIPES = Path(__file__).parents[1] / "configs" / "recipes"

# For each recipe, what row `i` holds in each field. The first field tells the row.
CACHE_RECIPES = {
    "kohya": lambda i: {"latent": latent(i), "t5_out": values(i, 5, 8), "l_pooled": values(i, 8)},
    "musubi": lambda i: {
        "latent": latent(i, 1 if i % 3 == 2 else 2, dtype=torch.bfloat16),
        "text": values(video_of(i), 2 + video_of(i), 8, dtype=torch.bfloat16),
    },
    "fastvideo": lambda i: {"latent": latent(i, 2), "text": values(i, 2 + i, 8)},
    "open_sora": lambda i: {"video_latents": latent(i, 2), "text_t5": values(i, 5, 8), "text_clip": values(i, 8)},
    "saelens": lambda i: {"activation": values(i, 8), "token_id": torch.tensor(i, dtype=torch.int32)},
}


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def checked_rows(batches, name, renamed=None):
    """The rows that came, after a look at all of their values. `renamed` has the fields' names in these batches."""
    fields = dict(zip(CACHE_RECIPES[name](0), renamed or CACHE_RECIPES[name](0), strict=True))
    rows = []
    for batch in batches:
        for place, row in enumerate(rows_in(batch[next(iter(fields.values()))])):
            rows.append(row)
            for field, expected in CACHE_RECIPES[name](row).items():
                found = batch[fields[field]][place]
                if f"{fields[field]}_mask" in batch:
                    found = found[batch[f"{fields[field]}_mask"][place]]
                is_flipped = renamed and name == "kohya" and field == "latent" and not torch.equal(found, expected)
                torch.testing.assert_close(found.flip(-1) if is_flipped else found, expected, rtol=0, atol=0)
    return rows


def assert_trains_and_resumes(name):
    arguments = (RECIPES / f"{name}.yaml", "--data.global_batch_size=2")
    rows = checked_rows(fit_with_a_stop(*arguments, steps=ROWS // 2), name)
    assert sorted(rows) == list(range(ROWS))
    assert rows == checked_rows(data_module(*arguments).train_dataloader(), name)


def inspected(path, capsys):
    assert main(["inspect", path]) == 0
    text = capsys.readouterr().out
    assert "# No config" not in text, text
    return text, written(Path("pasted.yaml"), text[text.index("\n# A config") :])


@pytest.mark.parametrize("name", CACHE_RECIPES)
def test_a_recipe_trains_and_resumes(name, tmp_path):
    getattr(caches, name)(tmp_path / "data")
    before = snapshot(tmp_path / "data")
    assert_trains_and_resumes(name)
    assert snapshot(tmp_path / "data") == before


@pytest.mark.parametrize(
    ("name", "path", "fields"),
    [
        ("kohya", "data/images", ["latents", "t5_out", "l_pooled"]),
        ("musubi", "data/cache", ["latents", "varlen_t5_bfloat16"]),
        ("fastvideo", "data/combined_parquet_dataset", ["vae_latent", "text_embedding"]),
        ("open_sora", "data/meta/clips.csv", ["latents", "text_t5", "text_clip"]),
    ],
)
def test_inspect_prints_a_config_that_gives_the_rows(name, path, fields, tmp_path, capsys):
    getattr(caches, name)(tmp_path / "data")
    text, config = inspected(path, capsys)
    batches = data_module(config, "--data.batch_size=2").train_dataloader()
    assert sorted(checked_rows(batches, name, fields)) == list(range(ROWS))
    assert "left out" not in text


def test_inspect_offers_to_flatten_activations(tmp_path, capsys):
    caches.saelens(tmp_path / "data")
    text, config = inspected("data/activations", capsys)
    assert "add `flatten: true`" in text
    (batch,) = data_module(config, "--data.train.flatten=true", f"--data.batch_size={ROWS}").train_dataloader()
    assert sorted(checked_rows([batch], "saelens", [caches.HOOK, "token_ids"])) == list(range(ROWS))


def test_inspect_keeps_the_splits_of_a_sized_cache_apart(tmp_path, capsys):
    for split in ("train", "val"):
        caches.musubi(tmp_path / "data" / split)
    _, config = inspected("data", capsys)
    assert len(data_module(config).train_dataloader().dataset) == ROWS


def test_inspect_finds_sizes_that_only_the_arrays_show(capsys):
    for row in range(ROWS):
        np.savez(f"photo{row}.npz", **{"z_{}x{}".format(*caches.size_of(row)): latent(row)})
    _, config = inspected(".", capsys)
    batches = data_module(config, "--data.batch_size=2").train_dataloader()
    assert sorted(row for batch in batches for row in rows_in(batch["z"])) == list(range(ROWS))


@pytest.mark.parametrize("kind", ["npy", "pt", "safetensors"])
def test_inspect_opens_the_files_in_cells(kind, capsys):
    arrays = [values(row, 3) for row in range(ROWS)]
    cells = [saved(kind, array if kind == "npy" else {"a": array, "b": -array}) for array in arrays]
    _, config = inspected(table(item=[*cells, b""]), capsys)
    (batch,) = data_module(config).train_dataloader()
    assert sorted(rows_in(batch["item" if kind == "npy" else "item.a"])) == list(range(ROWS))
