"""Folders of known rows, saved in the many ways that people save them."""

import hashlib
import re
from dataclasses import dataclass

import numpy as np

from tests.formats.arrays_support import write

WORDS = [letter + rest for letter in "abcdefg" for rest in ("at", "og", "un")]

# Each gives the name of file `i` of `count`, without its extension.
NAMINGS = {
    "numbers": lambda i, count: f"{i}",
    "a series": lambda i, count: f"emb_{i:04}",
    "batches": lambda i, count: f"batch_{i}",
    "chunks of clips": lambda i, count: f"clip{i // 2}_chunk{i % 2}",
    "parts": lambda i, count: f"part-{i:05}",
    "images of shards": lambda i, count: f"shard{i // 4}_img{i % 4}",
    "a folder for each rank": lambda i, count: f"rank_{i}/latents",
    "steps of ranks": lambda i, count: f"rank{i % 2}/{i // 2}",
    "a folder for each file": lambda i, count: f"{i:03}/latent",
    "classes": lambda i, count: f"{WORDS[i % 3]}/{i // 3}",
    "classes numbered through": lambda i, count: f"{WORDS[i % 2]}/img_{i}",
    "words": lambda i, count: WORDS[i],
    "hashes": lambda i, count: hashlib.sha256(bytes([i])).hexdigest()[:10],
}
SHARD_NAMINGS = {
    "shards": lambda i, count: f"shard_{i}",
    "counted shards": lambda i, count: f"data-{i:05}-of-{count:05}",
}
ROW_SHAPES = [(6,), (200,), (7, 5), (140, 3), (4, 8, 8), (2, 3, 4, 4)]
OTHER_FIELDS = [((), "int64"), ((4,), "int64"), ((7, 2), "float32"), ((4, 8, 8), "float32")]


@dataclass(frozen=True)
class Plan:
    """A folder to write. Each value of a row is the row's number."""

    layout: str
    stems: list[str]
    extension: str
    fields: dict[str, tuple[tuple[int, ...], str]]  # each one's row shape and dtype
    bare_name: str | None  # how a file of one bare array is named, or None if a file holds all fields by name
    rows_in_files: list[int]
    is_ragged: bool  # the last axis of `x` differs between files

    def needs_other_names(self):
        """Whether bare arrays are named so that no `layout` alone can put them together."""
        if self.bare_name is None:
            return False
        if self.layout == "stacked":
            return len({re.sub("[0-9]+", "#", stem) for stem in self.stems}) > 1
        return self.bare_name not in ("{stem}", "{stem}.{field}")

    def rows(self):
        """For each row, its number and the shapes of its fields."""
        files = np.repeat(np.arange(len(self.stems)), self.rows_in_files).tolist()
        return [(row, sorted(self._shape(field, file) for field in self.fields)) for row, file in enumerate(files)]

    def write(self, folder):
        first = 0
        for file, (stem, count) in enumerate(zip(self.stems, self.rows_in_files, strict=True)):
            arrays = {field: self._array(field, file, range(first, first + count)) for field in self.fields}
            first += count
            if self.bare_name is None:
                write(folder, {f"{stem}.{self.extension}": arrays})
                continue
            for field, array in arrays.items():
                write(folder, {f"{self.bare_name.format(stem=stem, field=field)}.{self.extension}": array})
        return folder

    def _shape(self, field, file):
        shape = self.fields[field][0]
        if self.is_ragged and field == "x":
            return (*shape[:-1], shape[-1] + file % 3)
        return shape

    def _array(self, field, file, rows):
        stacked = np.array([np.full(self._shape(field, file), row, self.fields[field][1]) for row in rows])
        return stacked if self.layout == "stacked" else stacked[0, ...]


def random_plan(seed):
    rng = np.random.default_rng(seed)

    def pick(options):
        options = list(options)
        return options[rng.integers(len(options))]

    layout = pick(["stacked", "samples"])
    count = pick([2, 3, 4, 7, 8, 9, 16, 17, 21])
    fields = {"x": (pick(ROW_SHAPES), "float32")}
    if rng.random() < 0.4:
        fields["y"] = pick(OTHER_FIELDS)

    rows_in_files = [1] * count
    namings = NAMINGS
    if layout == "stacked":
        namings = NAMINGS | SHARD_NAMINGS
        full = pick([2, 4, 7, 130])
        uneven = rng.integers(1, full + 1, count).tolist()
        rows_in_files = pick([[full] * count, [full] * (count - 1) + [full // 2], [full, *uneven[1:]]])
    naming = pick(namings.values())

    extension = pick(["npy", "npy", "npz", "safetensors", "pt"])
    bare_name = None
    if extension == "npy" or (extension == "pt" and rng.random() < 0.5):
        bare_name = "{stem}" if len(fields) == 1 else pick(["{stem}.{field}", "{field}/{stem}", "{stem}_{field}"])
    stems = [naming(file, count) for file in range(count)]
    return Plan(layout, stems, extension, fields, bare_name, rows_in_files, is_ragged=rng.random() < 0.2)
