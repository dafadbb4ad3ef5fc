import gc
import multiprocessing
import os
import pickle
import signal
import threading
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, default_collate, get_worker_info

from lightning_latents import LatentDataset, LatentLoader, LatentsError
from lightning_latents.loading.memory import Recycler
from lightning_latents.loading.workers.slots import Slots
from tests.support.data import flat, ids, numbered
from tests.support.garbage import collecting, lay_mine
from tests.support.ranks import context, launch, run_ranks

pytestmark = [pytest.mark.timeout(180), pytest.mark.filterwarnings("ignore:This DataLoader will create")]


def start_method(name):
    return context() if name == "forkserver" else name


@pytest.mark.parametrize(("method", "workers"), [("fork", 3), ("forkserver", 2), ("spawn", 1)])
def test_workers_give_the_same_batches_under_every_start_method(dataset, method, workers):
    plain = LatentLoader(dataset, batch_size=4, drop_last=False)
    options = {"num_workers": workers, "multiprocessing_context": start_method(method), "persistent_workers": True}
    loader = LatentLoader(dataset, batch_size=4, drop_last=False, **options)
    assert ids([next(iter(loader))]) + ids(loader) + ids(loader) == ids(plain) + ids(plain)
    loader.close()


@pytest.mark.parametrize("method", ["fork", "forkserver"])
def test_the_dataset_works_in_a_stock_dataloader(dataset, method):
    loader = DataLoader(dataset, batch_size=4, num_workers=2, multiprocessing_context=start_method(method))
    assert flat(ids(loader)) == list(range(23))


def is_mapped(folder):
    return str(folder) in Path("/proc/self/maps").read_text()


def note_maps(folder, worker_id):
    (folder / f"worker {worker_id}").write_text(str(is_mapped(folder)))


def test_a_dataset_holds_no_map_when_built_or_pickled_and_each_worker_makes_its_own(dataset, tmp_path):
    loader = LatentLoader(dataset, batch_size=4, num_workers=2, worker_init_fn=partial(note_maps, tmp_path))
    assert len(list(loader)) == 5
    assert [path.read_text() for path in tmp_path.glob("worker *")] == ["False", "False"]
    assert not is_mapped(tmp_path)
    size = len(pickle.dumps(dataset))
    assert dataset[3]["id"] == 3 and is_mapped(tmp_path)
    assert len(pickle.dumps(dataset)) < size + 100


def collate_after_collecting(rows):
    return default_collate(collecting(rows))


def epochs_over_garbage(path, ours):
    dataset, counts = LatentDataset(path), []
    kind = LatentLoader if ours else DataLoader
    loader = kind(dataset, batch_size=4, num_workers=2, collate_fn=collate_after_collecting, drop_last=True)
    for epoch in range(3):
        if epoch:
            lay_mine()
        counts.append(len(list(loader)))
    return counts


def test_inherited_garbage_aborts_a_stock_worker_and_not_ours(tmp_path):
    path = numbered(tmp_path, 23)
    (stock,) = launch(epochs_over_garbage, 1, path, False)
    assert "killed by signal: Aborted" in stock.error
    assert run_ranks(epochs_over_garbage, 1, path, True) == [[5, 5, 5]]


def test_the_users_own_freeze_is_kept(dataset):
    list(LatentLoader(dataset, batch_size=4, num_workers=1))
    assert gc.get_freeze_count() == 0
    gc.freeze()
    try:
        list(LatentLoader(dataset, batch_size=4, num_workers=1))
        assert gc.get_freeze_count() > 0
    finally:
        gc.unfreeze()


def at_row_9(fault, row):
    if row["id"] == 9:
        if fault == "dies" and get_worker_info():
            os.kill(os.getpid(), signal.SIGKILL)
        if fault == "hangs":
            time.sleep(600)
        raise ValueError("not a latent")
    return row


@pytest.mark.parametrize("workers", [0, 2])
def test_an_error_names_the_source_the_row_and_the_file_and_the_batch_is_not_counted(dataset, workers):
    loader = LatentLoader(
        dataset, batch_size=4, shuffle=False, transform=partial(at_row_9, "raises"), num_workers=workers
    )
    with pytest.raises(LatentsError, match=r"row 9 of source 'train' \(.*train.*\): ValueError: not a latent"):
        list(loader)
    assert loader.state_dict()["position"] == 8


