"""A `Crop` is drawn before reading: the same on any layout, aligned within a group, and cheap."""

import tracemalloc
from collections import Counter
from unittest import mock

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file

from lightning_latents import Choice, Crop, Field, LatentDataset, LatentLoader, LatentsError, LatentWriter, Source
from lightning_latents.cli import main
from tests.dataset.helpers import opened, read, stacked, written


def ours(folder, **fields):
    with LatentWriter(folder / "data") as writer:
        writer.write(fields)
    return folder / "data"


def drawn(dataset, epochs=1, **options):
    """Each row of some epochs, as a dict."""
    loader = LatentLoader(dataset, **{"batch_size": 4, "metadata": True} | options)
    batches = [batch for _ in range(epochs) for batch in loader]
    return [{name: batch[name][place] for name in batch} for batch in batches for place in range(len(batch["_row"]))]


@pytest.mark.parametrize("scattered", [False, True])
@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.parametrize("layout", ["stacked", "samples"])
def test_a_crop_is_the_stored_row_at_the_drawn_steps(tmp_path, layout, axis, scattered):
    stored = np.arange(12 * 5 * 6 * 7, dtype="i4").reshape(12, 5, 6, 7)
    steps = np.tile(np.arange(stored[0].shape[axis]), (12, 1))
    if layout == "stacked":
        stacked(tmp_path, x=stored, steps=steps)
    for row in range(12 if layout == "samples" else 0):
        np.savez(tmp_path / f"{row}.npz", x=stored[row], steps=steps[row])
    fields = {
        "x": Field(crop=Crop(3, axis=axis, scattered=scattered, group="g")),
        "steps": Field(crop=Crop(3, scattered=scattered, group="g")),
    }
    rows = drawn(opened(tmp_path, layout=layout, fields=fields), epochs=2)
    for row in rows:
        assert np.array_equal(row["x"], stored[row["_row"]].take(row["steps"], axis))
        assert (row["steps"].diff() > 0).all()
    assert any((row["steps"].diff() > 1).any() for row in rows) == scattered


@pytest.mark.parametrize(("length", "crop", "kinds"), [(6, Crop(2), 5), (5, Crop(2, scattered=True), 10)])
def test_all_parts_are_equally_likely(tmp_path, length, crop, kinds):
    dataset = opened(stacked(tmp_path, x=np.tile(np.arange(length), (5000, 1))), fields={"x": Field(crop=crop)})
    (batch,) = LatentLoader(dataset, batch_size=5000)
    counts = Counter(map(tuple, batch["x"].tolist()))
    assert list(counts.values()) == pytest.approx([5000 / kinds] * kinds, rel=0.15)


def test_a_draw_follows_the_row_and_the_pass_on_any_layout_and_after_a_resume(tmp_path):
    bags = [torch.arange(300 + 50 * row) for row in range(8)]
    dataset = opened(ours(tmp_path, x=bags), fields={"x": Field(crop=Crop(16, scattered=True))})

    def parts(rows):
        return sorted((int(row["_row"]), *row["x"].tolist()) for row in rows)

    alone = drawn(dataset, epochs=2)
    assert len(set(parts(alone))) == 16
    ranks = [drawn(dataset, epochs=2, batch_size=2, rank=rank, world_size=2) for rank in range(2)]
    assert parts(ranks[0] + ranks[1]) == parts(alone)

    stopped = LatentLoader(dataset, batch_size=4)
    next(iter(stopped))
    resumed = LatentLoader(dataset, batch_size=4)
    resumed.load_state_dict(stopped.state_dict())
    assert next(iter(resumed))["x"].tolist() == [row["x"].tolist() for row in alone[4:8]]


def test_evaluation_takes_the_middle_or_evenly_spaced_steps(tmp_path):
    fields = {"window": Field("x", crop=4), "subset": Field("x", crop=Crop(4, scattered=True))}
    batch = read(stacked(tmp_path, x=[np.arange(12)]), fields=fields)
    assert (batch["window"].tolist(), batch["subset"].tolist()) == ([[4, 5, 6, 7]], [[0, 3, 6, 9]])


@pytest.mark.parametrize("scattered", [False, True])
def test_fields_at_different_rates_get_the_same_part_and_short_rows_stay_whole(tmp_path, scattered):
    video = [torch.arange(frames) for frames in (2, 4, 9, 30)]
    sound = [frames.repeat_interleave(3).repeat(2, 1) for frames in video]
    fields = {
        "video": Field(crop=Crop(4, scattered=scattered, group="time"), uneven=True),
        "sound": Field(crop=Crop(12, axis=1, scattered=scattered, group="time"), uneven=True),
    }
    for row in drawn(opened(ours(tmp_path, video=video, sound=sound), fields=fields), epochs=5):
        assert len(row["video"]) == min(len(video[row["_row"]]), 4)
        assert torch.equal(row["sound"], row["video"].repeat_interleave(3).repeat(2, 1))


