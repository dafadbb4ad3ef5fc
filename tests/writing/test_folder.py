"""What a folder holds after any stop, and what is never overwritten."""

import json
import os
import random
import signal

import pytest

from lightning_latents import LatentDataset, LatentsError, LatentWriter
from lightning_latents.formats.latents.manifest import MANIFEST, UNFINISHED
from tests.support.ranks import launch
from tests.writing.faults import fill_disk, kill_later
from tests.writing.rows import batch_of, expected_rows, read_rows, snapshot, write_rows


def leave_unfinished(path, count, **options):
    with pytest.raises(KeyboardInterrupt), LatentWriter(path, shard_size=1000, **options) as writer:
        for start in range(0, count, 8):
            writer.write(batch_of(range(start, start + 8)))
        raise KeyboardInterrupt
    return path


def assert_not_complete(path):
    for source in (path, path / "*.safetensors"):
        with pytest.raises(LatentsError):
            LatentDataset(source)


def write_until_killed(path, step, delay, options):
    kill_later(path, step, delay)
    write_rows(path, 64, **options)


@pytest.mark.parametrize("seed", range(8))
def test_kills_at_random_moments_end_in_the_files_of_an_undisturbed_run(tmp_path, seed):
    rng, path, codes = random.Random(seed), tmp_path / "out", []
    for step in (rng.randrange(40), rng.randrange(20), rng.randrange(20)):
        (outcome,) = launch(write_until_killed, 1, path, step, rng.choice([0, rng.random() / 500]), {"resume": True})
        assert outcome.error is None
        codes.append(outcome.exit_code)
        if (path / MANIFEST).exists():
            assert read_rows(path) == expected_rows(range(64))
            break
        assert_not_complete(path)
    assert -signal.SIGKILL in codes
    write_rows(path, 64, resume=True)
    assert read_rows(path) == expected_rows(range(64))
    assert {name: data for name, data in snapshot(path).items() if name != ".latents-lock"} == snapshot(
        write_rows(tmp_path / "undisturbed", 64)
    )


@pytest.mark.parametrize("step", [3, 5, 7, 9, 12, 16])
def test_a_kill_while_overwriting_never_mixes_old_and_new_rows(tmp_path, step):
    with LatentWriter(tmp_path, shard_size=2000) as writer:
        writer.write(batch_of(range(100, 164)))
    (outcome,) = launch(write_until_killed, 1, tmp_path, step, 0, {"overwrite": True})
    assert outcome.exit_code == -signal.SIGKILL
    if (tmp_path / MANIFEST).exists():
        assert read_rows(tmp_path) == expected_rows(range(100, 164))
    else:
        assert_not_complete(tmp_path)
    assert read_rows(write_rows(tmp_path, 64, overwrite=True)) == expected_rows(range(64))


@pytest.mark.parametrize("first_row", [16, 56])
def test_after_a_full_disk_a_rerun_writes_what_is_missing(tmp_path, first_row):
    with pytest.raises(LatentsError, match="No space left on device"):  # noqa: SIM117
        with LatentWriter(tmp_path, shard_size=1000) as writer:
            fill_disk(tmp_path, first_row)
            for start in range(0, 64, 8):
                writer.write(batch_of(range(start, start + 8)))
    assert_not_complete(tmp_path)
    with LatentWriter(tmp_path, resume=True) as writer:
        assert writer.rows == first_row
        writer.write(batch_of(range(first_row, 64)))
    assert read_rows(tmp_path) == expected_rows(range(64))
    assert len(os.listdir(tmp_path)) == first_row // 8 + 2


def test_a_failure_to_store_cannot_be_swallowed(tmp_path):
    with pytest.raises(LatentsError, match="No space left"), LatentWriter(tmp_path, shard_size=1000) as writer:
        fill_disk(tmp_path, 0)
        for start in range(0, 64, 8):
            try:  # noqa: SIM105
                writer.write(batch_of(range(start, start + 8)))
            except LatentsError:
                pass
    assert_not_complete(tmp_path)


def test_an_unfinished_folder_does_not_open(tmp_path):
    leave_unfinished(tmp_path, 24)
    for source in (tmp_path, tmp_path / "*.safetensors", next(tmp_path.glob("*.safetensors"))):
        with pytest.raises(LatentsError, match="is unfinished"):
            LatentDataset(source)


