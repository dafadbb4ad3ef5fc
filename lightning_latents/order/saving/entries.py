"""Read and write the entries of a saved state's dicts."""

from collections.abc import Mapping
from typing import Any

from lightning_latents.config.values import whole

Saved = Mapping[str, Any]


def count_in(saved: Saved, name: str) -> int:
    return whole(name, saved[name], 0)


def count_or_zero(saved: Saved, name: str) -> int:
    return whole(name, saved.get(name, 0), 0)


def present(**values: object) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}