def test_rates_need_not_be_multiples_and_lengths_may_be_rounded(tmp_path):
    folder = stacked(tmp_path, slow=[np.arange(20) / 2] * 4, fast=[np.arange(29) / 3] * 4)
    fields = {"slow": Field(crop=Crop(4, group="time")), "fast": Field(crop=Crop(6, group="time"))}
    rows = drawn(opened(folder, fields=fields), epochs=30)
    assert all(0 <= row["slow"][0] - row["fast"][0] < 1 / 3 for row in rows)
    assert max(row["fast"][-1] for row in rows) >= 9


def test_buckets_choices_and_defaults_see_the_cropped_field(tmp_path):
    rows = [torch.arange(length) for length in (2, 2, 5, 6, 7, 8)]
    flips = [Field(name, crop=4) for name in ("x", "flip")]
    dataset = opened(ours(tmp_path, x=rows, flip=[-row for row in rows]), fields={"x": Choice(flips)})
    batches = list(LatentLoader(dataset, batch_size=2, bucket_by="x"))
    assert sorted(batch["x"].shape for batch in batches) == [(2, 2), (2, 4), (2, 4)]
    assert all((batch["x"].diff().abs() == 1).all() for batch in batches)

    (tmp_path / "some").mkdir()
    np.savez(tmp_path / "some/0.npz", video=np.arange(6), sound=np.arange(12))
    np.savez(tmp_path / "some/1.npz", video=np.arange(4))
    sound = Field(shape=[-1], crop=Crop(4, group="time"), pad=4, default=0)
    batch = read(
        tmp_path / "some", layout="samples", fields={"video": Field(crop=Crop(2, group="time")), "sound": sound}
    )
    assert (batch["video"].tolist(), batch["sound"].tolist()) == ([[2, 3], [1, 2]], [[4, 5, 6, 7], [0] * 4])


@pytest.mark.parametrize("kind", ["npy", "npz", "safetensors", "pt", "table"])
def test_a_large_file_is_never_read_whole(tmp_path, kind):
    bag = np.arange(4096, dtype="f4").repeat(256).reshape(4096, 256)
    savers = {"npz": lambda path, x: np.savez(path, x=x), "safetensors": lambda path, x: save_file({"x": x}, path)}
    savers["pt"] = lambda path, x: torch.save({"x": torch.from_numpy(x)}, path)
    (tmp_path / "x").mkdir()
    for row in range(4):
        savers.get(kind, np.save)(tmp_path / "x" / f"{row}.{kind.replace('table', 'npy')}", bag + 4096 * row)
    crop = Crop(8, scattered=True)
    source = Source(tmp_path / "x", layout="samples", fields={"x": Field(crop=crop)})
    if kind == "table":
        table = written(tmp_path / "table.csv", "x\n" + "".join(f"x/{row}.npy\n" for row in range(4)))
        source = Source(table, fields={"x": Field(load="path", crop=crop)})
    LatentDataset(source)  # so that imports do not count

    tracemalloc.start()
    rows = drawn(LatentDataset(source))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < bag.nbytes / 2
    for row in rows:
        assert torch.equal(row["x"], row["x"][:, :1].expand(8, 256))
        assert (row["x"] // 4096 == row["_row"]).all()


def test_the_disk_is_asked_for_the_parts_alone(tmp_path):
    folder = stacked(tmp_path, x=np.zeros((4, 1000, 8), "u1"))
    dataset = opened(folder, fields={"x": Field(crop=10)}, read_ahead="rows")
    with mock.patch("lightning_latents.storage.memory.page_hints._request_together", return_value=99) as request:
        dataset[:]
    ranges = np.concatenate([call.args[0] for call in request.call_args_list])
    assert len(ranges) == 4
    assert ranges[:, 1].max() <= 4096 + 80


def test_pack_stores_a_cropped_field_whole(tmp_path):
    folder = stacked(tmp_path / "in", x=np.arange(20).reshape(2, 10))
    assert main(["pack", str(folder), str(tmp_path / "out"), "--fields", "{x: {crop: 3}}"]) == 0
    assert read(tmp_path / "out")["x"].shape == (2, 10)


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (Crop(2, axis=1), None, r"row 0 .* has shape \(10,\), but its Crop needs an axis 1"),
        (Crop(2, group="g"), Crop(2, group="g"), "row 0 .* 'x' has 10 and takes 2, and 'y' has 20 and takes 2"),
        (Crop(2, group="g"), Crop(4, group="g", scattered=True), "If one is scattered, all must be"),
    ],
)
def test_crops_that_cannot_work_are_refused_at_opening(tmp_path, x, y, message):
    folder = stacked(tmp_path, x=np.zeros((3, 10)), y=np.zeros((3, 20)))
    with pytest.raises(LatentsError, match=message):
        opened(folder, fields={"x": Field(crop=x), "y": Field(crop=y)})