def test_no_rows_make_no_dataset(tmp_path):
    with pytest.raises(LatentsError, match="No rows were written"):
        write_rows(tmp_path, 0)
    assert read_rows(write_rows(tmp_path, 3)) == expected_rows(range(3))


def test_without_resume_an_unfinished_folder_starts_afresh(tmp_path):
    assert read_rows(write_rows(leave_unfinished(tmp_path, 40), 5)) == expected_rows(range(5))
    assert len(os.listdir(tmp_path)) == 2


@pytest.mark.parametrize("damage", ["cut shard", "lost shard", "cut record"])
def test_resume_goes_back_to_before_a_damaged_shard(tmp_path, damage):
    leave_unfinished(tmp_path, 40)
    shard = tmp_path / "000000000016.latents.safetensors"
    if damage == "lost shard":
        shard.unlink()
    else:
        os.truncate(shard if damage == "cut shard" else tmp_path / ".latents-progress" / f"{shard.name}.json", 50)
    with LatentWriter(tmp_path, resume=True) as writer:
        assert writer.rows == 16
        writer.write(batch_of(range(16, 30)))
    assert read_rows(tmp_path) == expected_rows(range(30))


def test_resume_keeps_the_fields(tmp_path):
    with LatentWriter(leave_unfinished(tmp_path, 8), resume=True) as writer, pytest.raises(LatentsError, match="int64"):
        writer.write(batch_of([8]) | {"id": [0.5]})


@pytest.mark.parametrize("resume", [False, True])
def test_another_provenance_does_not_touch_an_unfinished_folder(tmp_path, resume):
    before = snapshot(leave_unfinished(tmp_path, 16, provenance={"encoder": "a"}))
    with pytest.raises(LatentsError, match=r"'encoder': 'a'.*'encoder': 'b'"):
        write_rows(tmp_path, 16, provenance={"encoder": "b"}, resume=resume)
    assert snapshot(tmp_path) == before


def test_a_finished_folder_is_never_overwritten_unasked(tmp_path):
    before = snapshot(write_rows(tmp_path, 40))
    with pytest.raises(LatentsError, match=r"finished dataset.*overwrite=True"):
        write_rows(tmp_path, 8)
    with pytest.raises(LatentsError, match="finished with 40 rows"):
        write_rows(tmp_path, 48, resume=True)
    with pytest.raises(LatentsError, match="provenance"):
        write_rows(tmp_path, 40, resume=True, provenance={"encoder": "other"})
    write_rows(tmp_path, 40, resume=True)
    assert snapshot(tmp_path) == before


def test_overwrite_removes_only_the_earlier_dataset(tmp_path):
    (tmp_path / "model.safetensors").write_bytes(b"weights")
    with pytest.raises(LatentsError, match=r"already holds 'model\.safetensors'"):
        write_rows(tmp_path, 40)
    assert snapshot(tmp_path) == {"model.safetensors": b"weights"}
    write_rows(tmp_path, 40, overwrite=True)
    assert read_rows(write_rows(tmp_path, 3, overwrite=True)) == expected_rows(range(3))
    assert sorted(snapshot(tmp_path)) == ["000000000000.latents.safetensors", MANIFEST, "model.safetensors"]


def test_a_rerun_clears_up_after_a_kill_at_the_very_end(tmp_path):
    before = snapshot(write_rows(tmp_path, 8))
    (tmp_path / UNFINISHED).write_text(json.dumps({"version": 1, "rows": None, "provenance": {}}))
    (tmp_path / ".latents-progress").mkdir()
    assert read_rows(tmp_path) == expected_rows(range(8))
    write_rows(tmp_path, 8, resume=True)
    assert sorted(os.listdir(tmp_path)) == sorted(before)


def test_a_second_writer_is_kept_out(tmp_path):
    with LatentWriter(tmp_path) as writer:
        writer.write(batch_of(range(4)))
        with pytest.raises(LatentsError, match="Another writer"):
            write_rows(tmp_path, 8, overwrite=True)
        assert "Another writer" in launch(write_rows, 1, tmp_path, 8)[0].error
    assert read_rows(tmp_path) == expected_rows(range(4))


def test_a_file_in_place_of_the_folder_is_refused(tmp_path):
    (tmp_path / "out").write_text("mine")
    for overwrite in (False, True):
        with pytest.raises(LatentsError, match="Cannot write to"):
            write_rows(tmp_path / "out", 4, overwrite=overwrite)
    assert (tmp_path / "out").read_text() == "mine"
