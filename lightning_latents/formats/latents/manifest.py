"""The stored form of our own format, shared by its reader and its writer. `docs/writing.md` specifies it.

Every later release must open what this one wrote. A change of meaning needs a new `VERSION`; a new key does not.
"""

import json
import math
import re
from bisect import bisect_left
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from lightning_latents.dtypes import ITEM_SIZES
from lightning_latents.errors import LatentsError

FORMAT = "lightning-latents"
VERSION = 2  # the newest. A dataset gets the oldest version that can describe it.
MANIFEST = "latents-manifest.json"
UNFINISHED = "latents-unfinished.json"
SHARD_SUFFIX = ".latents.safetensors"
_OWN_ENDINGS = (SHARD_SUFFIX, f"/{MANIFEST}", f"/{UNFINISHED}")
# An uneven field has two more tensors, named by these suffixes.
OFFSETS = ":offsets"
SHAPES = ":shapes"

SAFETENSORS_DTYPES = {
    "bool": "BOOL",
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    "bfloat16": "BF16",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2": "F8_E5M2",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "complex64": "C64",
}

# Sums of such counts stay far within int64.
_LARGEST_COUNT = 2**50
# safetensors' own limit.
_LARGEST_HEADER = 100_000_000
_MOST_AXES = 32


@dataclass(frozen=True)
class FieldSpec:
    """The type of a field, as the manifest records it.

    `shape` is a row's, and an uneven array has None for every axis. Other kinds have no shape, and are stored
    as bytes. Of those, a list of "arrays" has their `dtype` and their number of `axes`.
    """

    kind: Literal["array", "arrays", "text", "bytes", "json"]
    dtype: str | None = None
    shape: tuple[int | None, ...] | None = None
    axes: int = 0

    @property
    def fixed_shape(self) -> tuple[int, ...] | None:
        if self.shape is None or None in self.shape:
            return None
        return tuple(size or 0 for size in self.shape)

    @property
    def tensor_dtype(self) -> str:
        return str(self.dtype) if self.kind == "array" else "uint8"

    @property
    def item_size(self) -> int:
        return ITEM_SIZES[self.tensor_dtype]

    def __str__(self) -> str:
        if self.kind == "arrays":
            return f"lists of {self.axes}-dimensional {self.dtype}"
        if self.shape is None:
            return self.kind
        if self.fixed_shape is None:
            return f"uneven {len(self.shape)}-dimensional {self.dtype}"
        return f"{self.dtype} of shape {self.shape}"


Fields = Mapping[str, FieldSpec]


@dataclass(frozen=True)
class Shard:
    """One shard's entry in the manifest."""

    file: str
    first_row: int  # its place in the input, where skipped rows count too
    rows: int
    size: int
    sha256: str
    tag: str  # a digest of a sample of the data, repeated in the header: it tells shards of one layout apart
    data_start: int
    tensors: Mapping[str, tuple[int, int]]  # byte ranges, counted from `data_start`


@dataclass(frozen=True)
class Manifest:
    """The description of a finished dataset."""

    fields: Fields
    provenance: Mapping[str, Any]
    shards: tuple[Shard, ...]
    skipped: Mapping[int, str]  # the place in the input of each row that was left out, and the reason

    @property
    def rows(self) -> int:
        return sum(shard.rows for shard in self.shards)

    @property
    def inputs(self) -> int:
        return self.rows + len(self.skipped)

    def to_bytes(self) -> bytes:
        """The part that people read is indented, and each shard and skipped row has one line."""
        is_version_1 = not self.skipped and all(field.kind != "arrays" for field in self.fields.values())
        head = {
            "format": FORMAT,
            "version": 1 if is_version_1 else 2,
            "rows": self.rows,
            "provenance": self.provenance,
            "fields": fields_to_json(self.fields),
        }
        parts = [json.dumps(head, indent=2).removesuffix("\n}"), _listed("shards", map(vars, self.shards))]
        if not is_version_1:
            parts.append(_listed("skipped", skipped_to_json(self.skipped)))
        return (",\n".join(parts) + "\n}\n").encode()


