"""What a row of an HDF5 file is: a slice of its datasets, the whole file, or one of its groups.

A *record* is a file or a group, with the datasets below it as its fields. Its *depth* is the number of names in its
path, which is 0 for a file. Saved row orders depend on these rules.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from lightning_latents.errors import LatentsError, examples
from lightning_latents.formats.base import FileLayout, spread
from lightning_latents.formats.chosen import ChosenFiles
from lightning_latents.formats.hdf5 import datasets
from lightning_latents.formats.names import last_part, refuse_mixed_splits
from lightning_latents.storage.files.base import File
from lightning_latents.storage.files.location import natural_key

Records = dict[str, dict[str, str]]  # by a record's path: for each of its fields, the path of the dataset
_Shapes = Mapping[str, tuple[int, ...]]  # of a file's datasets, by path

_FEW = 8
_PROBED_FILES = 8
_SHORT_AXIS = 128  # Shards are longer.
_MOST_FIELDS_OF_GROUPS = 256
_SHARD_NAME = re.compile(r"(?<![a-z])(shard|part|chunk|rank)s?[-_. ]?[0-9]|[0-9][-_]of[-_][0-9]", re.IGNORECASE)


@dataclass(frozen=True)
class Reading:
    """How the files are read, and a warning if that is a guess."""

    layout: FileLayout
    depth: int = 0
    doubt: str | None = None


def find_records(paths: Sequence[str], depth: int) -> Records:
    """In natural order. A dataset that is itself a record has the field "". Beside groups, those do not count."""
    if not depth:
        return {"": {path: path for path in paths}}
    records: Records = {}
    for path in paths:
        names = path.split("/")
        if len(names) >= depth:
            records.setdefault("/".join(names[:depth]), {})["/".join(names[depth:])] = path
    keys = [key for key, fields in records.items() if "" not in fields] or records
    return {key: records[key] for key in sorted(keys, key=natural_key)}


def choose_reading(chosen: ChosenFiles, files: Sequence[File]) -> Reading:
    layout = chosen.source.layout
    if layout in ("stacked", "samples"):
        return Reading(layout)
    probes = [_shapes(files[0])]
    depth = _depth_of_groups(list(probes[0]))
    records = find_records(list(probes[0]), depth)
    if layout is None:
        probes += [_shapes(files[place]) for place in spread(len(files), _PROBED_FILES)[1:]]
        if not _are_rows(records, probes, depth):
            return _slices_or_files(chosen, probes)
        tops = {key.partition("/")[0] for key in records}
        way_out = (
            'Within one file, choose with where= and layout="groups", or with fields={"x": "train/x"} and '
            'layout="stacked".'
        )
        refuse_mixed_splits(files[0].label, sorted(tops), way_out)
    if len(_field_names(records)) > _MOST_FIELDS_OF_GROUPS:
        raise LatentsError(
            f"The groups of {files[0].label}, such as {examples(records, 3)}, hold too many different datasets to be "
            f"rows: {examples(_field_names(records), 3)}. Read it with a dataset of your own, as Source(dataset)."
        )
    return Reading("groups", depth)


def _shapes(file: File) -> _Shapes:
    with datasets.opened(file) as root:
        return {path: root[path].shape or () for path in datasets.dataset_paths(root)}


def _field_names(records: Records) -> list[str]:
    return list(dict.fromkeys(name for fields in records.values() for name in fields))


def _depth_of_groups(paths: Sequence[str]) -> int:
    """The depth at which the fewest names of rows and of fields spell all paths, as `demo_7` and `obs/image` do."""
    deepest = max((path.count("/") + 1 for path in paths), default=1)

    def name_count(depth: int) -> int:
        splits = [path.split("/") for path in paths]
        rows = {tuple(names[:depth]) for names in splits}
        return len(rows) + len({tuple(names[depth:]) for names in splits})

    depth = min(range(1, deepest + 1), key=name_count)
    # A few splits or classes can number their rows alike, as `train/7` and `val/7`.
    records = find_records(paths, depth)
    children = {name.partition("/")[0] for name in _field_names(records)}
    holds_rows = len(records) < _FEW and not _are_numbered(records) and _are_numbered(children)
    return depth + 1 if holds_rows else depth


def _are_numbered(names: Collection[str]) -> bool:
    return len(names) > 1 and all(re.search("[0-9]", name) for name in names)


def _are_rows(records: Records, probes: Sequence[_Shapes], depth: int) -> bool:
    """Whether groups are many or numbered, and alike. A few that every file has are parts of a row, as cameras are."""
    first = probes[0]
    are_numbered = _are_numbered(records)
    is_in_all_files = len(probes) > 1 and all(
        find_records(list(probe), depth).keys() == records.keys() for probe in probes
    )
    if len(records) < _FEW and (is_in_all_files or not are_numbered):
        return False
    if _field_names(records) == [""]:
        # `image/7` and `mask/7` are rather two fields of one row.
        are_distinct = len(set(map(last_part, records))) == len(records)
        return are_numbered and are_distinct and len({len(first[key]) for key in records}) == 1
    return 2 * sum(map(len, records.values())) > len(records) * len(_field_names(records)) + 1


def _slices_or_files(chosen: ChosenFiles, probes: Sequence[_Shapes]) -> Reading:
    names = chosen.names
    if len(names) == 1 or all(_SHARD_NAME.search(last_part(name)) for name in names):
        return Reading("stacked")
    all_lengths = [{shape[0] for shape in shapes.values() if shape} for shapes in probes]
    if any(len(lengths) != 1 for lengths in all_lengths):
        return Reading("samples")
    *lengths, last = (min(lengths) for lengths in all_lengths)
    are_shards = len(set(lengths)) == 1 and lengths[0] >= max(last, _SHORT_AXIS + 1) and len(lengths) > 1
    name, shape = max(probes[0].items(), key=lambda item: len(item[1]))
    doubt = (
        f"{chosen.location.label} is read as {'stacked arrays' if are_shards else 'a row per file'}, which is a guess. "
        f'{name!r} in {names[0]!r} has the shape {shape}. In its Source, set layout="stacked" for rows of shape '
        f'{shape[1:]}, or layout="samples" for {len(names):,} rows, one for each file.'
    )
    return Reading("stacked" if are_shards else "samples", doubt=doubt)
