"""The recipe for SAELens, on files that `datasets` writes as SAELens asks it to."""

import datasets
import pytest

from tests.dataset import caches
from tests.test_cache_recipes import assert_trains_and_resumes, inspected


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_saelens_trains_and_resumes(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    features = {
        caches.HOOK: datasets.Array2D((caches.CONTEXT, 8), "float32"),
        "token_ids": datasets.Sequence(datasets.Value("int32"), length=caches.CONTEXT),
    }
    written = datasets.Dataset.from_dict(caches.activations(), datasets.Features(features))
    written.save_to_disk("data/activations", num_shards=2)
    assert datasets.load_from_disk("data/activations").to_dict() == caches.activations()

    assert_trains_and_resumes("saelens")
    assert "add `flatten: true`" in inspected("data/activations", capsys)[0]
