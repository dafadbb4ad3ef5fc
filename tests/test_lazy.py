"""A worker may be forked while another thread computes a cached property."""

import multiprocessing
import threading

import pytest

from lightning_latents.lazy import cached_property


class Lazy:
    def __init__(self, compute):
        self.compute = compute

    @cached_property
    def value(self):
        return self.compute()


def test_a_value_is_computed_once():
    lazy = Lazy(list)
    assert lazy.value is lazy.value


@pytest.mark.timeout(60)
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_does_not_wait_for_a_thread_of_its_parent():
    has_begun, may_end = threading.Event(), threading.Event()
    thread = threading.Thread(target=lambda: Lazy(lambda: has_begun.set() or may_end.wait()).value)
    thread.start()
    has_begun.wait()
    child = multiprocessing.get_context("fork").Process(target=lambda: Lazy(int).value, daemon=True)
    child.start()
    child.join(10)
    may_end.set()
    thread.join()
    assert child.exitcode == 0
