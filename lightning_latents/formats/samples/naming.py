"""Group file names into rows. The row order, and so every checkpoint, depends on these rules."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from lightning_latents.errors import LatentsError, examples
from lightning_latents.formats.arrays.blobs import MOST_FIELDS
from lightning_latents.formats.names import is_hidden_member, last_part, split_name
from lightning_latents.formats.samples.values import extension_of, is_array_extension
from lightning_latents.storage.files.location import natural_key

LABELS_FILE = "dataset.json"

DOTS_IN_TARS = (
    "In a tar, a row's key ends at the first dot of a file's name. If the dots are part of the rows' names, unpack it "
    'and give the folder with layout="samples", or write it again with "_" in their place.'
)

_MOST_PREFIXES = 64
_PREFIX = re.compile(r"[A-Za-z][\w.-]*|")


@dataclass(frozen=True)
class NamedRows:
    """`roles` maps what follows the key in a name, such as "npy" or "latent.npy", to each row's file or None."""

    keys: list[str]
    roles: dict[str, list[str | None]]


def as_key(stem: str) -> str:
    """Valid text, with accents spelt one way: macOS takes them apart, which would change the order."""
    if stem.isascii():
        return stem
    return unicodedata.normalize("NFC", stem.encode(errors="backslashreplace").decode())


def in_natural_order(names: Iterable[str]) -> list[str]:
    return sorted(names, key=lambda name: natural_key(as_key(split_name(name)[0])))


def group_rows(label: str, names: Iterable[str], main: Collection[str] = (), *, webdataset: bool = False) -> NamedRows:
    """A row for each key with a file of arrays (with an extension in `main`, if given), in the order of `names`.

    In a WebDataset every key is a row, and a key ends at the first dot of the file's name.
    """
    parts = [(name, *split_name(name)) for name in names if not is_hidden_member(name)]
    if webdataset or has_prefixes([stem for _, stem, extension in parts if is_array_extension(extension)]):
        parts = [(name, *split_at_first_dot(stem, extension)) for name, stem, extension in parts]
    parts = [(name, stem, role) for name, stem, role in parts if role and last_part(name) != LABELS_FILE]

    def makes_row(role: str) -> bool:
        extension = extension_of(role)
        return webdataset or (extension in main if main else is_array_extension(extension))

    leading = set(filter(makes_row, {role for _, _, role in parts}))
    keys = dict.fromkeys(as_key(stem) for _, stem, role in parts if role in leading)
    places = {key: place for place, key in enumerate(keys)}
    parts = [(name, stem, role) for name, stem, role in parts if as_key(stem) in places]
    counts = Counter(role for _, _, role in parts)
    if webdataset:
        _refuse_dots_in_keys(label, counts, len(places))
    if len(counts) > MOST_FIELDS or len(counts) * len(places) > _MOST_PREFIXES * len(parts):
        raise LatentsError(
            f"The names in {label} end in {len(counts):,} different ways ({examples(counts)}), so they do not form "
            "rows with the same fields. "
            + (DOTS_IN_TARS if webdataset else "A row's files share their name up to the first dot: rename them.")
        )
    roles: dict[str, list[str | None]] = {role: [None] * len(places) for role in sorted(counts)}
    for name, stem, role in parts:
        place = places[as_key(stem)]
        if roles[role][place] is not None:
            raise LatentsError(f"{roles[role][place]!r} and {name!r} in {label} name the same row. Remove one.")
        roles[role][place] = name
    return NamedRows(list(places), roles)


def _refuse_dots_in_keys(label: str, counts: Counter[str], rows: int) -> None:
    """Names like `img.001.npy` or `photo_1.2345.npy` would give each file a field of its own. `counts` is by role."""
    unique = [role for role, count in counts.items() if count == 1 and "." in role and role[0].isdigit()]
    has_common_field = rows > 1 and rows in counts.values()
    if len(unique) > 2 and 2 * len(unique) > len(counts) and not has_common_field:
        raise LatentsError(
            f"The {counts.total():,} files of {label} would be {rows:,} rows with {len(counts):,} different fields, "
            f"such as {examples(unique, 3)}. {DOTS_IN_TARS}"
        )


def split_at_first_dot(stem: str, extension: str) -> tuple[str, str]:
    """The key and the role that a WebDataset would give a file."""
    dot = stem.find(".", stem.rfind("/") + 1)
    return (stem, extension) if dot < 0 else (stem[:dot], f"{stem[dot + 1 :]}.{extension}")


def has_prefixes(stems: list[str]) -> bool:
    """Whether `1.latent.npy` and `1.text.npy` are one row. `a.JPEG.npz` and `b.png.npz` are two rows."""
    if not any("." in stem for stem in stems):
        return False
    pairs = [split_at_first_dot(stem, "") for stem in set(stems)]
    prefixes = {prefix for _, prefix in pairs}
    is_shared = 3 * len({key for key, _ in pairs}) <= 2 * len(pairs)
    return is_shared and len(prefixes) <= _MOST_PREFIXES and all(map(_PREFIX.fullmatch, prefixes))
