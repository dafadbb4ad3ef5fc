import numpy as np
import pytest
import torch

from lightning_latents import Choice, Field, Join, LatentLoader, LatentsError
from lightning_latents.storage.memory.spans import EvenSpans
from tests.dataset.helpers import FIXTURES, opened, ramp, read, stacked, written

COUNT = 4000


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Variant `v` of row `i` holds `10 * i + v`."""
    variants = 10 * np.arange(COUNT)[:, None] + np.arange(3)
    arrays = {name: variants[:, number] for number, name in enumerate("abc")}
    wide = np.broadcast_to(variants[:, None, :, None], (COUNT, 2, 3, 4))
    return stacked(tmp_path_factory.mktemp("choice"), **arrays, three=variants, two=variants[:, :2], wide=wide)


def drawn(loader, name="x"):
    """The variant of each row in the loader's next epoch, and -1 for the rows that it did not serve."""
    variants = np.full(COUNT, -1)
    for batch in loader:
        values = batch[name].reshape(len(batch[name]), -1).numpy()
        assert (values == values[:, :1]).all()
        variants[values[:, 0] // 10] = values[:, 0] % 10
    return variants


def loader_of(folder, fields, **arguments):
    return LatentLoader(opened(folder, fields=fields), **{"batch_size": 500, **arguments})


@pytest.mark.parametrize(
    ("choice", "shares"),
    [
        (Choice(["a", "b"]), [0.5, 0.5, 0]),
        (Choice(["a", "b", "c"], weights=[3, 0, 1]), [0.75, 0, 0.25]),
        (Choice("three", axis=0), [1 / 3] * 3),
        (Choice("wide", axis=1, weights=[0, 1, 4]), [0, 0.2, 0.8]),
        (Choice("wide", axis=-2), [1 / 3] * 3),
    ],
)
def test_variants_are_drawn_by_weight_and_evaluation_takes_the_first(folder, choice, shares):
    counts, expected = np.bincount(drawn(loader_of(folder, {"x": choice})), minlength=3), COUNT * np.array(shares)
    assert (abs(counts - expected) <= 4 * np.sqrt(expected * (1 - np.array(shares)))).all()
    assert (drawn(loader_of(folder, {"x": choice}, mode="eval")) == 0).all()


def test_a_draw_depends_on_the_seed_the_row_and_the_pass_alone(folder):
    fields = {"x": Choice(["a", "b", "c"])}
    loader = loader_of(folder, fields)
    first, second = drawn(loader), drawn(loader)
    ranks = [drawn(loader_of(folder, fields, batch_size=100, rank=rank, world_size=4)) for rank in range(4)]
    assert np.array_equal(np.max(ranks, axis=0), first)
    assert np.array_equal(drawn(loader_of(folder, fields, num_workers=2, timeout=120)), first)
    for other in (second, drawn(loader_of(folder, fields, seed=1))):
        assert 0.3 < (other == first).mean() < 0.37


def test_the_draws_of_this_version_are_pinned(folder):
    assert drawn(loader_of(folder, {"x": Choice(["a", "b", "c"])}))[:12].tolist() == [
        2,
        2,
        0,
        2,
        0,
        2,
        1,
        0,
        2,
        0,
        1,
        2,
    ]


def test_fields_of_a_group_move_together_and_others_do_not(folder):
    fields = {"x": Choice(["a", "b", "c"], group="g"), "y": Choice("wide", axis=1, group="g")}
    (batch,) = loader_of(folder, fields | {"z": Choice("three", axis=0)}, batch_size=COUNT)
    assert batch["y"].shape == (COUNT, 2, 4)
    assert torch.equal(batch["x"], batch["y"][:, 1, 3])
    assert 0.3 < (batch["x"] == batch["z"]).float().mean() < 0.37


@pytest.mark.parametrize("choice", [Choice(["a", "b", "c"]), Choice("wide", axis=1)])
def test_only_the_chosen_bytes_are_copied(folder, monkeypatch, choice):
    loader, copied, copy = loader_of(folder, {"x": choice}, batch_size=COUNT, epoch_size=COUNT), [], EvenSpans.copy

    def counting(rows, which, out=None):
        result = copy(rows, which, out)
        if not isinstance(rows._owners[0], np.ndarray) or rows._owners[0].dtype != np.uint8:  # from a file
            copied.append(result.nbytes)
        return result

    monkeypatch.setattr(EvenSpans, "copy", counting)
    batch = next(iter(loader))
    assert copied in ([batch["x"].nbytes], [batch["x"].nbytes] * 2)  # the next epoch's first batch may follow


def test_a_stored_flip_is_drawn_and_reshaped():
    options = [Field(name, shape=(16, 4), cast="float32") for name in ("latents", "latents_flip")]
    dataset = opened(FIXTURES / "safetensors_shards", fields={"x": Choice(options), "labels": None})
    (batch,) = LatentLoader(dataset, batch_size=60)
    plain = torch.stack([ramp(label - 1000, (16, 4), dtype=torch.float32) for label in batch["labels"].tolist()])
    is_plain, is_flipped = ((batch["x"] == other).all(dim=2).all(dim=1) for other in (plain, plain.flip(2)))
    assert (is_plain ^ is_flipped).all()
    assert 15 < is_flipped.sum() < 45


def test_a_join_may_declare_a_choice_among_a_varying_number_of_captions(tmp_path):
    table = written(tmp_path / "text.jsonl", '{"captions": ["a"]}\n{"captions": ["b", "c", "d"]}\n')
    arguments = {"join": Join(table, fields={"caption": Choice("captions", axis=0)})}
    folder = stacked(tmp_path / "data", x=[0, 1])
    loader = LatentLoader(opened(folder, **arguments), batch_size=2, shuffle=False)
    seen = {tuple(batch["caption"]) for _ in range(30) for batch in loader}
    assert seen == {("a", "b"), ("a", "c"), ("a", "d")}
    assert read(folder, **arguments)["caption"] == ["a", "b"]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"x": Choice("three", axis=0, weights=[1, 1])}, r"shape \(3,\), but its Choice needs 2 variants"),
        ({"x": Choice("three", axis=1)}, "along axis 1"),
        ({"x": Choice(["a", Field("b", cast="float32")])}, "int64 in option 0, but float32 in option 1"),
        ({"x": Choice("three", axis=0, group="g"), "y": Choice("two", axis=0, group="g")}, "3 variants but 'y' has 2"),
        ({"x": Choice(["a", "b"], group="g"), "y": Choice("three", axis=0, group="g")}, "2 variants but 'y' has 3"),
        ({"x": Choice(["a", "b"], group="g"), "y": Choice(["a", "b"], weights=[1, 2], group="g")}, "their weights"),
    ],
)
def test_a_choice_that_does_not_fit_is_refused_at_opening(folder, fields, message):
    with pytest.raises(LatentsError, match=message):
        opened(folder, fields=fields)
