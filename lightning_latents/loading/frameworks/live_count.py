"""`loader.epoch` and `loader.step` on Fabric's wrapper, which copies a loader's attributes once, when it is made."""

import operator
from collections.abc import Callable
from typing import Any

from lightning_latents.loading.feeds.base import Feed

_CONVERSIONS = ("index", "int", "float", "bool", "hash", "repr", "format", "round", "neg", "pos", "abs")
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift")


class LiveCount:
    """A loader's count, which acts as the int that it is at that moment. `int(count)` keeps that moment's value.

    A copied int would still be 0 after a checkpoint is loaded, and the wrapper's class has no property to look it up.
    """

    def __init__(self, feed: Feed, name: str) -> None:
        self._feed = feed
        self._name = name


def _conversion(name: str) -> Callable[..., Any]:
    return lambda count, *arguments: getattr(getattr(count._feed, count._name), name)(*arguments)


def _on_the_left(operation: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda count, other: operation(int(count), other)


def _on_the_right(operation: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda count, other: operation(other, int(count))


def _add_int_methods() -> None:
    """Python looks operators up on the class, so `__getattr__` could not pass them on."""
    for name in _CONVERSIONS:
        setattr(LiveCount, f"__{name}__", _conversion(f"__{name}__"))
    for name in _COMPARISONS:
        setattr(LiveCount, f"__{name}__", _on_the_left(getattr(operator, name)))
    operations = {name: getattr(operator, f"__{name}__") for name in _ARITHMETIC} | {"divmod": divmod}
    for name, operation in operations.items():
        setattr(LiveCount, f"__{name}__", _on_the_left(operation))
        setattr(LiveCount, f"__r{name}__", _on_the_right(operation))


_add_int_methods()
