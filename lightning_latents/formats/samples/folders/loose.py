"""Captions and labels whose names start like a row's, but do not have its key.

The row `1.latent.npy` has the key `1.latent`, so `1.txt` and `1.caption.txt` are *loose*. A tar would make them one
row. In a zip or a folder that is only likely, so they are read if `fields` names them, and otherwise get a warning.
"""

from collections.abc import Iterable, Mapping, Sequence

from lightning_latents.errors import examples, warn
from lightning_latents.formats.base import StoredField
from lightning_latents.formats.names import is_hidden_member, split_name
from lightning_latents.formats.samples.naming import NamedRows, as_key, split_at_first_dot
from lightning_latents.formats.samples.values import DESCRIBING_EXTENSIONS

_MOST_ROLES = 64


def find_loose_files(names: Iterable[str], rows: NamedRows) -> dict[str, list[str | None]]:
    """By role, each row's loose file or None."""
    described = [name for name in names if split_name(name)[1] in DESCRIBING_EXTENSIONS]
    unclaimed = set(described).difference(*rows.roles.values())
    if not unclaimed:
        return {}
    row_by_start = {split_at_first_dot(key, "")[0]: row for row, key in enumerate(rows.keys)}
    if len(row_by_start) < len(rows.keys):
        return {}

    loose: dict[str, list[str | None]] = {}
    for name in sorted(unclaimed):
        start, role = split_at_first_dot(*split_name(name))
        row = row_by_start.get(as_key(start))
        if row is None or role in rows.roles or is_hidden_member(name):
            continue
        if role not in loose:
            if len(loose) == _MOST_ROLES:
                return {}  # The dots are part of the names, and mark no roles.
            loose[role] = [None] * len(rows.keys)
        loose[role][row] = name
    return loose


def warn_of_loose_files(label: str, fields: Mapping[str, StoredField], loose: Sequence[str]) -> None:
    """`loose` names the fields that every row has in a loose file."""
    if not loose:
        return
    usual = [name for name, field in fields.items() if field.by_default]
    warn(
        f"{label} has {examples(loose)} beside the arrays, but under other names, as 1.txt is beside 1.latent.npy. "
        f"Only {examples(usual)} is read. If they belong to the same rows, set fields={[*usual, *loose]}, and "
        f"otherwise fields={usual}."
    )
