"""A null of another length than its field is padded, as a stored row would be."""

import pytest
import torch
from safetensors.torch import save_file

from lightning_latents import (
    Field,
    LatentDataset,
    LatentLoader,
    LatentsError,
    LatentsWarning,
    LatentWriter,
    Pad,
    Source,
)
from lightning_latents.transforms import DropCondition
from tests.transforms.batches import ramp, seeded

pytestmark = pytest.mark.filterwarnings("error::lightning_latents.LatentsWarning")

BOTH = ["text", "text_mask"]
ROWS = [ramp(3 + row % 4, 2) + 100 for row in range(12)]


def prompt(length):
    return -ramp(length, 2) - 1


def real(count, length):
    return torch.arange(length) < count


def first_batch(folder, rows, pad, batch_size=12, **transforms):
    with LatentWriter(folder, overwrite=True) as writer:
        writer.write({"text": rows})
    dataset = LatentDataset(Source(folder, fields={"text": Field(pad=pad)}))
    return next(iter(LatentLoader(dataset, batch_size=batch_size, shuffle=False, **transforms)))


def assert_padded_like_a_row(folder, pad, null, rows=ROWS, where="batch_transforms", **arguments):
    drop = DropCondition(p=0.5, indicator="dropped", **arguments)
    found = first_batch(folder / "data", rows, pad, **{where: [drop]})
    assert 0 < found["dropped"].sum() < len(rows)
    replaced = [null if dropped else row for row, dropped in zip(rows, found["dropped"], strict=True)]
    # The row that is added keeps the length of a batch that is padded to its longest row.
    expected = first_batch(folder / "expected", [*replaced, max(rows, key=torch.numel)], pad, len(rows) + 1)
    for name in BOTH:
        assert found[name].tolist() == expected[name][:-1].tolist()


@pytest.mark.parametrize("where", ["batch_transforms", "device_transforms"])
def test_the_empty_prompt_has_one_token(tmp_path, where):
    file = tmp_path / "empty.safetensors"
    save_file({"text": prompt(1)[None], "text_mask": real(1, 1)[None]}, file)
    assert_padded_like_a_row(tmp_path, 77, prompt(1), where=where, fields=BOTH, stored=file)


@pytest.mark.parametrize("count", [1, 2, 6, 9])
@pytest.mark.parametrize(
    "pad", [Pad(10), Pad(10, side="left", value=7), Pad("longest"), Pad("longest", side="left"), Pad(6, truncate=True)]
)
def test_a_null_takes_the_side_the_value_and_the_length_of_the_padding(tmp_path, pad, count):
    nulls = {"text": prompt(count), "text_mask": real(count, count)}
    assert_padded_like_a_row(tmp_path, pad, prompt(count), fields=BOTH, value=nulls)


@pytest.mark.parametrize("pad", [Pad(10), Pad(10, side="left"), Pad("longest")])
def test_a_longer_null_loses_only_its_own_padding(tmp_path, pad):
    assert_padded_like_a_row(
        tmp_path, pad, prompt(2), fields=BOTH, value={"text": prompt(77), "text_mask": real(2, 77)}
    )


@pytest.mark.parametrize("pad", [Pad(10), Pad("longest")])
@pytest.mark.parametrize("count", [2, 6])
@pytest.mark.parametrize("mask", [{}, {"text_mask": True}])
def test_the_mask_follows_a_null_that_has_none(tmp_path, pad, count, mask):
    nulls = {"text": prompt(count), **mask}
    assert_padded_like_a_row(tmp_path, pad, prompt(count), fields=list(nulls), value=nulls)


def test_other_axes_and_dtypes_are_padded_too(tmp_path):
    nulls = {"text": prompt(1).T, "text_mask": [True]}
    assert_padded_like_a_row(tmp_path, Pad(8, axis=-1), prompt(1).T, [row.T for row in ROWS], fields=BOTH, value=nulls)
    tokens = [torch.arange(2 + row).to(torch.uint16) for row in range(12)]
    null = torch.tensor([49406]).to(torch.uint16)
    nulls = {"text": [49406], "text_mask": [True]}
    assert_padded_like_a_row(tmp_path, Pad(20, value=49407), null, tokens, fields=BOTH, value=nulls)


