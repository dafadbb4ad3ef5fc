"""Several arrays of different shapes in a row, such as the embeddings of its captions."""

import os

import pytest
import torch

from lightning_latents import Choice, Field, LatentDataset, LatentLoader, LatentsError, LatentWriter, Source
from lightning_latents.cli import main
from tests.writing.corpus import captions_of, plain, stored


def write_captions(path, rows=12):
    with LatentWriter(path, shard_size=500) as writer:
        for ids in (range(3), range(3, 4), range(4, rows)):
            words = [[f"{row} {number}" for number in range(len(captions_of(row)))] for row in ids]
            writer.write({"id": list(ids), "text": list(map(captions_of, ids)), "words": words})
    return path


def test_a_row_gives_its_list_and_pack_keeps_it(tmp_path):
    write_captions(tmp_path / "in")
    assert main(["pack", str(tmp_path / "in"), str(tmp_path / "out")]) == 0
    assert main(["verify", str(tmp_path / "out")]) == 0
    for name in ("in", "out"):
        assert [row["text"] for row in stored(tmp_path / name)] == [plain(captions_of(row)) for row in range(12)]


def test_a_choice_draws_one_and_pad_gives_its_true_mask(tmp_path):
    fields = {
        "id": None,
        "text": Choice(Field("text", cast="float32", pad="longest"), axis=0, group="caption"),
        "words": Choice("words", axis=0, group="caption"),
    }
    dataset = LatentDataset(Source(write_captions(tmp_path), fields=fields))
    loader = LatentLoader(dataset, batch_size=6)
    seen = set()
    for batch in [batch for _ in range(20) for batch in loader]:
        for words, text, mask in zip(batch["words"], batch["text"], batch["text_mask"], strict=True):
            row, number = map(int, words.split())
            assert torch.equal(text[mask], captions_of(row)[number].float())
            assert not text[~mask].any()
            seen.add((row, number))
    assert seen == {(row, number) for row in range(12) for number in range(len(captions_of(row)))}
    assert dataset[:]["text_mask"].sum(1).tolist() == [len(captions_of(row)[0]) for row in range(12)]


@pytest.mark.parametrize("field", [Field(pad="longest"), Field(cast="float32")])
def test_settings_for_one_array_point_to_a_choice(tmp_path, field):
    with pytest.raises(LatentsError, match="draw one with Choice"):
        LatentDataset(Source(write_captions(tmp_path), fields={"text": field}))


def test_a_choice_is_uneven_though_the_first_values_agree(tmp_path):
    with LatentWriter(tmp_path) as writer:
        writer.write({"text": [[torch.ones(2), torch.ones(3)]] * 32})
    (batch,) = LatentLoader(LatentDataset(Source(tmp_path, fields={"text": Choice("text", axis=0)})), batch_size=32)
    assert set(map(len, batch["text"])) == {2, 3}


def test_lists_of_one_shape_are_stacked_unless_they_are_nested_tensors(tmp_path):
    even, uneven = [torch.ones(2).bfloat16()] * 2, [torch.ones(2).bfloat16(), torch.ones(0).bfloat16()]
    with LatentWriter(tmp_path / "stacked") as writer:
        writer.write({"text": [even]})
        with pytest.raises(LatentsError, match=r"row 1 holds arrays of different shapes.*as_nested_tensor"):
            writer.write({"text": [uneven]})
    assert LatentDataset(tmp_path / "stacked")[0]["text"].shape == (2, 2)
    with LatentWriter(tmp_path / "lists") as writer:
        writer.write({"text": [torch.nested.as_nested_tensor(even, layout=torch.jagged)]})
        writer.write({"text": [uneven, []]})
    assert [row["text"] for row in stored(tmp_path / "lists")] == [plain(even), plain(uneven), []]
    with pytest.raises(LatentsError, match=r"row 2 .* lists 0 values"):
        LatentDataset(Source(tmp_path / "lists", fields={"text": Choice("text", axis=0)}))


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ([torch.ones(1), torch.ones(2).half()], r"has float16 of shape \(2,\), but the field holds lists of 1-dim"),
        ([torch.ones(1, 2)], r"has float32 of shape \(1, 2\)"),
        ("words", "is str 'words', but other rows hold lists"),
        ([torch.ones(1), torch.full((2,), torch.inf)], "holds NaN or infinity"),
    ],
)
def test_a_row_of_another_kind_is_refused(tmp_path, row, message):
    with pytest.raises(LatentsError, match=f"'text' of row 1 {message}"), LatentWriter(tmp_path) as writer:
        writer.write({"text": [[torch.ones(1), torch.ones(2)], row]})


@pytest.mark.parametrize("number", [-1, 3, 2**61, 2**63 - 1])
@pytest.mark.parametrize("place", [0, 1, 2])
def test_a_damaged_count_or_shape_is_named(tmp_path, place, number):
    with LatentWriter(tmp_path) as writer:
        writer.write({"text": [[torch.ones(1), torch.ones(2)]]})
    with next(tmp_path.glob("*.safetensors")).open("r+b") as shard:
        shard.seek(-12 - 8 * (3 - place), os.SEEK_END)
        shard.write(number.to_bytes(8, "little", signed=True))
    for field in (None, Choice("text", axis=0)):
        with pytest.raises(LatentsError, match=r"'text' of row 0 .* is damaged"):
            LatentDataset(Source(tmp_path, fields={"text": field}))
