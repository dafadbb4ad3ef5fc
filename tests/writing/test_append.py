"""A finished dataset grows, and a folder of datasets opens as one."""

import json
import shutil
import signal
import warnings

import pytest
import torch
from torch.utils.data import DataLoader

from lightning_latents import (
    LatentDataModule,
    LatentDataset,
    LatentLoader,
    LatentsError,
    LatentsWarning,
    LatentWriter,
    Source,
)
from lightning_latents.formats.latents.manifest import MANIFEST, UNFINISHED
from tests.formats.test_manifest import PROVENANCE, VERSION_1, every_kind_of
from tests.support.ranks import launch
from tests.writing.corpus import precompute, skipped_in, stored, undisturbed
from tests.writing.encoding import Numbers, predict
from tests.writing.faults import fill_disk
from tests.writing.rows import batch_of, expected_rows, read_rows, rows_of, snapshot, write_rows
from tests.writing.test_folder import leave_unfinished, write_until_killed


def test_a_dataset_of_version_1_grows_and_stays_version_1(tmp_path):
    folder = shutil.copytree(VERSION_1, tmp_path / "data")
    with LatentWriter(folder, provenance=PROVENANCE, append=True) as writer:
        assert writer.rows == 11
        writer.write(every_kind_of(range(11, 15)))
    assert read_rows(folder) == rows_of(every_kind_of(range(15)))
    assert json.loads((folder / MANIFEST).read_text())["version"] == 1
    assert {name for name, _ in snapshot(VERSION_1).items() - snapshot(folder).items()} == {MANIFEST}


def test_readers_see_the_old_rows_until_the_end_and_a_running_job_keeps_them(tmp_path):
    write_rows(tmp_path, 16, append=True)
    loader = LatentLoader(LatentDataset(tmp_path), batch_size=4, shuffle=False)
    batches = iter(loader)
    seen = [next(batches)]
    with LatentWriter(tmp_path, append=True, shard_size=300) as writer:
        writer.write(batch_of(range(16, 40)))
        assert len(list(tmp_path.glob("*.safetensors"))) > 2
        assert read_rows(tmp_path) == read_rows(tmp_path / "*.safetensors") == expected_rows(range(16))
        with pytest.raises(LatentsError, match="Another writer"):
            write_rows(tmp_path, 20, append=True)
    assert torch.cat([batch["id"] for batch in [*seen, *batches, *loader]]).tolist() == [*range(16)] * 2
    assert read_rows(tmp_path) == expected_rows(range(40))


def test_other_fields_or_another_provenance_change_nothing(tmp_path):
    before = snapshot(write_rows(tmp_path, 8, provenance={"encoder": "a"}))
    with pytest.raises(LatentsError, match=r"'a'.*'b'.*the same provenance"):
        write_rows(tmp_path, 16, provenance={"encoder": "b"}, append=True)
    with LatentWriter(tmp_path, provenance={"encoder": "a"}, append=True) as writer:  # noqa: SIM117
        with pytest.raises(LatentsError, match="earlier rows hold int64"):
            writer.write(batch_of([8]) | {"id": [0.5]})
    assert snapshot(tmp_path) == before
    with pytest.raises(LatentsError, match="Choose one"):
        LatentWriter(tmp_path, append=True, overwrite=True)


@pytest.mark.parametrize(("resume", "rows"), [(False, 8), (True, 24)])
def test_a_full_disk_loses_nothing_and_resume_keeps_the_new_shards(tmp_path, resume, rows):
    write_rows(tmp_path, 8)
    with pytest.raises(LatentsError, match="No space"), LatentWriter(tmp_path, shard_size=1000, append=True) as writer:
        fill_disk(tmp_path, 24)
        for start in range(8, 40, 8):
            writer.write(batch_of(range(start, start + 8)))
    assert read_rows(write_rows(tmp_path, 8, resume=True)) == expected_rows(range(8))
    with LatentWriter(tmp_path, append=True, resume=resume) as writer:
        assert writer.rows == rows
        writer.write(batch_of(range(rows, 30)))
    assert read_rows(tmp_path / "*.safetensors") == expected_rows(range(30))


@pytest.mark.slow
def test_a_kill_at_any_step_leaves_the_old_or_the_new_dataset(tmp_path):
    options = {"append": True, "resume": True}
    lengths = set()
    for step in range(12, 200, 6):
        folder = write_rows(tmp_path / str(step), 32)
        (outcome,) = launch(write_until_killed, 1, folder, step, 0, options)
        if outcome.exit_code != -signal.SIGKILL:
            break
        lengths.add(len(read_rows(folder)))
        assert read_rows(write_rows(folder, 72, **options)) == expected_rows(range(72))
    assert lengths == {32, 64}


