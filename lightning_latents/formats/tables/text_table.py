"""CSV, TSV and JSON Lines. A table is parsed once per node into a derived file, from which its rows are mapped."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from lightning_latents.arrays import Ints
from lightning_latents.errors import LatentsError
from lightning_latents.formats.base import Cells, FileSeries, StoredField, Table, sample_files
from lightning_latents.formats.derived import ColumnWriter, derive
from lightning_latents.formats.tables.pandas_index import leading_index_columns
from lightning_latents.storage.cache.cache import Cache
from lightning_latents.storage.files.base import File

_FORMATS = {"csv": "csv", "tsv": "csv", "txt": "csv", "jsonl": "jsonl", "ndjson": "jsonl"}
_VERSION = 3  # of the cached columns, and of the rules that parse them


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
            from lightning_latents.formats.tables.text_columns import write_table

            write_table(origins, self.format == "jsonl", key, writer)

        recipe = json.dumps([_VERSION, key, [origin.identity for origin in origins]])
        self._parsed = derive(cache, "tables", recipe, fill)
        self.files = self._parsed.files
        self.shard_rows = np.array([self._parsed.rows], np.int64)
        descriptions = self._parsed.metadata
        self._numbers = {name: number for number, name in enumerate(descriptions)}
        self.fields = {name: self._stored_field(name, description) for name, description in descriptions.items()}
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
