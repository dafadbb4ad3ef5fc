"""Match the names of rows, as different programs write them."""

from collections.abc import Iterator

import pyarrow as pa
import pyarrow.compute as pc

from lightning_latents.arrays import Ints
from lightning_latents.dataset.select.scan import read_scalars, scan
from lightning_latents.errors import LatentsError, examples
from lightning_latents.formats.base import Table
from lightning_latents.order.selection import AllRows


def as_keys(values: pa.Array | pa.ChunkedArray) -> pa.Array:
    """One array of strings, with null for a blank."""
    text = values.cast(pa.large_string())
    text = text.combine_chunks() if isinstance(text, pa.ChunkedArray) else text
    return pc.if_else(pc.equal(text, ""), None, text)


def read_keys(table: Table, name: str, allow_pickle: bool) -> pa.Array:
    pieces = []
    for rows, located in scan(table, [name], AllRows(table.rows)):
        found = read_scalars(table, name, rows, located[name], allow_pickle)
        pieces.append(pa.array(found.values, mask=found.missing).cast(pa.large_string()))
    return as_keys(pa.chunked_array(pieces, pa.large_string()))


def refuse_duplicates(keys: pa.Array, owner: str, way_out: str) -> None:
    counts = pc.value_counts(keys.drop_null())
    repeated = counts.field("values").filter(pc.greater(counts.field("counts"), 1))
    if len(repeated):
        raise LatentsError(
            f"{owner} has duplicate keys ({len(repeated):,}): {examples(repeated[:9].to_pylist())}. {way_out}"
        )


def find_keys(wanted: pa.Array, known: pa.Array) -> Ints:
    """The place of each wanted key among the known ones, or -1.

    One side may add a file extension or leading folders, or lose leading zeros. The plainest spelling that matches
    the most is used for all keys, and never one under which two keys would become the same.
    """
    best = pc.index_in(wanted, known, skip_nulls=True)
    if best.null_count:
        distinct = [pc.count_distinct(keys) for keys in (wanted, known)]
        for pair in _spellings(wanted, known):
            places = pc.index_in(*pair, skip_nulls=True)
            if places.null_count < best.null_count and [pc.count_distinct(keys) for keys in pair] == distinct:
                best = places
            if not best.null_count:
                break
    found: Ints = best.fill_null(-1).cast(pa.int64()).to_numpy()
    return found


def _spellings(left: pa.Array, right: pa.Array) -> Iterator[tuple[pa.Array, pa.Array]]:
    left, right = _tidy(left), _tidy(right)
    # Never both extensions: `a.left` is not `a.right`.
    stems = [(left, right), (left, _stem(right)), (_stem(left), right)]
    for number, pair in enumerate(stems):
        if number and pair[0].equals(left) and pair[1].equals(right):
            continue
        for one, other in _same_depth(*pair):
            yield one, other
            yield _plain_number(one), _plain_number(other)


def _tidy(keys: pa.Array) -> pa.Array:
    # macOS stores accents as separate characters. Arrow can take them apart, but not put them together.
    keys = pc.utf8_normalize(pc.utf8_trim_whitespace(keys), "NFD")
    return pc.replace_substring_regex(pc.replace_substring(keys, "\\", "/"), r"^\./", "")


def _stem(keys: pa.Array) -> pa.Array:
    return pc.replace_substring_regex(keys, r"\.[A-Za-z][A-Za-z0-9]{0,10}$", "")


def _plain_number(keys: pa.Array) -> pa.Array:
    """A spreadsheet saves `007` as `7`, and pandas may save `7` as `7.0`."""
    return pc.replace_substring_regex(keys, r"^0*([0-9]+)(?:[.,]0+)?$", r"\1")


def _same_depth(left: pa.Array, right: pa.Array) -> Iterator[tuple[pa.Array, pa.Array]]:
    """The keys as they are, then with the deeper side cut to the other's depth. So `train/1` never meets `val/1`."""
    yield left, right
    depths = [pc.max(pc.count_substring(keys, "/")).as_py() or 0 for keys in (left, right)]
    if depths[0] != depths[1]:
        tail = rf"^.*/((?:[^/]*/){{{min(depths)}}}[^/]*)$"
        yield pc.replace_substring_regex(left, tail, r"\1"), pc.replace_substring_regex(right, tail, r"\1")