@pytest.mark.parametrize("bucketed", [False, True])
def test_precompute_encodes_only_the_rows_by_which_its_input_has_grown(tmp_path, bucketed):
    precompute(tmp_path, 23, bucketed=bucketed)
    with pytest.raises(LatentsError, match=r"for 23 rows, but this run has 35 rows\. .* set append=True"):
        precompute(tmp_path, 35)
    with pytest.raises(LatentsError, match=r"has 12 rows\. .* the old rows first"):
        precompute(tmp_path, 12, append=True)
    with warnings.catch_warnings():
        warnings.simplefilter("error", LatentsWarning)
        loaded, _ = precompute(tmp_path, 35, bucketed=bucketed, append=True)
    assert set(loaded) == {21, *range(23, 35)}  # the last stored row is compared
    assert stored(tmp_path) == undisturbed(35)
    assert json.loads((tmp_path / MANIFEST).read_text())["skipped"] == skipped_in(35)
    assert precompute(tmp_path, 35, append=True) == ([], [])


def test_the_input_may_grow_again_before_an_append_has_finished(tmp_path):
    predict(tmp_path, DataLoader(Numbers(4), batch_size=4))
    with pytest.warns(LatentsWarning, match="unfinished"):
        predict(tmp_path, DataLoader(Numbers(12), batch_size=4), trainer={"limit_predict_batches": 1}, append=True)
    with pytest.raises(LatentsError, match=f"keep the finished ones, remove {UNFINISHED}"):
        predict(tmp_path, DataLoader(Numbers(10), batch_size=4), append=True)
    assert predict(tmp_path, DataLoader(Numbers(14), batch_size=4), append=True) == [[8, 9, 10, 11], [3], [12, 13]]
    assert read_rows(tmp_path) == expected_rows(range(14))


def test_an_input_whose_old_rows_have_moved_gets_a_warning(tmp_path):
    predict(tmp_path, DataLoader([0, 2, 4], batch_size=4))
    with pytest.warns(LatentsWarning, match="Row 2 of the input now gives another 'id', 'latent'.*in their old order"):
        predict(tmp_path, DataLoader([0, 1, 2, 3, 4], batch_size=4), append=True)


def test_a_tilde_that_names_no_user_is_part_of_the_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert read_rows(write_rows("~no-such-user", 4)) == expected_rows(range(4))


def test_the_old_inputs_may_be_gone(tmp_path):
    class OnlyNew(Numbers):
        def __getitem__(self, index):
            if index < 4:
                raise RuntimeError("No such file")
            return index

    predict(tmp_path, DataLoader(Numbers(4), batch_size=4))
    predict(tmp_path, DataLoader(OnlyNew(8), batch_size=4), append=True)
    assert read_rows(tmp_path) == expected_rows(range(8))


def test_a_resume_takes_in_the_new_rows_and_keeps_those_held_out(tmp_path):
    def open_data():
        data = LatentDataModule(tmp_path, batch_size=1, val_fraction=0.2, on_data_change="continue")
        data.setup("fit")
        return data

    def ids(loader):
        return {int(batch["id"]) for batch in loader}

    write_rows(tmp_path, 20)
    before = open_data()
    loader = before.train_dataloader()
    seen = ids([next(iter(loader))])
    state = loader.state_dict()
    write_rows(tmp_path, 40, append=True)
    after = open_data()
    loader = after.train_dataloader()
    loader.load_state_dict(state)
    assert ids(before.val_dataloader()) < ids(after.val_dataloader())
    assert ids(loader) == set(range(40)) - seen - ids(after.val_dataloader())


def write_week(path, ids, **options):
    with LatentWriter(path, shard_size=500, **{"provenance": {"encoder": "a"}} | options) as writer:
        writer.write(batch_of(ids))


def test_a_folder_of_datasets_is_one_source(tmp_path):
    write_week(tmp_path / "week10", range(7, 20))
    write_week(tmp_path / "week9", range(7))
    (tmp_path / "README.md").write_text("Weekly latents")
    (tmp_path / "week12/.latents-progress").mkdir(parents=True)  # its writer has just begun
    assert read_rows(Source(tmp_path, expect={"encoder": "a"})) == expected_rows(range(20))
    leave_unfinished(tmp_path / "week11", 16)
    with pytest.warns(LatentsWarning, match="without 'week11', whose writer has not finished"):
        assert read_rows(tmp_path) == expected_rows(range(20))


@pytest.mark.parametrize(
    ("add", "message"),
    [
        (lambda path: write_week(path / "b", [1], provenance={"encoder": "b"}), "'train' has {'encoder': 'a'}"),
        (lambda path: shutil.copytree(VERSION_1, path / "b"), "has the fields"),
        (lambda path: write_week(path / "val", [1]), "look like different splits"),
        (lambda path: torch.save(torch.ones(2), path / "more.pt"), "separate datasets"),
        (lambda path: (path / "images/cats").mkdir(parents=True), "separate datasets"),
    ],
)
def test_datasets_that_do_not_belong_together_are_refused(tmp_path, add, message):
    write_week(tmp_path / "train", range(4))
    add(tmp_path)
    with pytest.raises(LatentsError, match=message):
        LatentDataset(tmp_path)
