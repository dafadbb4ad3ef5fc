import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lightning_latents import Field, LatentLoader, LatentsError, Pad
from lightning_latents.dataset.batch.padding import pad_rows
from tests.dataset.helpers import FIXTURES, opened, ramp, read, stacked

VARLEN = FIXTURES / "litdata_varlen"


@pytest.mark.parametrize("fixture", ["litdata_varlen", "mds_dynamic"])
def test_equal_byte_counts_do_not_prove_equal_shapes(fixture):
    # The shapes (2, 2, 4) and (2, 4, 2) take the same bytes.
    rows = [i for i in range(60) if i % 3 != 1]
    latents = read(FIXTURES / fixture, fields={"latent": Field(cast="float32")}, rows=rows)["latent"]
    assert isinstance(latents, list)
    for i, latent in zip(rows, latents, strict=True):
        assert latent.dtype == torch.float32
        assert torch.equal(latent, ramp(i, (2, 2 + i % 3, 4 - i % 3), dtype=torch.float32))


def test_a_list_does_not_become_a_tensor_by_the_luck_of_a_batch():
    batches = list(LatentLoader(opened(VARLEN, fields=["text"]), batch_size=1, mode="eval"))
    assert {type(batch["text"]) for batch in batches} == {list}
    assert [tuple(batch["text"][0].shape) for batch in batches] == [(i % 5, 6) for i in range(60)]


def test_a_shape_that_the_opening_sample_missed_is_an_error_with_the_way_out(tmp_path):
    stacked(tmp_path, x_shard0=np.zeros((100, 2, 4)), x_shard1=np.ones((1, 4, 2)), x_shard2=np.zeros((2000, 2, 4)))
    with pytest.raises(LatentsError, match=r"row 100 .* shape \(4, 2\).*\(2, 4\).*uneven=True"):
        read(tmp_path)
    assert read(tmp_path, fields={"x": Field(uneven=True)})["x"][100].shape == (4, 2)


def test_pad_gives_a_tensor_and_a_mask():
    batch = read(VARLEN, fields={"text": Field(pad="longest"), "tokens": Field(pad=Pad(20, side="left", value=-1))})
    assert batch["text"].shape == (60, 4, 6)
    for i in range(60):
        assert torch.equal(batch["text"][i], torch.cat([ramp(i, (i % 5, 6), 100), torch.zeros(4 - i % 5, 6)]))
        assert batch["text_mask"][i].tolist() == [place < i % 5 for place in range(4)]
        count = 5 + i % 13
        assert batch["tokens"][i].tolist() == [-1] * (20 - count) + list(range(100 * i, 100 * i + count))
        assert batch["tokens_mask"][i].tolist() == [False] * (20 - count) + [True] * count


@given(
    shape=st.lists(st.sampled_from([1, 2, 3, 40, 70]), min_size=1, max_size=3),
    lengths=st.lists(st.integers(0, 9), min_size=1, max_size=5),
    axis=st.integers(-3, 2),
    length=st.sampled_from(["longest", 1, 5, 12]),
    side=st.sampled_from(["left", "right"]),
    dtype=st.sampled_from([torch.uint8, torch.bfloat16, torch.float8_e4m3fn, torch.int64, torch.complex128]),
)
def test_padding_equals_a_loop_over_rows(shape, lengths, axis, length, side, dtype):
    axis = axis % len(shape) - len(shape) * (axis < 0)
    random, rows = np.random.default_rng(0), []
    for shape[axis] in lengths:
        rows.append(random.integers(1, 9, shape))
    pad = Pad(length, axis=axis, side=side, value=12, truncate=True)
    padded = pad_rows("x", [torch.from_numpy(row).to(dtype) for row in rows], pad, str)

    length = max(lengths) if length == "longest" else length
    assert padded["x"].dtype == dtype
    for row, found, mask in zip(rows, padded["x"].to(torch.complex128), padded["x_mask"], strict=True):
        row = row.take(range(min(length, row.shape[axis])), axis)
        widths, missing = [(0, 0)] * row.ndim, length - row.shape[axis]
        widths[axis] = (missing, 0) if side == "left" else (0, missing)
        assert np.array_equal(found, np.pad(row, widths, constant_values=12))
        assert np.array_equal(mask, np.pad(np.ones(row.shape[axis], bool), widths[axis]))


def test_the_pad_value_is_one_of_the_cast_dtype(tmp_path):
    folder = stacked(tmp_path, x=np.uint16([[1, 65_535]]))
    padded = read(folder, fields={"x": Field(cast="int64", pad=Pad(3, value=-100))})["x"]
    assert padded.tolist() == [[1, 65_535, -100]]
    for value in (-100, 0.5, 2**70):
        with pytest.raises(LatentsError, match="cannot hold the pad value"):
            opened(folder, fields={"x": Field(pad=Pad(3, value=value))})


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"tokens": Field(pad=16)}, r"row 12 .* length 17, over the padded length 16.*truncate=True"),
        ({"latent": Field(pad=Pad(4, axis=1))}, "differ beyond the padded axis 1"),
        ({"label": Field(pad=4)}, "no axis 0 to pad"),
        ({"text": Field(pad=4), "text_mask": "label"}, "already a field"),
    ],
)
def test_padding_that_would_lose_or_mix_up_data_is_refused(fields, message):
    with pytest.raises(LatentsError, match=message):
        read(VARLEN, fields=fields)


def test_a_float_is_padded_with_infinity_but_not_with_a_value_beyond_its_range(tmp_path):
    folder = stacked(tmp_path, x=np.float16([[1]]))
    assert read(folder, fields={"x": Field(pad=Pad(2, value=-np.inf))})["x"].tolist() == [[1, -np.inf]]
    with pytest.raises(LatentsError, match="cannot hold the pad value"):
        read(folder, fields={"x": Field(pad=Pad(2, value=-1e9))})
