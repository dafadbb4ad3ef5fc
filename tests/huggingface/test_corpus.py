"""The how-to on precomputing a corpus, with pretrained encoders that it downloads from the hub."""

import json
import random

import pytest
import torch
from PIL import Image
from sklearn.datasets import load_sample_image

from lightning_latents import LatentDataset, Source
from tests.docs import runner

CAPTIONS = {
    "china.jpg": ["a temple", "a red temple above a lake", "old roofs among trees, under a white sky"],
    "flower.jpg": ["a flower", "an orange flower in front of dark leaves", "petals"],
}
CORRUPT, BLANK = 7, 21


def write_corpus(folder):
    """Crops of two photographs."""
    rng, lines = random.Random(0), []
    (folder / "images").mkdir()
    for row in range(52):
        name = rng.choice(list(CAPTIONS))
        width, height = rng.choice([(300, 160), (200, 190), (150, 320)])
        left, top = rng.randrange(300), rng.randrange(100)
        image = Image.fromarray(load_sample_image(name)).crop((left, top, left + width, top + height))
        (Image.new("RGB", image.size) if row == BLANK else image).save(folder / f"images/{row}.jpg")
        entry = {"file": f"images/{row}.jpg", "width": width, "height": height}
        lines.append(json.dumps(entry | {"captions": CAPTIONS[name][: rng.randint(1, 3)]}) + "\n")
    (folder / f"images/{CORRUPT}.jpg").write_bytes(b"<html>Not found</html>")
    (folder / "corpus.jsonl").write_text("".join(lines[:40]))
    (folder / "next-week.jsonl").write_text("".join(lines[40:]))


@pytest.mark.timeout(900)
def test_the_page_stores_what_the_encoders_give_for_each_image(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    write_corpus(tmp_path)
    page = runner.run("docs/precompute-a-corpus.md").names

    rows = LatentDataset(Source("latents/dino", join="latents/resnet"))
    inputs = [row for row in range(52) if row not in (CORRUPT, BLANK)]
    assert rows[:]["file"] == [f"images/{row}.jpg" for row in inputs]
    encoders, corpus = [page["Encoder"]().eval(), page["SecondEncoder"]().eval()], page["Corpus"]()
    for place in (0, 7, 20, 38, 49):
        batch = page["collate"]([corpus[inputs[place]]])
        with torch.no_grad():
            alone = encoders[0].predict_step(batch) | encoders[1].predict_step(batch)
        for name in ("latent", "pooled"):
            torch.testing.assert_close(rows[place][name], alone[name][0], atol=0.01, rtol=0.01)
        torch.testing.assert_close(rows[place]["text"], list(alone["text"][0].unbind()))
    assert torch.load("model.ckpt")["global_step"] == 20
