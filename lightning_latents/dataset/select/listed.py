"""The rows that `rows`, `exclude` or `skip_rows` lists: indices, a mask or keys, given directly or in a file."""

import hashlib
import json
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any, cast

import numpy as np

from lightning_latents.arrays import Ints
from lightning_latents.config import Join, Source
from lightning_latents.dataset.join.names import ROW
from lightning_latents.dataset.select.entries import Entries
from lightning_latents.dataset.views import identity, main_table
from lightning_latents.errors import LatentsError, examples, warn
from lightning_latents.formats.arrays.parsers import npy
from lightning_latents.formats.base import Table
from lightning_latents.formats.tables.opener import is_columnar
from lightning_latents.formats.tables.text.saved_text import to_utf8
from lightning_latents.storage.files.base import File
from lightning_latents.storage.files.location import find_location

INDEX_HEADER = ROW
_LONG_LIST = 2**20  # bytes


def listed_rows(source: Source, argument: str, table: Table, warn: Callable[[str], None] = warn) -> Ints:
    """The rising rows of `source.rows`, `source.exclude` or `source.skip_rows`, as `argument` says."""
    given = getattr(source, argument)
    if isinstance(given, str | os.PathLike):
        file = _find_file(source, argument, given)
        entries = Entries(source, argument, table, f"{argument} ({file.label})", warn)
        rows = _from_file(entries, file, given)
    else:
        entries = Entries(source, argument, table, argument, warn)
        rows = _from_values(entries, given)
    if argument == "rows" and not len(rows):
        raise LatentsError(f"{entries.label} lists no row of {table.label}. Fill it in, or leave it out to keep all.")
    return rows


def listed_range(source: Source, table: Table) -> range:
    """The rising rows of `source.rows`, where that is a range."""
    assert isinstance(source.rows, range)
    return Entries(source, "rows", table, "rows", warn).from_range(source.rows)


def key_of_long_list(source: Source, argument: str, table: Table) -> str | None:
    """All that `listed_rows` depends on, for a file or an array that takes long to check. It is None for any other."""
    given = getattr(source, argument)
    if isinstance(given, np.ndarray) and given.dtype.kind in "biu" and given.nbytes >= _LONG_LIST:
        digest = hashlib.sha256(np.ascontiguousarray(given).data).hexdigest()
        return f"{given.dtype.str} {given.shape} {digest} {table.rows} {main_table(table).rows}"
    file = _find_file(source, argument, given) if isinstance(given, str | os.PathLike) else None
    if file is None or file.size < _LONG_LIST:
        return None
    from lightning_latents.dataset.join.keys import digest_of_names  # It imports pyarrow, which takes a while.

    # Asking a folder of files for its identity looks at every file, and a list goes by their names.
    stored = digest_of_names(main_table(table)) or identity(main_table(table), list(main_table(table).fields))
    join_keys = [join.key for join in cast(Sequence[Join], source.join or ())]
    return ascii((file.label, file.identity, table.label, table.rows, list(table.fields), join_keys, stored))


def _find_file(source: Source, argument: str, path: str | os.PathLike[str]) -> File:
    location = find_location(replace(source, path=path))
    if location.names is None or len(location.names) > 1:
        location.folder.raise_refusal()
        raise LatentsError(f"{argument}={os.fspath(path)!r} must name one file, such as a .txt, .csv, .json or .npy.")
    return location.folder.file(location.names[0])


def _from_file(entries: Entries, file: File, path: str | os.PathLike[str]) -> Ints:
    suffix = file.label.rpartition(".")[2].lower()
    if suffix == "npy":
        return _from_values(entries, _load_npy(file, entries.label))
    if suffix == "json":
        return _from_values(entries, _load_json(file, entries.label))
    from lightning_latents.dataset.select import listed_text  # It imports pyarrow, which takes a while.

    if is_columnar(file.label):
        return listed_text.from_stored_table(entries, path)
    data = to_utf8(file.read(0, file.size), file.label)
    if suffix in ("csv", "tsv"):
        return listed_text.from_delimited(entries, data, file.label)
    return listed_text.from_lines(entries, data)


def _load_npy(file: File, label: str) -> np.ndarray[Any, Any]:
    header = npy.read_header(file)
    if header.stored.hasobject:
        raise LatentsError(
            f"{label} is an array of objects, which is a pickle, and a list of rows is never unpickled. "
            "Save it with astype(int), astype(bool) or astype(str)."
        )
    return npy.load(file, header)


def _load_json(file: File, label: str) -> Any:
    try:
        return json.loads(to_utf8(file.read(0, file.size), file.label))
    except (ValueError, RecursionError) as error:
        raise LatentsError(f"{label} is not valid JSON: {error}. Correct it.") from error


def _from_values(entries: Entries, given: Any) -> Ints:
    if isinstance(given, range):
        rising = entries.from_range(given)
        return np.arange(rising.start, rising.stop, rising.step) if len(rising) > 1 else np.array(rising, np.int64)
    if hasattr(given, "__array__"):
        values = np.asarray(given)
        if values.shape[1:] == (1,):
            values = values[:, 0]
        if values.ndim == 1 and values.dtype == bool:
            return entries.from_mask(values)
        if values.ndim == 1 and values.dtype.kind in "iu":
            return entries.from_indices(values)
        given = (values.astype(str) if values.dtype.kind == "S" else values).tolist()
    if not isinstance(given, Sequence | set | frozenset) or isinstance(given, str | bytes):
        raise LatentsError(f"{entries.label} must be a list of indices, booleans or keys, not {given!r:.60}.")
    return _from_list(entries, list(given))


def _from_list(entries: Entries, given: list[Any]) -> Ints:
    kinds = set(map(_kind, set(map(type, given))))
    if kinds == {str}:
        return entries.from_keys(given)
    if kinds == {bool}:
        return entries.from_mask(np.array(given))
    if kinds == {float} and all(value.is_integer() for value in given):  # as `np.loadtxt` gives
        return entries.from_indices(np.array(list(map(int, given))))
    if kinds <= {int}:
        return entries.from_indices(np.array(given))
    wrong = [value for value in given if isinstance(value, float) and not value.is_integer()]
    one_of_each_type = {type(value): value for value in given}.values()
    raise LatentsError(
        f"{entries.label} must hold only whole numbers, only booleans or only keys, but has "
        f"{examples(wrong or one_of_each_type)}. "
        "In YAML, quote every key."
    )


def _kind(own_type: type) -> type:
    """Python's own type for one of NumPy's, or for a subclass."""
    if issubclass(own_type, bool | np.bool_):
        return bool
    if issubclass(own_type, Integral):
        return int
    return str if issubclass(own_type, str) else own_type
