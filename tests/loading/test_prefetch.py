import itertools
import random
import sys
import threading
import time
from contextlib import closing
from functools import partial

import pytest

from lightning_latents import LatentsError
from lightning_latents.loading.prefetch import Prefetcher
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
