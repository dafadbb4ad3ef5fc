"""Warn when a setting is assigned after it has been read, so that nobody trains with a value that was ignored."""

from collections.abc import Callable
from typing import Any

from lightning_latents.errors import LatentsError, warn


def is_same(value: object, in_use: object, normalize: Callable[[Any], object] = lambda value: value) -> bool:
    """Whether an assigned value means what is in use. One that is invalid or cannot be compared does not."""
    try:
        return value is in_use or bool(normalize(value) == in_use)
    except (LatentsError, RuntimeError, TypeError, ValueError):  # arrays and tensors have no one truth value
        return False


def warn_of_assignment(target: str, value: object, in_use: object, way_out: str) -> None:
    """`target` is what was assigned to, such as "LatentLoader.seed"."""
    # Other values can be long, or hold secrets.
    are_plain = all(isinstance(item, int | float | None) for item in (value, in_use))
    if are_plain:
        warn(f"Assigning {value} to {target} has no effect: it stays {in_use}. {way_out}")
    else:
        warn(f"Assigning to {target} has no effect: it stays as it was given. {way_out}")


class Step:
    """The attribute `step` of a loader or a DataModule, which `read` looks up.

    Subclasses had attributes of this name before we did, so it can be assigned, and is then the user's own.
    """

    def __init__(self, read: Callable[[Any], int]) -> None:
        self._read = read
        self.__doc__ = read.__doc__

    def __get__(self, owner: Any, owner_class: type | None = None) -> Any:
        if owner is None:
            return self
        if "_users_step" in vars(owner):
            return owner._users_step
        return self._read(owner)

    def __set__(self, owner: Any, value: object) -> None:
        if "_users_step" not in vars(owner):
            warn(f"Assigning to {type(owner).__name__}.step does not move the data, and hides its own count of steps.")
        owner._users_step = value
