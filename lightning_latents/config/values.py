"""Checks and conversions shared by everything that takes settings."""

import dataclasses
import math
import operator
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from numbers import Integral, Real
from typing import Any, SupportsIndex, TypeVar, cast

from lightning_latents.errors import LatentsError, examples, suggest

T = TypeVar("T")

_SIZE = re.compile(r"(?P<number>\d+(\.\d+)?)\s*((?P<prefix>[kmgtp])(?P<binary>i?))?b?")
_POWERS = {None: 0, "k": 1, "m": 2, "g": 3, "t": 4, "p": 5}
_ITEMS_SHOWN = 6


def is_list(value: object) -> bool:
    """Whether a value is a sequence other than text, such as a list, a tuple or one of Hydra's lists."""
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)


def as_list(value: Any) -> list[Any]:
    """The items of a setting that takes one value or several."""
    return list(value) if is_list(value) else [value]


def plain(value: Any) -> Any:
    """Turn any mapping or sequence (Hydra has its own) into dicts and lists."""
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if is_list(value):
        return [plain(item) for item in value]
    return value


def build(kind: type[T], arguments: Mapping[Any, Any]) -> T:
    """Make a config dataclass from a mapping, naming any key that is misspelt or missing."""
    fields = dataclasses.fields(kind)  # type: ignore[arg-type]
    known = [field.name for field in fields]
    for key in arguments:
        if key is True and "on" in known:
            raise LatentsError(f'{kind.__name__} has no argument True. YAML reads a bare on so: write "on" in quotes.')
        if key not in known:
            raise LatentsError(f"{kind.__name__} has no argument {key!r}. {suggest(str(key), known)}")
    for field in fields:
        if field.default is dataclasses.MISSING and field.name not in arguments:
            raise LatentsError(f"{kind.__name__} needs {field.name!r}, but was given only: {examples(arguments)}.")
    return kind(**arguments)


def as_config(kind: type[T], value: Any) -> T:
    """A config dataclass, from itself, from a mapping of its arguments, or from its first argument."""
    if isinstance(value, kind):
        return value
    if isinstance(value, Mapping):
        return build(kind, value)
    return kind(value)  # type: ignore[call-arg]


def changed_settings(config: Any) -> dict[str, Any]:
    """The arguments of a config dataclass that differ from their defaults."""
    changed = {}
    for field in dataclasses.fields(config):
        value = getattr(config, field.name)
        # `rows` may be an array, which `!=` would compare element by element.
        is_default = value is None if field.default is None else value == field.default
        if not is_default:
            changed[field.name] = value
    return changed


def short_repr(config: Any) -> str:
    """The call that would make a config dataclass, with only the arguments that differ from their defaults."""
    first = dataclasses.fields(config)[0].name
    arguments = []
    for name, value in changed_settings(config).items():
        if name == "storage_options":  # an address or an account may be private
            arguments.append(f"{name}=...")
        elif name == first:
            arguments.append(shortened(value))
        else:
            arguments.append(f"{name}={shortened(value)}")
    return f"{type(config).__name__}({', '.join(arguments)})"


def shortened(value: Any) -> str:
    """The `repr` of a value, with only the first items of a long list, and only the shape of a large array."""
    if isinstance(value, dict):
        items = [f"{key!r}: {shortened(item)}" for key, item in value.items()]
        return "{" + ", ".join(items) + "}"
    if hasattr(value, "ndim") and math.prod(value.shape) > _ITEMS_SHOWN:
        return f"<{type(value).__name__} of shape {tuple(value.shape)}>"
    if isinstance(value, list | tuple) and len(value) > _ITEMS_SHOWN:
        return f"[{examples(value, _ITEMS_SHOWN)} {len(value):,} in all]"
    if isinstance(value, set | frozenset) and len(value) > _ITEMS_SHOWN:
        return f"<a set of {len(value):,}>"
    return repr(value)


def settle(config: object, **values: object) -> None:
    """Store normalised values on a frozen dataclass."""
    for name, value in values.items():
        object.__setattr__(config, name, value)


def whole(name: str, value: object, minimum: int | None = 1) -> int:
    """The setting as an int, if it is a whole number of at least `minimum`."""
    if isinstance(value, Integral) and not isinstance(value, bool) and (minimum is None or int(value) >= minimum):
        return int(value)
    bound = "" if minimum is None else f" of at least {minimum}"
    raise LatentsError(f"{name} must be a whole number{bound}, not {value!r}.")


def counter(name: str, value: object) -> int:
    """A step or an epoch. A loop may keep it in a tensor, or in NumPy."""
    with suppress(TypeError):
        value = operator.index(cast(SupportsIndex, value))
    return whole(name, value, 0)


def number(name: str, value: object, *, zero: bool = False, at_most: float = math.inf) -> float:
    """The setting as a float, if it is finite and above 0. With `zero` it may also be 0."""
    if isinstance(value, Real) and not isinstance(value, bool):
        result = float(value)
        is_large_enough = result >= 0 if zero else result > 0
        if math.isfinite(result) and is_large_enough and result <= at_most:
            return result
    bounds = "0 or more" if zero else "above 0"
    if math.isfinite(at_most):
        bounds += f" and at most {at_most}"
    raise LatentsError(f"{name} must be a number, {bounds}, not {value!r}.")


def flag(name: str, value: object) -> bool:
    """The setting as a bool. A string such as "false" is refused, since it would count as true."""
    if value not in (True, False):
        raise LatentsError(f"{name} must be true or false, not {value!r}.")
    return bool(value)


def one_of(name: str, value: T, allowed: Sequence[object]) -> T:
    """The setting, if it is among the allowed values."""
    if value not in allowed:
        raise LatentsError(f"{name} must be one of {examples(allowed)}, not {value!r}.")
    return value


def byte_count(name: str, value: int | str) -> int:
    """Bytes, from a number or from text such as "200GB" or "1.5 TiB"."""
    if not isinstance(value, str):
        return whole(name, value)
    match = _SIZE.fullmatch(value.strip().lower())
    if not match:
        raise LatentsError(f"{name} must be a number of bytes or a size such as '200GB', not {value!r}.")
    base = 1024 if match["binary"] else 1000
    return whole(name, int(float(match["number"]) * base ** _POWERS[match["prefix"]]))