def read_until_fault(path, fault):
    options = {"transform": partial(at_row_9, fault), "timeout": 3 if fault == "hangs" else 0, "num_workers": 2}
    with pytest.raises(LatentsError) as caught:
        list(LatentLoader(LatentDataset(path), batch_size=4, shuffle=False, **options))
    for child in multiprocessing.active_children():
        child.join(10)
    return str(caught.value), len(multiprocessing.active_children())


@pytest.mark.parametrize(("fault", "cause"), [("dies", "exited unexpectedly"), ("hangs", "timed out after 3")])
def test_a_worker_that_dies_or_hangs_ends_the_loop_and_all_workers(tmp_path, fault, cause):
    ((message, children),) = run_ranks(read_until_fault, 1, numbered(tmp_path / "train", 23), fault, timeout=60)
    assert "of source 'train'" in message and (cause in message or "killed by signal" in message)
    assert children == 0


def holdings():
    """A stock DataLoader's queues close their pipes from threads of their own, a moment later."""
    for thread in threading.enumerate():
        if thread.name == "QueueFeederThread":
            thread.join(5)
    return {
        "threads": threading.active_count(),
        "workers": len(multiprocessing.active_children()),
        "descriptors": len(os.listdir("/proc/self/fd")),
        "slots": Path("/proc/self/maps").read_text().count("memfd:lightning-latents"),
    }


def leaks_of_breaking(path):
    dataset = LatentDataset(path)
    gc.disable()  # nothing may wait for the collector
    before = holdings()
    for options in ({}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}):
        loader = LatentLoader(dataset, batch_size=2, **options)
        for _ in range(3):
            for _ in loader:
                during = holdings() if not options else None
                break
        assert during is None or 1 <= during["threads"] - before["threads"] <= 2
        del loader
    return before, holdings()


def test_a_break_leaks_nothing_and_nothing_outlives_a_loader(tmp_path):
    ((before, after),) = run_ranks(leaks_of_breaking, 1, numbered(tmp_path, 200))
    assert after == before


def stall(row):
    time.sleep(600 * (int(row["id"]) >= 2))
    return row


def die_while_workers_are_busy(path, method, note):
    multiprocessing.set_forkserver_preload([__name__])
    options = {"num_workers": 2, "transform": stall, "multiprocessing_context": method}
    batches = iter(LatentLoader(LatentDataset(path), batch_size=1, shuffle=False, **options))
    next(batches), next(batches)
    note.write_text(" ".join(str(child.pid) for child in multiprocessing.active_children()))
    os.kill(os.getpid(), signal.SIGKILL)


def is_running(pid):
    with suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


@pytest.mark.parametrize("method", ["fork", "forkserver"])
def test_no_worker_outlives_a_sigkill(tmp_path, method):
    (outcome,) = launch(die_while_workers_are_busy, 1, numbered(tmp_path / "train", 23), method, tmp_path / "pids")
    workers, deadline = (tmp_path / "pids").read_text().split(), time.monotonic() + 30
    assert (outcome.exit_code, len(workers)) == (-signal.SIGKILL, 2)
    while any(map(is_running, workers)) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not any(map(is_running, workers))


def bytes_in_dev_shm(pid):
    spans = [
        line.split()[0].split("-") for line in Path(f"/proc/{pid}/maps").read_text().splitlines() if "/dev/shm" in line
    ]
    return sum(int(end, 16) - int(start, 16) for start, end in spans)


def test_large_batches_do_not_pass_through_dev_shm(tmp_path):
    np.lib.format.open_memmap(tmp_path / "big.npy", "w+", np.uint8, (96, 2**20))
    dataset = LatentDataset(tmp_path / "big.npy")
    for kind in (LatentLoader, DataLoader):
        batches = iter(kind(dataset, batch_size=32, num_workers=1))
        batch = next(batches)
        used = bytes_in_dev_shm(os.getpid())
        assert torch.is_tensor(batch["big"]) and (used >= 32 * 2**20 if kind is DataLoader else used < 2**20)
        del batches, batch


@pytest.mark.parametrize("dtype", [torch.uint16, torch.uint32, torch.float8_e4m3fn, torch.bfloat16, torch.bool])
def test_empty_tensors_of_any_dtype_come_from_a_worker(dtype):
    slots = Slots(1)
    (found,) = slots.unpack(0, slots.pack([torch.empty((0, 3), dtype=dtype)]), Recycler())
    assert (found.shape, found.dtype) == ((0, 3), dtype)


def test_slots_are_in_memory_also_where_python_has_no_memfd_create(dataset, monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    before = holdings()["slots"]
    batches = iter(LatentLoader(dataset, batch_size=2, num_workers=1))
    next(batches)
    assert holdings()["slots"] > before
