"""`expect`: refuse latents that were made in another way than the config assumes."""

from collections.abc import Iterator, Mapping
from typing import Any

from lightning_latents.errors import LatentsError, suggest
from lightning_latents.formats.base import Table


def check_provenance(expected: Mapping[str, Any], table: Table) -> None:
    if expected and not table.provenance:
        raise LatentsError(
            f"{table.label} records no provenance, so expect={expected!r} cannot be checked. "
            "Write it with LatentWriter(provenance=), or leave out expect."
        )
    differences = list(_differences(expected, table.provenance or {}, ""))
    if differences:
        raise LatentsError(
            f"The provenance of {table.label} is not what expect= asks for. {' '.join(differences)} "
            "Compute the latents again, or correct expect."
        )


def _differences(expected: Mapping[str, Any], found: Mapping[str, Any], prefix: str) -> Iterator[str]:
    """Entries that `expected` does not name are free, at any depth."""
    for key, value in expected.items():
        name = f"{prefix}{key}"
        stored = found.get(str(key))  # JSON makes every key a string.
        if str(key) not in found:
            yield f"It has no {name!r}, where {value!r} is expected. {suggest(str(key), found)}"
        elif isinstance(value, Mapping) and isinstance(stored, Mapping):
            yield from _differences(value, stored, f"{name}.")
        elif stored != value or isinstance(stored, bool) != isinstance(value, bool):
            yield f"Its {name!r} is {stored!r}, not {value!r}."
