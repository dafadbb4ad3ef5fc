"""Owners ask each other to give up leases."""

from lightning_latents.storage.cache.leases import Leases
from tests.support.waiting import wait_until


def test_the_recalls_of_two_evictors_are_both_answered_and_leave_nothing(tmp_path):
    reader, first, second = (Leases(tmp_path) for _ in range(3))
    recalled = set()
    for name in "abc":
        lease = reader.add(name)
        lease.allow_recall(lambda name=name: recalled.add(name))
    with first.at_work(), second.at_work():
        first.ask_others_to_recall(["a"])
        second.ask_others_to_recall(["b"])
        wait_until(lambda: recalled == {"a", "b"})
    lease.release()
    wait_until(lambda: not list(tmp_path.iterdir()))
