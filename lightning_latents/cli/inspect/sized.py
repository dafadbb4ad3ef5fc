"""Caches that put each row's size into its names, as `cat_1024x0768_vae.npz` with the array `latents_96x128`."""

import os
import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from lightning_latents.cli.output import held_warnings
from lightning_latents.config import Join, Source
from lightning_latents.errors import LatentsError, examples
from lightning_latents.formats.detect import open_table
from lightning_latents.formats.names import format_of, refuse_mixed_splits
from lightning_latents.formats.registry import ARRAY_FORMATS
from lightning_latents.storage.files.location import find_location

_SIZE = r"_\d+x\d+"
_FRAMES = r"(?:_\d{3,}(?:-\d+)+)?"  # of a clip that is cut from a video
_SIZED_FILE = re.compile(rf".+{_SIZE}(?P<ending>(_[A-Za-z][A-Za-z0-9]*)?\.\w+)")
_SIZED_ARRAY = re.compile(rf"(?P<stem>[^*?\[]+?){_SIZE}.*")


@dataclass(frozen=True)
class SizedCache:
    """A way to read such a cache. It opens only if `globs` are among its fields."""

    source: Source
    globs: dict[str, str]  # by the name in the batch
    notes: list[str]


def find_sized_cache(source: Source, has_failed: bool) -> SizedCache | None:
    """None if no name needs a glob or a pattern. Unless the source `has_failed` to open, its files must show sizes."""
    if source.fields or source.join or source.layout == "stacked" or source.block_size:
        return None
    try:
        with held_warnings():
            chosen, notes = _choose_files(source)
            if chosen is None and not has_failed:
                return None
            chosen = chosen or replace(source, layout="samples")
            globs = _globs(chosen)
    except LatentsError:
        return None
    if globs:
        notes.append(f"Globs read the arrays whose names hold their sizes: {examples(globs)}.")
    return SizedCache(chosen, globs, notes) if globs or chosen.join else None


def _choose_files(source: Source) -> tuple[Source | None, list[str]]:
    """The largest series of files with sizes in their names, joined with the files that share their stems."""
    location = find_location(source)
    if location.folder.is_remote:
        return None, []
    names = sorted(name for name in location.names or location.folder.walk() if format_of(name) in ARRAY_FORMATS)
    refuse_mixed_splits(location.label, sorted(set(map(os.path.dirname, names))), "")
    endings = Counter(match["ending"] for match in map(_SIZED_FILE.fullmatch, names) if match)
    if not endings or endings.most_common(1)[0][1] < 2:
        return None, []
    ending = endings.most_common(1)[0][0]
    if location.names is not None or endings[ending] == len(names):
        return replace(source, layout="samples"), []

    folder = os.path.join(str(source.path), "**/" if any("/" in name for name in names) else "")
    chosen = replace(source, path=f"{folder}*[0-9]{ending}", layout="samples")
    notes = [f"The files that end in a size and {ending!r} are the rows."]
    label = ending.partition(".")[0]
    for frames in ("", _FRAMES):
        pattern = f"(.+?){frames}{_SIZE}{label}$"
        matches = (re.search(pattern, os.path.splitext(name)[0]) for name in names if name.endswith(ending))
        twin = _ending_of_twins([match[1] for match in matches if match], set(names), label)
        if twin:
            join = Join(f"{folder}*{twin}", key_pattern=f"(.+){re.escape(os.path.splitext(twin)[0])}$")
            notes.append(f"Each has a file of its stem that ends in {twin!r}, which is joined.")
            return replace(chosen, key_pattern=pattern, join=join), notes
    return chosen, [*notes, "The other files are left out, since no series of them has one for each row."]


def _ending_of_twins(stems: Sequence[str], names: Collection[str], label: str) -> str | None:
    """What follows each stem in the name of another file. One that repeats the rows' label is preferred."""
    first = stems[0]
    endings = [name.removeprefix(first) for name in names if name.startswith(first) and not _SIZED_FILE.fullmatch(name)]
    shared = [ending for ending in endings if all(stem + ending in names for stem in stems)]
    return min(shared, key=lambda ending: (not ending.startswith(f"{label}_"), ending), default=None)


def _globs(source: Source) -> dict[str, str]:
    table = open_table(replace(source, fields=["_key"]))
    stems = [match["stem"] for match in map(_SIZED_ARRAY.fullmatch, table.fields) if match]
    return {stem: f"{stem}_[0-9]*" for stem in stems if stem not in table.fields}
