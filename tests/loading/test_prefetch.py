import itertools
import os
import random
import subprocess
import sys
import threading
import time
from contextlib import closing
from functools import partial
from queue import SimpleQueue

import pytest

from lightning_latents import LatentsError
from lightning_latents.loading import prefetch
from lightning_latents.loading.prefetch import Prefetcher
from tests.support.data import numbered
from tests.support.waiting import wait_until

pytestmark = pytest.mark.timeout(60)


def one_group(work, count):
    yield [partial(work, number) for number in range(count)]


def test_results_and_errors_come_in_order_though_a_later_job_ends_first():
    first_began, second_ended, found = threading.Event(), threading.Event(), []

    def work(number):
        if number == 0:
            first_began.set()
            assert second_ended.wait(30)
        second_ended.set()
        if number == 5:
            raise KeyError(number)
        return number

    with closing(Prefetcher(one_group(work, 8), 2, shares=lambda: True)) as ahead:
        assert first_began.wait(30)
        with pytest.raises(KeyError):
            found.extend(ahead)
    assert found == [0, 1, 2, 3, 4]


def test_an_error_between_groups_comes_after_the_results_before_it():
    def groups():
        yield from one_group(int, 3)
        raise KeyError

    found = []
    with closing(Prefetcher(groups(), 8, shares=lambda: True)) as ahead, pytest.raises(KeyError):
        found.extend(ahead)
    assert found == [0, 1, 2]


def test_it_stays_its_depth_ahead_and_no_further_even_after_a_long_pause():
    done = []
    with closing(Prefetcher(one_group(lambda number: done.append(number) or number, 20), 3)) as ahead:
        for number in range(4):
            wait_until(lambda: ahead._is_asleep and len(done) >= number + 3)  # noqa: B023
            assert done == list(range(number + 3))
            assert next(ahead) == number
        wait_until(lambda: len(done) == 7)
        assert ahead.close() == [4, 5, 6]


def test_without_sharing_the_caller_does_no_job_and_its_wait_is_bounded():
    release = threading.Event()

    def work(number):
        return release.wait(30) if number == 50 else threading.current_thread()

    with closing(Prefetcher(one_group(work, 51), 2, timeout=1)) as ahead:
        assert threading.current_thread() not in [next(ahead) for _ in range(50)]
        with pytest.raises(LatentsError, match="timeout=1 "):
            next(ahead)
        release.set()


@pytest.mark.parametrize(("depth", "shares"), list(itertools.product([1, 2, 5], [False, True])))
def test_each_job_is_done_once_however_the_threads_interleave(depth, shares):
    rng, done, interval = random.Random(depth), [], sys.getswitchinterval()
    pauses = [rng.choice([0] * 40 + [0.0002, 0.002]) for _ in range(3000)]
    cuts = [0, *sorted(rng.choices(range(1500), k=300)), 1500]  # some groups are empty

    def work(number):
        time.sleep(pauses[number])
        done.append(number)
        return number

    groups = ([partial(work, number) for number in range(*bounds)] for bounds in itertools.pairwise(cuts))
    sys.setswitchinterval(1e-5)
    try:
        with closing(Prefetcher(groups, depth, timeout=30, shares=lambda: shares)) as ahead:
            found = [time.sleep(pauses[1500 + number]) or number for number in ahead]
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
        Prefetcher(one_group(int, 9), 2)
    assert not threads[0].is_alive()


def test_a_thread_that_the_reader_waits_for_can_close_it(monkeypatch):
    """The garbage collector does that, to an abandoned iterator."""
    monkeypatch.setattr(prefetch, "_LONGEST_JOIN", 1000)
    made, closed = SimpleQueue(), threading.Event()

    def groups():
        with closing(Prefetcher(one_group(lambda _: made.get().close() or closed.set(), 1), 1)) as inner:
            next(inner)
        yield []

    made.put(Prefetcher(groups(), 1))
    assert closed.wait(30)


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


@pytest.mark.skipif(not os.path.isdir("/proc/self/task"), reason="needs /proc")
def test_the_kernel_has_let_go_of_the_thread_when_close_returns(monkeypatch):
    monkeypatch.setattr(prefetch, "_LONGEST_EXIT", 30)
    for _ in range(200):
        with closing(Prefetcher(one_group(lambda _: threading.get_native_id(), 3), 1)) as ahead:
            task = f"/proc/self/task/{next(ahead)}"
            assert os.path.exists(task)
        assert not os.path.exists(task)
