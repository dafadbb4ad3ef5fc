"""A file that gets another time during a run is read on, but may hold other bytes. So it also gets another identity.

What is being written to the cache under its old identity is then dropped, and written again under the new one.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

from lightning_latents.errors import LatentsError

Result = TypeVar("Result")

_MOST_ATTEMPTS = 4

_new_identities = 0  # that this process has given to files


class Outdated(LatentsError):
    """A file has another identity than the one that names what was derived from it."""

    @classmethod
    def of(cls, label: str) -> "Outdated":
        return cls(f"{label} keeps changing while it is written to the cache. Stop whatever writes or touches it.")


def note_new_identity() -> None:
    global _new_identities
    _new_identities += 1


@contextmanager
def same_identities() -> Iterator[None]:
    """`Outdated` if any file gets another identity during the block. For content whose files are not known."""
    before = _new_identities
    yield
    if _new_identities != before:
        raise Outdated.of("A file")


def again_if_outdated(attempt: Callable[[], Result]) -> Result:
    """`attempt` must take the name in the cache from the identity anew."""
    for _ in range(_MOST_ATTEMPTS - 1):
        with suppress(Outdated):
            return attempt()
    return attempt()
