import pytest
import torch
from scipy import stats

from lightning_latents import LatentsError, Pad
from lightning_latents.dataset.batch.padding import pad_rows
from lightning_latents.transforms import RandomCrop, keyed_randint
from tests.transforms.batches import ramp, seeded

X = ramp(20, 6, 7, 8)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float8_e5m2, torch.uint16])
@pytest.mark.parametrize("axis", [0, 1, 2, -1])
def test_each_row_gets_the_window_that_its_seed_draws(axis, dtype):
    values = X.to(dtype)
    starts = keyed_randint(torch.arange(20), stream=f"RandomCrop/{axis % 3}/x", high=X.shape[1:][axis] - 3)
    expected = torch.stack([row.narrow(axis, start, 4) for row, start in zip(values.float(), starts, strict=True)])
    for given in (values, list(values)):
        result = RandomCrop("x", length=4, axis=axis)(seeded(x=given))["x"]
        assert result.dtype == dtype
        assert result.is_contiguous()
        assert torch.equal(result.float(), expected)


def test_starts_are_uniform_and_independent_between_axes():
    batch = seeded(x=ramp(5, 5, dtype=torch.int64).expand(20_000, 5, 5))
    corners = RandomCrop("x", length=3, axis=1)(RandomCrop("x", length=3)(batch))["x"][:, 0, 0]
    values, counts = corners.unique(return_counts=True)
    assert values.tolist() == [0, 1, 2, 5, 6, 7, 10, 11, 12]
    assert stats.chisquare(counts.numpy()).pvalue > 1e-3


def test_a_group_moves_together():
    result = RandomCrop(["x", "y"], length=3, axis=-1)(seeded(x=X, y=X[:, 0, 0]))
    assert torch.equal(result["y"], result["x"][:, 0, 0])


@pytest.mark.parametrize(("in_eval", "kept"), [("center", slice(1, 4)), ("start", slice(3)), ("whole", slice(None))])
def test_evaluation_draws_nothing(in_eval, kept):
    assert torch.equal(RandomCrop("x", length=3, in_eval=in_eval)({"x": X}, training=False)["x"], X[:, kept])


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("length", ["longest", 40])
def test_padding_never_moves_the_window(length, side, training):
    rows, crop = [ramp(2, 4 + size) + 1 for size in range(20)], RandomCrop("x", length=4, axis=1)
    result = crop(seeded(**pad_rows("x", rows, Pad(length, axis=1, side=side), str)), training=training)
    assert torch.equal(result["x"], crop(seeded(x=rows), training=training)["x"])
    assert torch.equal(result["x_mask"], torch.ones(20, 4, dtype=torch.bool))


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("length", ["longest", 4, 9])
def test_a_short_padded_row_is_kept_whole(length, side):
    rows = [ramp(size) + 1 for size in (0, 1, 3)]
    result = RandomCrop("x", length=4)(seeded(**pad_rows("x", rows, Pad(length, side=side), str)))
    assert result["x"].shape == (3, 4)
    assert torch.equal(result["x"] > 0, result["x_mask"])
    assert result["x"][result["x_mask"]].tolist() == [1, 1, 2, 3]


def test_a_stored_mask_of_uneven_rows():
    rows = [ramp(2, 10 + size) for size in range(20)]
    masks = [(row[:1] < 6).int() for row in rows]
    result = RandomCrop("x", length=4, axis=1, mask="real")(seeded(x=rows, real=masks))
    assert set(result["x"][:, 0, 0].tolist()) == {0, 1, 2}
    assert result["real"].tolist() == [[[1] * 4]] * 20


def test_rows_that_differ_on_two_axes_take_two_crops():
    batch = RandomCrop("x", length=3, stack=False)(seeded(x=[ramp(4, 9), ramp(8, 5)]))
    assert [row.shape for row in batch["x"]] == [(3, 9), (3, 5)]
    assert RandomCrop("x", length=3, axis=1)(batch)["x"].shape == (2, 3, 3)


def test_a_mask_of_another_axis_can_be_left_alone():
    batch = seeded(x=X, x_mask=torch.ones(20, 8))
    assert RandomCrop("x", length=3, mask=False)(batch)["x_mask"] is batch["x_mask"]
    with pytest.raises(LatentsError, match=r"length 6 in field 'x', along axis 0, but 8 in 'x_mask'.*mask=False"):
        RandomCrop("x", length=3)(batch)


@pytest.mark.parametrize(
    ("arguments", "batch", "message"),
    [
        ({"length": 7}, seeded(x=X), "length 6 along axis 0, under the window's 7"),
        ({}, seeded(x=[ramp(5), ramp(2)]), "length 2 along axis 0, under the window's 3"),
        ({}, seeded(x=[ramp(5, 1), ramp(5, 2)]), r"\(3, 1\) and \(3, 2\). Set stack=False"),
        ({"fields": ["x", "y"]}, seeded(x=X, y=X[:, :5]), "length 6 in field 'x', along axis 0, but 5 in 'y'"),
        ({"fields": ["x", "y"]}, seeded(x=X, y=X[:5]), "'y' has 5 rows"),
        ({"axis": -4}, seeded(x=X), "no axis -4"),
        ({"mask": "real"}, seeded(x=X), "no field 'real'"),
        ({}, seeded(x=X, x_mask=torch.ones(20, 2, 6)), r"its rows have shape \(2, 6\)"),
        ({"length": 0}, {}, "length must be a whole number of at least 1"),
    ],
)
def test_bad_input_is_named(arguments, batch, message):
    with pytest.raises(LatentsError, match=message):
        RandomCrop(**{"fields": "x", "length": 3, **arguments})(batch)
