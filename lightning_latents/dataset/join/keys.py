"""Read the keys of a table's rows, and match keys that different programs have spelt in different ways."""

import hashlib
import re
from collections.abc import Iterator
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lightning_latents.arrays import Ints
from lightning_latents.dataset.join.names import ROW
from lightning_latents.dataset.join.partitions import count_distinct, places_in
from lightning_latents.dataset.select.scan import read_scalars, scan
from lightning_latents.errors import LatentsError, examples
from lightning_latents.formats.base import StoredField, Table
from lightning_latents.formats.derived import split_bytes
from lightning_latents.order.selection import AllRows, ListedRows

_EXTENSION = r"\.[A-Za-z][A-Za-z0-9]{0,10}$"


def as_keys(values: pa.Array | pa.ChunkedArray) -> pa.Array:
    """One array of strings, with null for a blank."""
    text = values.cast(pa.large_string())
    if isinstance(text, pa.ChunkedArray):
        text = text.combine_chunks()
    is_blank = pc.equal(text, "")
    return pc.if_else(is_blank, None, text) if is_blank.true_count else text


def read_keys(table: Table, name: str | None, rows: Ints | None = None, *, allow_pickle: bool = False) -> pa.Array:
    """The keys of some rows, or of all: a field's values, the rows' numbers for `_row`, or their names for None."""
    if name is None:
        names = as_keys(table.keys())
        return names if rows is None else names.take(rows)
    if name == ROW and name not in table.fields:
        return as_keys(pa.array(np.arange(table.rows) if rows is None else rows))
    selection = AllRows(table.rows) if rows is None else ListedRows(rows)
    pieces = []
    for piece, located in scan(table, [name], selection):
        if table.fields[name].kind == "text":
            spans = located[name].spans
            with suppress(pa.ArrowInvalid):  # `read_scalars` says which row is not text
                terminated = split_bytes(spans.joined(), spans.sizes + 1)
                pieces.append(pc.binary_replace_slice(terminated, -1, 2**62, b"").cast(pa.large_string()))
                continue
        scalars = read_scalars(table, name, piece, located[name], allow_pickle)
        pieces.append(pa.array(scalars.values, mask=scalars.missing).cast(pa.large_string()))
    return as_keys(pa.chunked_array(pieces, pa.large_string()))


def digest_of_names(table: Table) -> str | None:
    """None if the rows have no names."""
    names = table.keys()
    if names is None:
        return None
    keys = as_keys(names)
    digest = hashlib.sha256(b"%d %d" % (keys.offset, len(keys)))  # a slice has the buffers of the whole
    for buffer in keys.buffers():
        digest.update(buffer or b"")
    return digest.hexdigest()


def cut_keys(keys: pa.Array, pattern: str | None, table: Table) -> pa.Array:
    """The first group of the pattern in the key of each row of a table."""
    if pattern is None:
        return keys
    search = re.compile(pattern).search
    parts = []
    for row, key in enumerate(keys.to_pylist()):
        match = key and search(key)
        if key and not (match and match[1]):
            raise LatentsError(
                f"key_pattern {pattern!r} finds nothing in {key!r}, the key of row {row} ({table.file_of(row)}). "
                "Correct the pattern, or choose the files with a glob."
            )
        parts.append(match and match[1])
    return pa.array(parts, pa.large_string())


def can_be_keys(field: StoredField) -> bool:
    """Whether a field holds text or one whole number in each row."""
    return field.kind == "text" or (field.shape == () and "int" in str(field.dtype))


def are_distinct(keys: pa.Array) -> bool:
    return count_distinct(keys) == len(keys)


def only_counts(index: pa.Array, rows: Ints | None = None) -> bool:
    """Whether a pandas index merely counts rows, from 0 or 1, and so tells nothing about them.

    The count may start again, as in tables that were put end to end. `rows` says which rows a part of it is from.
    """
    if index.null_count or not pc.all(pc.match_substring_regex(index, "^[0-9]{1,18}$")).as_py():
        return False
    numbers = index.cast(pa.int64()).to_numpy()
    goes_on = (np.diff(numbers) == 1) | (numbers[1:] == numbers[0])
    if rows is not None:
        goes_on |= np.diff(rows) != 1
    return bool(numbers[0] <= 1 and goes_on.all())


def show(keys: pa.Array) -> str:
    """The first few, for a message."""
    return examples(keys[:4].to_pylist(), 3)


def find_keys(wanted: pa.Array, known: pa.Array) -> Ints:
    """The place of each wanted key among the known ones, or -1.

    One side may add a file extension or leading folders, or lose leading zeros. The plainest spelling that matches
    the most is used for all keys, and never one under which two keys would become the same.
    """
    best = places_in(wanted, known)
    if _unmatched(best):
        distinct = count_distinct(wanted), count_distinct(known)
        for respelt in _spellings(wanted, known):
            places = places_in(*respelt)
            if _unmatched(places) < _unmatched(best) and tuple(map(count_distinct, respelt)) == distinct:
                best = places
            if not _unmatched(best):
                break
    return best


def _unmatched(places: Ints) -> int:
    return int(np.count_nonzero(places < 0))


def _spellings(left: pa.Array, right: pa.Array) -> Iterator[tuple[pa.Array, pa.Array]]:
    """Both sides in ever looser spellings."""
    for stems in _with_and_without_extensions(_tidy(left), _tidy(right)):
        for one, other in _same_depth(*stems):
            yield one, other
            yield _plain_number(one), _plain_number(other)


def _tidy(keys: pa.Array) -> pa.Array:
    # macOS stores accents as separate characters. Arrow can take them apart, but not put them together.
    keys = pc.utf8_normalize(pc.utf8_trim_whitespace(keys), "NFD")
    keys = pc.replace_substring(keys, "\\", "/")
    return pc.replace_substring_regex(keys, r"^\./", "")


def _with_and_without_extensions(left: pa.Array, right: pa.Array) -> Iterator[tuple[pa.Array, pa.Array]]:
    """Never without both extensions: `a.left` is not `a.right`."""
    yield left, right
    right_stems = pc.replace_substring_regex(right, _EXTENSION, "")
    if not right_stems.equals(right):
        yield left, right_stems
    left_stems = pc.replace_substring_regex(left, _EXTENSION, "")
    if not left_stems.equals(left):
        yield left_stems, right


def _same_depth(left: pa.Array, right: pa.Array) -> Iterator[tuple[pa.Array, pa.Array]]:
    """The keys as they are, then with the deeper side cut to the other's depth. So `train/1` never meets `val/1`."""
    yield left, right
    depths = [pc.max(pc.count_substring(keys, "/")).as_py() or 0 for keys in (left, right)]
    if depths[0] != depths[1]:
        tail = rf"^.*/((?:[^/]*/){{{min(depths)}}}[^/]*)$"
        yield pc.replace_substring_regex(left, tail, r"\1"), pc.replace_substring_regex(right, tail, r"\1")


def _plain_number(keys: pa.Array) -> pa.Array:
    """A spreadsheet saves `007` as `7`, and pandas may save `7` as `7.0`."""
    return pc.replace_substring_regex(keys, r"^0*([0-9]+)(?:[.,]0+)?$", r"\1")
