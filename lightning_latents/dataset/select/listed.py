"""The rows that `rows` or `exclude` lists: indices, a mask or keys, given directly or in a file."""

import io
import json
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from numbers import Integral
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from lightning_latents.arrays import Ints
from lightning_latents.config import Join, Source
from lightning_latents.dataset.fields.flatten import FlatTable
from lightning_latents.dataset.select.scan import Array
from lightning_latents.errors import LatentsError, examples
from lightning_latents.formats.base import Table
from lightning_latents.formats.tables.saved_text import to_utf8
from lightning_latents.storage.files.base import File
from lightning_latents.storage.files.location import find_location

if TYPE_CHECKING:
    import pyarrow as pa

INDEX_HEADER = "_row"


def listed_rows(source: Source, argument: str, table: Table) -> Ints:
    """The rising rows of `source.rows` or `source.exclude`."""
    listing = _Listing(source, argument, table)
    rows = listing.rows()
    if argument == "rows" and not len(rows):
        raise LatentsError(f"{listing.label} lists no row of {table.label}. Fill it in, or leave it out to keep all.")
    return rows


class _Listing:
    def __init__(self, source: Source, argument: str, table: Table) -> None:
        self._source, self._argument, self._table = source, argument, table
        self._stored = table.inner if isinstance(table, FlatTable) else table
        self.label = argument

    def rows(self) -> Ints:
        given = getattr(self._source, self._argument)
        if not isinstance(given, str | os.PathLike):
            return self._from_values(given)
        location = find_location(replace(self._source, path=given))
        if location.names is None or len(location.names) > 1:
            raise LatentsError(f"{self._argument}={os.fspath(given)!r} must name one file: .txt, .csv, .json or .npy.")
        file = location.folder.file(location.names[0])
        self.label = f"{self._argument} ({file.label})"
        suffix = file.label.rpartition(".")[2].lower()
        if suffix == "npy":
            return self._from_values(self._load_npy(file))
        data = to_utf8(file.read(0, file.size), file.label)
        if suffix == "json":
            try:
                return self._from_values(json.loads(data))
            except (ValueError, RecursionError) as error:
                raise LatentsError(f"{self.label} is not valid JSON: {error}. Correct it.") from error
        return self._from_table(data, file.label) if suffix in ("csv", "tsv") else self._from_lines(data)

    def _load_npy(self, file: File) -> Array:
        stream = io.BytesIO(file.read(0, file.size))
        try:
            is_first_version = np.lib.format.read_magic(stream) == (1, 0)
            read = np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
            shape, _, dtype = read(stream)
            # Never `np.load`, which allocates whatever a damaged header asks for.
            return np.frombuffer(stream.getbuffer(), dtype, offset=stream.tell()).reshape(shape)
        except Exception as error:
            raise LatentsError(
                f"{self.label} is not a plain .npy array ({error}). Save whole numbers, booleans or strings: "
                "an array of objects is a pickle."
            ) from error

    def _from_values(self, given: Any) -> Ints:
        if isinstance(given, range):
            given = np.arange(given.start, given.stop, given.step)
        if hasattr(given, "__array__"):
            values = np.asarray(given)
            values = values[:, 0] if values.shape[1:] == (1,) else values
            if values.ndim == 1 and values.dtype.kind in "biu":
                return self._from_mask(values) if values.dtype == bool else self._from_indices(values)
            given = (values.astype(str) if values.dtype.kind == "S" else values).tolist()
        if not isinstance(given, Sequence | set | frozenset) or isinstance(given, str | bytes):
            raise LatentsError(f"{self.label} must be a list of indices, booleans or keys, not {given!r:.60}.")
        given = list(given)
        kinds = {
            next((kind for kind in (str, bool, np.bool_, Integral) if issubclass(own, kind)), own)
            for own in set(map(type, given))
        }
        if kinds == {str}:
            import pyarrow as pa

            return self._from_keys(pa.array(given, pa.large_string()))
        if kinds and kinds <= {bool, np.bool_}:
            return self._from_mask(np.array(given))
        if kinds == {float} and all(value.is_integer() for value in given):  # as `np.loadtxt` gives
            given, kinds = list(map(int, given)), {Integral}
        if kinds <= {Integral}:
            return self._from_indices(np.array(given))
        raise LatentsError(
            f"{self.label} must hold only whole numbers, only booleans or only keys, but has {examples(given)}. "
            "In YAML, quote every key."
        )

    def _from_lines(self, data: bytes) -> Ints:
        import pyarrow as pa
        import pyarrow.compute as pc

        lines = pc.utf8_trim_whitespace(pc.split_pattern(pa.array([data], pa.large_string()), "\n").flatten())
        lines = lines.filter(pc.invert(pc.match_substring_regex(lines, "^(#( |$)|$)")))
        if lines[:1].to_pylist() == [INDEX_HEADER]:
            return self._from_numerals(lines[1:], "")
        return self._from_text(lines)

    def _from_table(self, data: bytes, label: str) -> Ints:
        import pyarrow as pa

        from lightning_latents.dataset.join.keys import as_keys, find_keys
        from lightning_latents.formats.tables.delimited import read_delimited

        # With one column, nothing else tells a comment from a header.
        data = re.sub(rb"\A(?:# [^\n,;\t]*\n|\n)+", lambda comments: b"\n" * comments[0].count(b"\n"), data)
        if b"\n" not in data.strip():
            line = data.strip().decode()
            return self._from_lines(data if line and self._is_entry(line) else b"")
        parsed = read_delimited(data, label)
        columns = {name: as_keys(column) for name, column in parsed.columns.items() if name not in parsed.unnamed}
        if INDEX_HEADER in columns:
            return self._from_numerals(columns[INDEX_HEADER].fill_null(""), "")
        keys = self._stored.keys()
        if len(columns) == 1:
            ((header, column),) = columns.items()
            # pandas names a lone column 0, beside its index.
            first = [header] if self._is_entry(header) and not parsed.unnamed else []
            return self._from_text(pa.concat_arrays([pa.array(first, pa.large_string()), column.drop_null()]))
        named = [join.key for join in cast(Sequence[Join], self._source.join or ()) if join.key in columns]
        if keys is not None and not named:
            named = [name for name, column in columns.items() if (find_keys(column, as_keys(keys)) >= 0).all()]
        if keys is None or len(set(named)) != 1:
            raise LatentsError(
                f"{self.label} has the columns {examples(columns, 30)}, and it is not clear which one lists the rows. "
                f"Keep just one, or name a column of indices {INDEX_HEADER!r}."
            )
        return self._from_keys(columns[str(named[0])].fill_null(""))

    def _is_entry(self, first_line: str) -> bool:
        """A list of one column may have a header or not."""
        import pyarrow as pa

        from lightning_latents.dataset.join.keys import as_keys, find_keys

        keys = self._stored.keys()
        if keys is None:
            return bool(re.fullmatch(r"true|false|-?[0-9][0-9.e+]*", first_line.lower()))
        return bool(find_keys(pa.array([first_line], pa.large_string()), as_keys(keys))[0] >= 0)

    def _from_text(self, lines: "pa.Array") -> Ints:
        """Text is keys where rows have keys, even if it looks like numbers."""
        import pyarrow.compute as pc

        if self._stored.keys() is not None:
            return self._from_keys(lines)
        lowered = pc.ascii_lower(lines)
        if pc.all(pc.match_substring_regex(lowered, "^(true|false)$")).as_py():
            return self._from_mask(pc.equal(lowered, "true").to_numpy(zero_copy_only=False))
        return self._from_numerals(lines, f" The rows of {self._table.label} have no keys.")

    def _from_numerals(self, lines: "pa.Array", note: str) -> Ints:
        import pyarrow as pa
        import pyarrow.compute as pc

        # `np.savetxt` writes 7 as 7.000000000000000000e+00.
        is_numeral = pc.match_substring_regex(lines, r"^-?[0-9]{1,15}(\.[0-9]*(e\+0?[0-9]|e\+1[0-4])?)?$")
        numbers = pc.if_else(is_numeral, lines, "0.5").cast(pa.float64()).to_numpy()
        if len(wrong := np.flatnonzero(numbers % 1)):
            raise LatentsError(
                f"{self.label} must hold one row index a line, but has {examples(lines.take(wrong[:9]).to_pylist())}."
                + note
            )
        return self._from_indices(numbers.astype(np.int64))

    def _from_mask(self, mask: Array) -> Ints:
        if len(mask) == self._table.rows:
            return np.flatnonzero(mask)
        if len(mask) == self._stored.rows:
            return self._all_parts(np.flatnonzero(mask))
        raise LatentsError(
            f"{self.label} is a mask of {len(mask):,} values, but {self._table.label} has {self._table.rows:,} rows. "
            "Give a value for each row."
        )

    def _from_indices(self, indices: Array) -> Ints:
        count = self._table.rows
        if len(outside := indices[(indices < 0) | (indices >= count)]):
            raise LatentsError(
                f"{self.label} lists the rows {examples(outside[:9].tolist())}, but {self._table.label} has the rows "
                f"0 to {count - 1:,}. Correct the list; it may belong to other data, or count from 1."
            )
        if len(indices) > 2 and len(indices) in (count, self._stored.rows) and indices.max() <= 1:
            raise LatentsError(
                f"{self.label} holds a 0 or a 1 for each row, which could be indices or a mask. "
                "Give a mask as booleans: true and false."
            )
        rows, counts = np.unique(indices.astype(np.int64), return_counts=True)
        self._refuse_repeats(rows[counts > 1][:9].tolist())
        return rows

    def _from_keys(self, wanted: "pa.Array") -> Ints:
        from lightning_latents.dataset.join.keys import as_keys, find_keys

        known = self._stored.keys()
        if known is None:
            raise LatentsError(
                f"{self.label} lists keys ({examples(wanted[:4].to_pylist(), 3)}), but the rows of "
                f"{self._table.label} have none. List indices, or filter on a stored field with where=."
            )
        places = find_keys(as_keys(wanted), as_keys(known))
        if len(unknown := np.flatnonzero(places < 0)):
            raise LatentsError(
                f"{self.label} lists keys that {self._table.label} is missing ({len(unknown):,} of {len(wanted):,}): "
                f"{examples(wanted.take(unknown[:9]).to_pylist())}. Its keys are {examples(known[:4].to_pylist(), 3)}. "
                f"Correct them, and remove any title. A text file of indices starts with the line {INDEX_HEADER}."
            )
        rows, counts = np.unique(places, return_counts=True)
        self._refuse_repeats(known.take(rows[counts > 1][:9]).to_pylist())
        return self._all_parts(rows)

    def _refuse_repeats(self, repeated: list[Any]) -> None:
        """Leaving a row out twice is harmless. Listing it twice may be meant as a weight, which it is not."""
        if repeated and self._argument == "rows":
            raise LatentsError(
                f"{self.label} has duplicates: {examples(repeated)}. List each row once; to see some rows more often, "
                "give them as a second source with a weight."
            )

    def _all_parts(self, stored_rows: Ints) -> Ints:
        parts = self._table.parts if isinstance(self._table, FlatTable) else 1
        return (stored_rows[:, None] * parts + np.arange(parts)).reshape(-1)
