"""Bad inputs are left out and listed, and what is left still joins with other tables of the same input."""

import json
from unittest import mock

import pytest
import torch
from torch.utils.data import DataLoader, get_worker_info

from lightning_latents import (
    Join,
    LatentDataset,
    LatentLoader,
    LatentsError,
    LatentsWarning,
    PrecomputeLatents,
    SkipRow,
    Source,
)
from lightning_latents.cli import main
from lightning_latents.formats.latents.manifest import MANIFEST
from tests.writing.corpus import precompute, skipped_in, stored, undisturbed
from tests.writing.encoding import Numbers, predict
from tests.writing.rows import batch_of, expected_rows, read_rows


class Holes(Numbers):
    def __init__(self, count, holes):
        super().__init__(count)
        self.holes = holes

    def __getitem__(self, index):
        if index in self.holes:
            raise SkipRow
        return super().__getitem__(index)


def encode(path, count, holes, name="latent", **options):
    """A folder with the input's index as `id`, and ten times that as `name`."""

    def step(ids):
        return {"id": torch.tensor(ids), name: torch.tensor(ids)[:, None].expand(-1, 2) * 10.0}

    predict(path, DataLoader(Holes(count, holes), batch_size=4), step, **{"max_skipped": 1, "shard_size": 70} | options)
    return path


def column(source, name):
    return LatentDataset(source)[:][name].tolist()


@pytest.mark.parametrize("bucketed", [False, True])
def test_bad_rows_are_left_out_and_listed_with_their_reasons(tmp_path, bucketed, caplog):
    precompute(tmp_path, 45, bucketed=bucketed)
    assert stored(tmp_path) == undisturbed(45)
    assert json.loads((tmp_path / MANIFEST).read_text())["skipped"] == skipped_in(45)
    assert "7 row(s) were left out" in caplog.text
    assert column(Source(tmp_path, fields=["_input"]), "_input") == column(Source(tmp_path, fields=["id"]), "id")
    assert precompute(tmp_path, 45, bucketed=bucketed) == ([], [])


@pytest.mark.parametrize("holes", [{0, 1, 2, 3, 4}, {4, 5, 6, 7}, {3, 4, 11}, {7, 8, 9, 10, 11}])
def test_holes_may_lie_at_the_ends_and_fill_whole_batches(tmp_path, holes):
    encode(tmp_path, 12, holes)
    kept = [row for row in range(12) if row not in holes]
    assert column(tmp_path, "id") == column(Source(tmp_path / "*.safetensors", fields=["_input"]), "_input") == kept


def test_too_many_are_an_error_and_a_rerun_tries_them_again(tmp_path):
    with pytest.raises(LatentsError, match=r"3 of 20 rows .* max_skipped=0.1 .* row 5 \(SkipRow\), row 6"):
        encode(tmp_path, 20, {5, 6, 13}, max_skipped=0.1)
    assert column(encode(tmp_path, 20, {13}, max_skipped=0.1), "id") == [*range(13), *range(14, 20)]


def test_a_higher_limit_keeps_what_was_stored(tmp_path):
    with pytest.raises(LatentsError, match="max_skipped=0 allows"):
        predict(tmp_path, DataLoader(Holes(8, {1}), batch_size=4), max_skipped=0)
    assert predict(tmp_path, DataLoader(Holes(8, {1}), batch_size=4)) == [[4, 5, 6, 7]]


def test_no_dataset_is_made_of_no_rows(tmp_path):
    with pytest.raises(LatentsError, match="No rows were written"):
        encode(tmp_path, 2, {0, 1})


def test_nonfinite_rows_are_dropped_only_on_request(tmp_path):
    def step(ids):
        return batch_of(ids) | {"score": [{"value": float("inf") if row == 2 else 1, "note": "NaN"} for row in ids]}

    with pytest.raises(LatentsError, match=r"'score' of row 2 holds NaN.*skip_nonfinite=True"):
        predict(tmp_path, DataLoader(Numbers(4), batch_size=4), step)
    predict(tmp_path, DataLoader(Numbers(4), batch_size=4), step, skip_nonfinite=True)
    assert column(tmp_path, "id") == [0, 1, 3]
    with pytest.raises(LatentsError, match="Choose one"):
        PrecomputeLatents(tmp_path, skip_nonfinite=True, allow_nonfinite=True)


def skipping_row_2(step):
    def skipping(ids):
        if 2 in ids:
            raise SkipRow
        return step(ids)

    return skipping


@pytest.mark.parametrize("batches", [{"batch_size": 4}, {"batch_sampler": [[3, 2, 0, 1]]}])
def test_rows_that_are_tried_alone_are_stored_as_any_batch_is(tmp_path, batches):
    loader = DataLoader(Numbers(4), **batches)
    reused = torch.zeros(1)
    predict(tmp_path / "reused", loader, skipping_row_2(lambda ids: reused.fill_(ids[0])))
    assert column(tmp_path / "reused", "latent") == [0, 1, 3]
    with pytest.raises(LatentsError, match=r"row 1 is float32 of shape \(2,\), but earlier rows hold"):
        predict(tmp_path / "uneven", loader, skipping_row_2(lambda ids: torch.ones(1, 1 + ids[0])))
    with pytest.raises(LatentsError, match="row 1 is float64"):
        predict(tmp_path / "mixed", loader, skipping_row_2(lambda ids: {"score": [0.5 if ids == [1] else 1]}))


