"""The formats, one entry each. `detect.py` knows them only through this list.

An entry names its functions as "module:function", below this package. They are imported when they are first needed,
since some take pyarrow or torch with them. That also lets every format import this module.
"""

import pkgutil
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, replace
from functools import cache
from typing import Any

from lightning_latents.formats.base import FileLayout


@dataclass(frozen=True)
class FileFormat:
    """A format whose files are picked out of a folder by their extension."""

    opener: str  # ChosenFiles -> Table
    extensions: tuple[str, ...]
    _: KW_ONLY
    layouts: tuple[FileLayout, ...] = ("stacked",)
    spare_extensions: tuple[str, ...] = ()  # of files that are taken where none has one of `extensions`
    magic: bytes | None = None  # the first bytes, by which a file with another extension is known
    is_zip: bool = False  # a file is a zip archive, which can hold a CRC for each member
    # An archive of any files, which is read in this other format if it holds nothing but a few arrays.
    as_arrays: str | None = None
    gives_way: bool = False  # in a folder with files of another format, those are the data


@dataclass(frozen=True)
class ArrayFormat(FileFormat):
    """A format of named arrays. One of its files can be a shard, a row, or a member of an archive."""

    reader: str  # (Blob, allow_pickle) -> the file's `StoredArray`s by name; a lone one that it does not name is ""
    _: KW_ONLY
    layouts: tuple[FileLayout, ...] = ("stacked", "samples")
    has_one_array: bool = False  # a file holds one array, and gives it no name
    is_local_only: bool = False  # its reader needs a file on a disk
    has_one_header: bool = False  # a file's first bytes say where all of its arrays lie
    has_scattered_headers: bool = False  # each array has its own, so listing them takes many small reads
    # Blob -> a function from an array's name to its `Comparison`. Without it, a zip's CRCs are compared all at once.
    array_checksums: str | None = None


@dataclass(frozen=True)
class PathFormat:
    """A format that knows which files are its own, as from an index."""

    opener: str  # (Location, Source) -> Table
    finder: str  # Location -> the name of the format that lies there, or None. Formats can share a finder.
    guard: str | None = None  # (Location, all of its files) -> None. It refuses the parent folder of datasets.
    keyed_opener: str | None = None  # (Location, a join's key or None) -> Table, where the key changes how it is read
    extensions: tuple[str, ...] = ()  # of files that are in this format only where the path names them


_ARRAYS = "arrays.opener:open_arrays"
_TEXT = PathFormat("tables.opener:open_text", "tables.opener:find_text", keyed_opener="tables.opener:open_keyed_text")

# (Location, Source) -> the table that `Table.remember` left a note of, or None. They are asked before any format.
REOPENERS = ("samples.folders.table:reopen",)
# (Source, a function that chooses its files, one that opens them) -> the table, or None. It is asked before those.
GLOB_OPENER = "samples.folders.glob_listing:open_large_glob"

# The keys are the values of `Source(format=)` and of `Table.format`. Finders are asked in this order.
FORMATS: dict[str, FileFormat | PathFormat] = {
    "latents": PathFormat("latents.opener:open_manifest", "latents.finder:find", "latents.finder:refuse_parent"),
    "mds": PathFormat("mds:open_mds", "indexed:indexed_format", "indexed:refuse_parent"),
    "litdata": PathFormat("litdata:open_litdata", "indexed:indexed_format", "indexed:refuse_parent"),
    "npy": ArrayFormat(
        _ARRAYS, ("npy",), "arrays.parsers.npy:read_arrays", magic=b"\x93NUMPY", has_one_array=True, has_one_header=True
    ),
    "npz": ArrayFormat(
        _ARRAYS,
        ("npz",),
        "arrays.parsers.npz:read_arrays",
        is_zip=True,
        has_scattered_headers=True,
        array_checksums="arrays.parsers.npz:array_checksums",
    ),
    "safetensors": ArrayFormat(
        _ARRAYS, ("safetensors", "sft"), "arrays.parsers.safetensors:read_arrays", has_one_header=True
    ),
    "pt": ArrayFormat(
        _ARRAYS, ("pt", "pth"), "arrays.parsers.torch_files:read_arrays", is_zip=True, is_local_only=True
    ),
    "zip": FileFormat(
        "arrays.opener:open_zips", ("zip",), layouts=("stacked", "samples"), is_zip=True, as_arrays="npz"
    ),
    "tar": FileFormat("samples.opener:open_archives", ("tar", "tgz", "tar.gz"), layouts=("samples",)),
    "parquet": FileFormat("tables.opener:open_columnar", ("parquet", "pq"), magic=b"PAR1"),
    "arrow": FileFormat("tables.opener:open_columnar", ("arrow", "feather"), magic=b"ARROW1"),
    "tokens": FileFormat("tokens.open:open_tokens", ("bin",), spare_extensions=("ds", "npy")),
    "megatron": FileFormat("tokens.open:open_tokens", (), spare_extensions=("bin",)),
    "raw": FileFormat("arrays.headerless:open_headerless", (), spare_extensions=("bin", "raw", "dat", "npy")),
    "hdf5": FileFormat(
        "hdf5.table:open_hdf5",
        ("h5", "hdf5"),
        layouts=("stacked", "samples", "groups"),
        magic=b"\x89HDF\r\n\x1a\n",
        gives_way=True,
    ),
    "csv": replace(_TEXT, extensions=("csv", "tsv")),
    "jsonl": replace(_TEXT, extensions=("jsonl", "ndjson")),
}

FILE_FORMATS = {name: entry for name, entry in FORMATS.items() if isinstance(entry, FileFormat)}
PATH_FORMATS = {name: entry for name, entry in FORMATS.items() if isinstance(entry, PathFormat)}
ARRAY_FORMATS = {name: entry for name, entry in FORMATS.items() if isinstance(entry, ArrayFormat)}
PATH_EXTENSIONS = {extension: name for name, entry in PATH_FORMATS.items() for extension in entry.extensions}
ZIP_FORMATS = {name for name, entry in FILE_FORMATS.items() if entry.is_zip}


@cache
def load(function: str) -> Callable[..., Any]:
    """The function that an entry names."""
    loaded: Callable[..., Any] = pkgutil.resolve_name(f"{__package__}.{function}")
    return loaded
