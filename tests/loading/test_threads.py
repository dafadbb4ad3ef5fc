"""The two threads, with chunks whose batches are whatever a function makes of their numbers."""

import itertools
import random
import subprocess
import sys
import threading
import time
from contextlib import closing
from dataclasses import dataclass
from queue import SimpleQueue

import pytest

from lightning_latents import LatentsError
from lightning_latents.loading import threads as module
from lightning_latents.loading.prefetch import Prefetch
from lightning_latents.loading.threads import Threads
from tests.support.data import numbered
from tests.support.waiting import wait_until

pytestmark = pytest.mark.timeout(60)


@dataclass
class Chunk:
    work: object
    numbers: range

    def __len__(self):
        return len(self.numbers)

    def copy(self, index, allocate):
        return self.work(self.numbers[index])


def one_chunk(work, count):
    yield Chunk(work, range(count))


def started(chunks, depth, timeout=0, always_helps=True):
    """With a timeout, the caller copies nothing."""
    return closing(Threads(chunks, [], None, Prefetch(depth, max(depth // 2, 1), always_helps), timeout))


def take(threads, count):
    return [threads.take()[2] for _ in range(count)]


def test_batches_and_errors_come_in_order_though_a_later_copy_ends_first():
    first_began, second_ended = threading.Event(), threading.Event()

    def work(number):
        if number == 0:
            first_began.set()
            assert second_ended.wait(30)
        second_ended.set()
        if number == 5:
            raise KeyError(number)
        return number

    with started(one_chunk(work, 8), 2) as threads:
        assert first_began.wait(30)
        assert take(threads, 5) == [0, 1, 2, 3, 4]
        with pytest.raises(KeyError):
            threads.take()


def test_an_error_in_locating_comes_after_the_batches_before_it():
    def chunks():
        yield from one_chunk(int, 3)
        raise KeyError

    with started(chunks(), 8) as threads:
        assert take(threads, 3) == [0, 1, 2]
        with pytest.raises(KeyError):
            threads.take()


def test_the_copier_fills_up_to_its_depth_in_bursts():
    done = []
    with started(one_chunk(lambda number: done.append(number) or number, 20), 4) as threads:
        for number, copied in enumerate([4, 4, 6, 6, 8]):
            wait_until(lambda: len(done) >= copied)  # noqa: B023
            time.sleep(0.2)  # for a copier that would go too far
            assert done == list(range(copied))
            assert take(threads, 1) == [number]
        assert [batch for _, _, batch in threads.close()] == [5, 6, 7]


@pytest.mark.parametrize("reason", [None, "_SHORTEST_STEP", "_SLOW_COPY"])
def test_small_batches_are_left_to_the_caller_unless_it_makes_steps_or_copies_are_slow(monkeypatch, reason):
    monkeypatch.setattr(module, "_SHORTEST_STEP", 1000)
    monkeypatch.setattr(module, "_SLOW_COPY", 1000)
    done = []

    def work(number):
        done.append(number)
        return threading.current_thread()

    chunks = (Chunk(work, range(start, start + 7)) for start in range(0, 700, 7))
    with started(chunks, 4, always_helps=False) as threads:
        take(threads, 30)  # the copier helps at first
        assert set(take(threads, 20)) == {threading.current_thread()}
        if reason:
            monkeypatch.setattr(module, reason, 0)
        take(threads, 1)
        if reason:
            monkeypatch.setattr(module, reason, 1000)
        take(threads, 8)  # as for an accumulation
        if reason:
            wait_until(lambda: len(done) > 59)
        else:
            time.sleep(0.2)
            assert len(done) == 59


@pytest.mark.parametrize(
    ("batch_bytes", "fields", "prefetch_factor", "expected"),
    [
        (2**13, 2, None, Prefetch(8, 4, False)),
        (2**21, 2, None, Prefetch(8, 4, True)),
        (2**21, 50, None, Prefetch(8, 4, False)),
        (2**22, 2, None, Prefetch(5, 2, True)),
        (2**30, 2, None, Prefetch(2, 1, True)),
        (2**24, 2, 30, Prefetch(30, 1, True)),
        (2**13, 2, 30, Prefetch(30, 4, False)),
        (2**13, 2, 1, Prefetch(1, 1, False)),
    ],
)
def test_by_default_large_batches_are_read_less_far_ahead(batch_bytes, fields, prefetch_factor, expected):
    assert Prefetch.suited_to(batch_bytes, fields, prefetch_factor) == expected


def test_only_one_chunk_is_located_ahead_of_the_one_being_copied():
    located = []

    def chunks():
        for start in range(0, 100, 10):
            located.append(start)
            yield Chunk(int, range(start, start + 10))

    with started(chunks(), 2) as threads:
        assert take(threads, 13) == list(range(13))
        wait_until(lambda: len(located) >= 3)
    assert located == [0, 10, 20]


def test_with_a_timeout_the_caller_copies_nothing_and_its_wait_is_bounded():
    release = threading.Event()

    def work(number):
        return release.wait(30) if number == 50 else threading.current_thread()

    with started(one_chunk(work, 51), 2, timeout=1) as threads:
        assert threading.current_thread() not in take(threads, 50)
        with pytest.raises(LatentsError, match="timeout=1 "):
            threads.take()
        release.set()


@pytest.mark.parametrize("depth", [1, 2, 5])
@pytest.mark.parametrize(("timeout", "always_helps"), [(0, True), (0, False), (30, False)])
def test_each_batch_is_copied_once_however_the_threads_interleave(depth, timeout, always_helps):
    rng, done, interval = random.Random(depth), [], sys.getswitchinterval()
    pauses = [rng.choice([0] * 40 + [0.0002, 0.002]) for _ in range(3000)]
    cuts = sorted({0, *rng.choices(range(1500), k=300), 1500})

    def work(number):
        time.sleep(pauses[number])
        done.append(number)
        return number

    chunks = (Chunk(work, range(*bounds)) for bounds in itertools.pairwise(cuts))
    found = []
    sys.setswitchinterval(1e-5)
    try:
        with started(chunks, depth, timeout, always_helps) as threads:
            for pause in pauses[1500:]:
                found += take(threads, 1)
                time.sleep(pause)
    finally:
        sys.setswitchinterval(interval)
    assert found == sorted(done) == list(range(1500))


def test_an_interrupted_start_leaves_no_thread(monkeypatch):
    threads, start = [], threading.Thread.start

    def interrupted(thread):
        start(thread)
        threads.append(thread)
        raise KeyboardInterrupt

    monkeypatch.setattr(threading.Thread, "start", interrupted)
    with pytest.raises(KeyboardInterrupt):
        started(one_chunk(int, 9), 2)
    assert not any(thread.is_alive() for thread in threads)


@pytest.mark.parametrize("closer", ["locator", "copier"])
def test_either_thread_can_close_them_without_waiting_for_the_other(closer, monkeypatch):
    """The garbage collector does that, to an abandoned iterator."""
    made, closed, joined = SimpleQueue(), SimpleQueue(), []
    join = threading.Thread.join
    monkeypatch.setattr(threading.Thread, "join", lambda *arguments: joined.append(arguments) or join(*arguments))

    def close(_=None):
        made.get().close()
        closed.put(list(joined))

    def chunks():
        if closer == "locator":
            close()
        yield Chunk(close, range(1))

    with started(chunks(), 1) as threads:
        made.put(threads)
        assert closed.get(timeout=30) == []


ENDS_MID_EPOCH = """
import atexit, os, sys, threading
atexit.register(lambda: print("threads", threading.active_count()))  # runs after the loader's own handler
from lightning_latents import LatentDataset, LatentLoader, LatentsError

loader = LatentLoader(LatentDataset(sys.argv[1]), batch_size=2, prefetch_factor=8)
batches = iter(loader)
next(batches)
if not (child := os.fork()):
    try:
        next(batches)
    except LatentsError as error:
        print("after a fork" in str(error), len(list(loader)), flush=True)
    os._exit(0)
os.waitpid(child, 0)
"""


def test_an_open_iterator_neither_hangs_a_forked_child_nor_outlives_the_program(tmp_path):
    command = [sys.executable, "-c", ENDS_MID_EPOCH, numbered(tmp_path, 400)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=50, check=True)
    assert result.stdout.splitlines() == ["True 199", "threads 1"]