def test_an_input_with_skip_rows_is_refused_before_anything_is_encoded(tmp_path):
    dataset = LatentDataset(Source(encode(tmp_path / "a", 8, set()), skip_rows=[2]))
    with pytest.raises(LatentsError, match="source with skip_rows"):
        predict(tmp_path / "b", LatentLoader(dataset, batch_size=4, mode="eval"))
    assert not (tmp_path / "b").exists()


class WholeBatches(Holes):
    def __getitems__(self, indices):
        return torch.tensor([self[index] for index in indices])


def make_hole(worker_id):
    get_worker_info().dataset.holes = {get_worker_info().dataset.count - 1}


@pytest.mark.parametrize(
    "loader",
    [
        DataLoader(WholeBatches(6, {5}), batch_size=4, collate_fn=torch.as_tensor),
        DataLoader(Holes(6, set()), batch_size=4, num_workers=1, worker_init_fn=make_hole),
    ],
)
def test_datasets_are_loaded_as_their_own_loader_would(tmp_path, loader):
    predict(tmp_path, loader)
    assert read_rows(tmp_path) == expected_rows(range(5))


@pytest.mark.parametrize(("first", "second"), [({2}, {7}), ({2, 3}, set()), (set(), {0, 9}), ({1, 4}, {4, 8})])
def test_a_second_encoder_joins_by_the_input(tmp_path, first, second):
    source = Source(encode(tmp_path / "a", 10, first), join=encode(tmp_path / "b", 10, second, "text"))
    rows = LatentDataset(source)[:]
    assert rows["id"].tolist() == [row for row in range(10) if row not in first | second]
    assert torch.equal(rows["text"], rows["latent"])


def test_filters_see_only_the_rows_that_both_sides_have(tmp_path):
    join = Join(encode(tmp_path / "b", 10, {7}, "text"), fields={"other": "id"})
    source = Source(encode(tmp_path / "a", 10, {2}), join=join, where="other > 4", exclude=[8])
    assert column(source, "id") == [5, 6, 8]


@pytest.mark.parametrize("holes", [{1}, {0, 4, 5, 9}])
def test_a_packed_copy_joins_as_its_source_does(tmp_path, holes):
    first = encode(tmp_path / "a", 10, holes)
    second = encode(tmp_path / "b", 10, {7}, "text")
    kept = [row for row in range(10) if row not in holes | {7}]
    command = ["pack", str(first), str(tmp_path / "copy"), "--shard-size", "1"]
    with mock.patch("lightning_latents.writing.folder.OutputFolder.finish", side_effect=LatentsError("Stopped.")):
        assert main(command) == 2
    (tmp_path / "copy/000000000006.latents.safetensors").unlink()
    assert main(command) == 0
    assert column(Source(tmp_path / "copy", join=second), "text") == [[10 * row] * 2 for row in kept]

    assert main(["pack", str(first), str(tmp_path / "both"), "--join", str(second)]) == 0
    assert column(Source(tmp_path / "both", fields=["_input"]), "_input") == kept
    assert main(["pack", str(first), str(tmp_path / "some"), "--where", "id > 2"]) == 0
    assert "skipped" not in json.loads((tmp_path / "some" / MANIFEST).read_text())


def test_a_folder_that_may_lag_behind_gets_a_warning(tmp_path, recwarn):
    grown = encode(tmp_path / "a", 9, {1})
    predict(tmp_path / "b", DataLoader(Numbers(8), batch_size=4), lambda ids: {"other": torch.tensor(ids)})
    LatentDataset(Source(grown, join=Join(tmp_path / "b", key="_row")))
    assert not [warning for warning in recwarn if warning.category is LatentsWarning]
    with pytest.warns(LatentsWarning, match="made from 9 inputs and .* from 8"):
        LatentDataset(Source(grown, join=tmp_path / "b"))


def write_labels(path, ids):
    path.write_text("id,label\n" + "".join(f"{row},{row + 100}\n" for row in ids))
    return path


def test_a_table_may_have_a_line_for_each_input_or_for_each_stored_row(tmp_path):
    folder = encode(tmp_path / "a", 5, {1})
    for name, ids in [("all.csv", range(5)), ("kept.csv", [0, 2, 3, 4])]:
        assert column(Source(folder, join=write_labels(tmp_path / name, ids)), "label") == [100, 102, 103, 104]
    with pytest.raises(LatentsError, match=r"With the skipped ones, .* has 5 rows, but .* has 6"):
        LatentDataset(Source(folder, join=write_labels(tmp_path / "long.csv", range(6))))
    with pytest.raises(LatentsError, match="speaks against joining them by position"):
        LatentDataset(Source(folder, join=write_labels(tmp_path / "shuffled.csv", [4, 1, 3, 2, 0])))


def test_a_folder_of_datasets_numbers_its_inputs_through(tmp_path):
    encode(tmp_path / "weeks/1", 5, {4})
    encode(tmp_path / "weeks/2", 5, {0, 2})
    assert column(Source(tmp_path / "weeks", fields=["_input"]), "_input") == [0, 1, 2, 3, 6, 8, 9]
