"""What file names tell: the format, the stem, and the split."""

import re
from collections.abc import Sequence

from lightning_latents.errors import LatentsError, examples
from lightning_latents.formats.registry import FILE_FORMATS
from lightning_latents.storage.files.base import is_hidden

NUMBER = re.compile(r"([0-9]+)")
OWN_SOURCES = (
    "To train on the rows of all, give each set as a source of its own, and their fields the same names with fields=."
)

_FORMATS = {extension: format for format, entry in FILE_FORMATS.items() for extension in entry.extensions}
_SPLIT_START = re.compile("train|val|eval|test|dev")  # Far quicker to search for, and most folders have none.
_SPLIT = re.compile(rf"(?<![a-z])({_SPLIT_START.pattern})(?:ing|id|idation)?(?![a-z])")


def split_name(name: str) -> tuple[str, str]:
    """The name without its extension, and the extension in lower case."""
    stem, _, extension = name.rpartition(".")
    if not stem or "/" in extension:
        return name, ""
    extension = extension.lower()
    if "." in stem:
        inner_stem, _, inner_extension = stem.rpartition(".")
        double_extension = f"{inner_extension.lower()}.{extension}"
        if double_extension in _FORMATS:
            return inner_stem, double_extension
    return stem, extension


def format_of_extension(extension: str) -> str | None:
    return _FORMATS.get(extension)


def format_of(name: str) -> str | None:
    return _FORMATS.get(split_name(name)[1])


def is_series(names: Sequence[str]) -> bool:
    """Whether files of one format are data, and not a file or two of statistics."""
    return len(names) > 2 or any(character.isdigit() for name in names for character in split_name(name)[0])


def pattern_of(name: str) -> str:
    """What the files of one series share: the name without its extension, and with "#" for each number."""
    return NUMBER.sub("#", split_name(name)[0])


def patterns_of(stems: Sequence[str]) -> list[str]:
    """`pattern_of` for many names that have lost their extensions, in one pass."""
    return NUMBER.sub("#", "\0".join(stems)).split("\0") if stems else []


def stem_of(path: str) -> str:
    """Of a file, without its folders."""
    return split_name(last_part(path))[0]


def last_part(path: str) -> str:
    return path.rstrip("/").rpartition("/")[2]


def is_hidden_member(name: str) -> bool:
    may_be_hidden = name.startswith((".", "__")) or "/." in name  # Far quicker, and an archive can have millions.
    return may_be_hidden and any(map(is_hidden, name.split("/")))


def refuse_mixed_splits(label: str, names: Sequence[str], way_out: str) -> None:
    """Training on a folder's validation rows would go unnoticed."""
    if len(set(_SPLIT_START.findall(" ".join(names).lower()))) < 2:
        return
    splits: dict[str, str] = {}
    for name in names:
        match = _SPLIT.search(name.lower())
        if match:
            splits.setdefault(match[1], name)
    if len(splits) > 1:
        raise LatentsError(
            f"{label} holds {examples(splits.values())}, which look like different splits. "
            f"Give one of them as the path, or choose with a glob. {way_out}"
        )