def test_a_null_with_too_many_real_places_is_refused(tmp_path):
    drop = DropCondition(BOTH, p=1, value={"text": prompt(9), "text_mask": real(9, 9)})
    with pytest.raises(LatentsError, match=r"9 real places, but the rows have only 8\. Pad the field to at least 9"):
        first_batch(tmp_path, ROWS, 8, batch_transforms=[drop])


@pytest.mark.parametrize("is_left", [False, True])
def test_a_stored_mask_of_another_name_counts(is_left):
    mask = real(3, 5).long().expand(4, 5)
    batch = seeded(text=torch.ones(4, 5, 2), attention_mask=mask.flip(1) if is_left else mask, pooled=torch.ones(4, 3))
    nulls = {"text": prompt(1), "attention_mask": [[1]], "pooled": [2.0]}
    result = DropCondition(list(nulls), p=1, value=nulls)(batch)
    place = 4 if is_left else 0
    assert result["attention_mask"].nonzero()[:, 1].tolist() == [place] * 4
    assert (result["text"][:, place] == prompt(1)).all()
    assert result["text"].count_nonzero() == 8
    assert (result["pooled"] == 2).all()


def test_in_a_list_a_null_keeps_its_own_length():
    batch = seeded(text=ROWS, text_mask=[real(9, len(row)) for row in ROWS])
    result = DropCondition(BOTH, p=1, value={"text": prompt(1)[None], "text_mask": [[True]]})(batch)
    assert [row.tolist() for row in result["text"]] == [prompt(1).tolist()] * 12
    assert [row.tolist() for row in result["text_mask"]] == [[True]] * 12


@pytest.mark.parametrize(
    ("shape", "has_mask", "nulls"),
    [
        ((4, 5, 5), False, {"x": ramp(4, 1, 1)}),
        ((5, 2), False, {"x": prompt(1)}),
        ((5, 2), True, {"x": prompt(1)[0]}),
        ((2, 5), True, {"x": prompt(1).T}),
        ((5, 2), True, {"x": prompt(1), "x_mask": real(5, 5)}),
        ((5, 2), True, {"x": prompt(5), "x_mask": real(1, 5)}),
        ((5, 2), True, {"x": prompt(5)}),
        ((5, 2), True, {"x": torch.tensor(3.0), "x_mask": torch.tensor(True)}),
    ],
)
def test_a_null_that_can_only_mean_a_broadcast_is_broadcast(shape, has_mask, nulls):
    batch = seeded(x=torch.ones(3, *shape), **({"x_mask": real(2, 5).expand(3, 5)} if has_mask else {}))
    result = DropCondition(list(nulls), p=1, value=nulls)(batch)
    for name, values in batch.items():
        assert torch.equal(result[name], nulls[name].expand_as(values) if name in nulls else values)


@pytest.mark.parametrize(
    "nulls", [{"text": prompt(1)}, {"text": prompt(1), "text_mask": True}, {"text": prompt(5), "text_mask": [True]}]
)
def test_a_null_of_length_1_that_may_mean_either_is_repeated_with_one_warning(nulls):
    batch = seeded(text=torch.ones(3, 5, 2), text_mask=real(5, 5).expand(3, 5))
    drop = DropCondition(list(nulls), p=1, value=nulls)
    with pytest.warns(LatentsWarning, match="repeated at every place") as warned:
        drop(batch)
        result = drop(batch)
    assert len(warned) == 1
    assert (result["text"] == nulls["text"]).all()
    assert result["text_mask"].all()


def test_a_file_that_is_not_numpys_is_not_called_a_pickle(tmp_path):
    (tmp_path / "null.npy").write_text("0.5, 0.25")
    with pytest.raises(LatentsError, match="does not start as NumPy's files do") as raised:
        DropCondition("text", p=1, stored=tmp_path / "null.npy")
    assert "pickle" not in str(raised.value).replace(str(tmp_path), "")