def _listed(key: str, entries: Iterable[object]) -> str:
    lines = ",".join(f"\n    {json.dumps(entry)}" for entry in entries)
    return f'  "{key}": [{lines}\n  ]'


def skipped_to_json(skipped: Mapping[int, str]) -> list[dict[str, Any]]:
    return [{"input": row, "reason": skipped[row]} for row in sorted(skipped)]


def fields_to_json(fields: Fields) -> list[dict[str, Any]]:
    entries = []
    for name, field in fields.items():
        entry: dict[str, Any] = {"name": name, "kind": field.kind}
        if field.shape is not None:
            entry |= {"dtype": field.dtype, "shape": list(field.shape)}
        elif field.kind == "arrays":
            entry |= {"dtype": field.dtype, "axes": field.axes}
        entries.append(entry)
    return entries


def tensor_types(fields: Fields, rows: int) -> dict[str, tuple[str, tuple[int, ...] | None]]:
    """The dtype and shape of each tensor of a shard. None stands for a vector of any length."""
    types: dict[str, tuple[str, tuple[int, ...] | None]] = {}
    for name, field in fields.items():
        fixed = field.fixed_shape
        types[name] = (field.tensor_dtype, None if fixed is None else (rows, *fixed))
        if fixed is None:
            types[name + OFFSETS] = ("int64", (rows + 1,))
            if field.shape is not None:
                types[name + SHAPES] = ("int64", (rows, len(field.shape)))
    return types


