"""Read and write the entries of a saved state's dicts."""

from collections.abc import Mapping
from typing import Any

from lightning_latents.config.values import whole

Saved = Mapping[str, Any]


def count_in(saved: Saved, name: str) -> int:
    value = saved[name]
    is_plain = type(value) is int and value >= 0  # a state may hold hundreds of thousands, and `whole` is slow
    return value if is_plain else whole(name, value, 0)


def count_or_zero(saved: Saved, name: str) -> int:
    return count_in(saved, name) if name in saved else 0


def present(**values: object) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}
