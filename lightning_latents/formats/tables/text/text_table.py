"""CSV, TSV and JSON Lines. A table is parsed once per node into a derived file, from which its rows are mapped."""

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from lightning_latents.arrays import Ints
from lightning_latents.errors import LatentsError, examples
from lightning_latents.formats.base import Cells, FileSeries, StoredField, Table, sample_files
from lightning_latents.formats.derived import ColumnWriter, derive
from lightning_latents.formats.registry import PATH_FORMATS
from lightning_latents.formats.tables.pandas_index import is_unnamed_index, leading_index_columns
from lightning_latents.storage.cache.cache import Cache
from lightning_latents.storage.files.base import File

_FORMATS = {extension: format for format in ("csv", "jsonl") for extension in PATH_FORMATS[format].extensions}
_FORMATS["txt"] = "csv"  # not in the registry, since such files in a folder are seldom a table
_VERSION = 3  # of the cached columns, and of the rules that parse them
_NUMBER = re.compile(r"[+-]?([0-9][0-9.,]*(e[+-]?[0-9]+)?|nan|inf)", re.IGNORECASE)


def text_format(name: str) -> str | None:
    return _FORMATS.get(name.rpartition(".")[2].lower())


class TextTable(Table):
    """The rows of one or several text files. They make one shard, since a column's type depends on all its values."""

    missing_word = "null or empty"
    is_parsed_whole = True

    def __init__(self, label: str, origins: Sequence[File], cache: Cache, key: str | None) -> None:
        self.label = label
        self.format = str(text_format(origins[0].label))
        self.origins = origins

        def fill(writer: ColumnWriter) -> None:
            from lightning_latents.formats.tables.text.text_columns import write_table

            write_table(origins, self.format == "jsonl", key, writer)

        recipe = json.dumps([_VERSION, key, [origin.identity for origin in origins]])
        self._parsed = derive(cache, "tables", recipe, fill)
        self.files = self._parsed.files
        self.shard_rows = np.array([self._parsed.rows], np.int64)
        descriptions = self._parsed.metadata
        self._numbers = {name: number for number, name in enumerate(descriptions)}
        fields = {name: self._stored_field(name, description) for name, description in descriptions.items()}
        self.fields = fields | self._doubt_header(fields)
        self.index_columns = leading_index_columns(descriptions)

    def locate(self, rows: Ints, names: Sequence[str]) -> dict[str, Cells]:
        return {name: self._cells(name, rows) for name in names}

    def file_of(self, row: int) -> str:
        return self.label

    def sample(self) -> Iterable[bytes]:
        return sample_files(self.origins)

    def user_files(self) -> Sequence[File]:
        return self.origins

    def file_series(self, names: Sequence[str]) -> list[FileSeries]:
        return [FileSeries(names, self.origins, (), ())]

    def _cells(self, name: str, rows: Ints) -> Cells:
        ambiguous = self._parsed.metadata[name].get("ambiguous")
        if ambiguous:
            raise LatentsError(
                f"Column {name!r} of {self.label} holds {ambiguous!r}, whose mark may set off either thousands or "
                "decimals. Save it with commas between columns, a decimal point and no thousands separator, or leave "
                "it out with fields=."
            )
        number = self._numbers[name]
        missing = None
        if self.fields[name].has_missing:
            missing = self._parsed.take(f"missing {number}", rows).view(bool)
        return Cells(self._parsed.spans(f"values {number}", rows), None, missing)

    def _doubt_header(self, fields: dict[str, StoredField]) -> dict[str, StoredField]:
        """If the header looks like a row, the first column of numbers with that doubt, so that it is raised once."""
        names = [name for name, field in fields.items() if field.kind == "array" and field.dtype != "bool"]
        if self.format != "csv" or not names or not all(map(_NUMBER.fullmatch, names)):
            return {}
        if any(map(is_unnamed_index, fields)) or _count_columns([*filter(_NUMBER.fullmatch, fields)]):
            return {}
        doubt = (
            f"The first line of {self.label} ({examples(fields, 4)}) is read as its header, but looks like a row. If "
            f"it is one, add a line of names above it. If not, give the column {names[0]!r} a name that is no number."
        )
        return {names[0]: replace(fields[names[0]], doubt=doubt)}

    def _stored_field(self, name: str, description: dict[str, Any]) -> StoredField:
        doubt = None
        if description.get("stray"):
            doubt = (
                f"Column {name!r} of {self.label} is read as text. Most of its values are numbers, but "
                f"{description['stray']!r:.60} is not. Mend such values if the column should hold numbers."
            )
        is_unnamed = self.format == "csv" and name.startswith("Unnamed: ")
        return StoredField(
            description["kind"],
            description.get("dtype"),
            () if description.get("is_scalar") else None,
            decode=json.loads if description["kind"] == "object" else None,
            by_default=not is_unnamed,
            has_missing=f"missing {self._numbers[name]}" in self._parsed.names,
            doubt=doubt,
        )


def _count_columns(names: Sequence[str]) -> bool:
    """Whether they count up, as the names that pandas makes up do from 0, and as years do."""
    if not all(name.isdecimal() and len(name) < 10 for name in names):
        return False
    numbers = list(map(int, names))
    return numbers == [0] or (len(numbers) > 1 and bool((np.diff(numbers) == 1).all()))