def shard_header(
    fields: Fields, first_row: int, rows: int, tag: str, tensors: Mapping[str, tuple[int, int]]
) -> dict[str, Any]:
    """The safetensors header of a shard. The manifest implies all of it, so each checks the other."""
    header: dict[str, Any] = {
        "__metadata__": {"first_row": str(first_row), "tag": tag, "fields": json.dumps(fields_to_json(fields))}
    }
    for name, (dtype, shape) in tensor_types(fields, rows).items():
        start, stop = tensors[name]
        header[name] = {
            "dtype": SAFETENSORS_DTYPES[dtype],
            "shape": [(stop - start) // ITEM_SIZES[dtype]] if shape is None else list(shape),
            "data_offsets": [start, stop],
        }
    return header


def parse_manifest(content: bytes, label: str) -> Manifest:
    try:
        stored = json.loads(content)
        _require(stored["format"] == FORMAT, f"its format is not {FORMAT!r}")
        version = _count(stored["version"])
        if version > VERSION:
            raise LatentsError(
                f"{label} has format version {version}, but this release reads versions up to {VERSION}. "
                "Upgrade lightning-latents."
            )
        _require(version > 0, "its version is 0")
        _require(isinstance(stored["provenance"], dict), "its provenance is not a mapping")
        _require(isinstance(stored["shards"], list), "its shards are not a list")
        fields = parse_fields(stored["fields"])
        shards = tuple(parse_shard(entry, fields) for entry in stored["shards"])
        _require(len({shard.file for shard in shards}) == len(shards), "it lists a file twice")
        skipped = parse_skipped(stored["skipped"]) if version > 1 else {}
        inputs = sorted(skipped)
        rows = 0
        for shard in shards:
            first_row = rows + bisect_left(inputs, shard.first_row + 1)
            _require(shard.first_row not in skipped, f"{shard.file!r} starts at a skipped row")
            _require(shard.first_row == first_row, f"{shard.file!r} starts at row {shard.first_row}, not {first_row}")
            rows = _count(rows + shard.rows)
        _require(max(inputs, default=-1) < rows + len(inputs), "it lists a skipped row beyond its end")
        _require(rows == _count(stored["rows"]), f"it counts {stored['rows']} rows, but its shards hold {rows}")
    except PARSE_ERRORS as error:
        problem = f"the key {error} is missing" if isinstance(error, KeyError) else str(error)
        raise LatentsError(f"{label} is damaged: {problem[:300]}. Restore it, or write the dataset again.") from error
    return Manifest(fields, stored["provenance"], shards, skipped)


# What `parse_fields` and `parse_shard` raise for JSON of another form.
PARSE_ERRORS = (ValueError, TypeError, KeyError, RecursionError)


def parse_fields(stored: Any) -> dict[str, FieldSpec]:
    fields = {}
    for entry in stored:
        name, kind = entry["name"], entry["kind"]
        _require(isinstance(name, str) and name not in fields, f"the field name {name!r} is invalid or repeated")
        _require(not is_reserved(name), f"the field name {name!r} is reserved")
        if kind in ("text", "bytes", "json"):
            fields[name] = FieldSpec(kind)
            continue
        _require(kind in ("array", "arrays"), f"field {name!r} has the kind {kind!r}")
        _require(entry["dtype"] in SAFETENSORS_DTYPES, f"field {name!r} has the dtype {entry['dtype']!r}")
        if kind == "arrays":
            _require(0 < _count(entry["axes"]) <= _MOST_AXES, f"field {name!r} has {entry['axes']} axes")
            fields[name] = FieldSpec(kind, entry["dtype"], axes=entry["axes"])
            continue
        shape = entry["shape"]
        _require(isinstance(shape, list) and len(shape) <= _MOST_AXES, f"field {name!r} has the shape {shape!r}")
        if any(size is not None for size in shape):
            _count(math.prod(max(_count(size), 1) for size in shape))
        fields[name] = FieldSpec(kind, entry["dtype"], tuple(shape))
    _require(bool(fields), "it has no fields")
    return fields


def parse_shard(entry: Any, fields: Fields) -> Shard:
    file, sha256, tag = entry["file"], entry["sha256"], entry["tag"]
    _require(isinstance(file, str) and file.isprintable() and "/" not in file, f"{file!r} is not a file name")
    _require(re.fullmatch("[0-9a-f]{64}", sha256) is not None, f"{file!r} has the checksum {sha256!r}")
    _require(isinstance(tag, str), f"{file!r} has the tag {tag!r}")
    first_row, rows, size, data_start = (_count(entry[key]) for key in ("first_row", "rows", "size", "data_start"))
    _require(8 < data_start <= _LARGEST_HEADER, f"the data of {file!r} starts at byte {data_start}")
    tensors = {}
    for name, (dtype, shape) in tensor_types(fields, rows).items():
        start, stop = map(_count, entry["tensors"][name])
        needed = max(stop - start, 0) if shape is None else math.prod(shape) * ITEM_SIZES[dtype]
        if stop - start != needed or data_start + stop > size:
            raise ValueError(f"{name!r} needs {needed} bytes of the {size} in {file!r}, not bytes {start} to {stop}")
        tensors[name] = (start, stop)
    return Shard(file, first_row, rows, size, sha256, tag, data_start, tensors)


def parse_skipped(stored: Any) -> dict[int, str]:
    skipped = {_count(entry["input"]): str(entry["reason"]) for entry in stored}
    _require(len(skipped) == len(stored), "it lists a skipped row twice")
    return skipped


def is_own_file(name: str) -> bool:
    """Whether a file belongs to a dataset in this format, finished or not."""
    return name.endswith(_OWN_ENDINGS) or name in (MANIFEST, UNFINISHED)


def is_reserved(name: str) -> bool:
    """Whether a field of this name could collide with another entry of a shard's header."""
    return name == "__metadata__" or name.endswith((OFFSETS, SHAPES))


def _count(value: object) -> int:
    if type(value) is not int or not 0 <= value <= _LARGEST_COUNT:
        raise ValueError(f"{value!r} is not a valid count")
    return value


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise ValueError(problem)
