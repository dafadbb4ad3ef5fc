"""All output fields of one source."""

from collections.abc import Collection
from typing import cast

import numpy as np

from lightning_latents.arrays import Ints
from lightning_latents.config import Choice, Field, Pad
from lightning_latents.dataset.fields.choice import ChoiceReader, GroupCounts, check_groups
from lightning_latents.dataset.fields.field import Values, ValueType, field_reader
from lightning_latents.dataset.source import OpenSource
from lightning_latents.errors import LatentsError
from lightning_latents.formats.base import spread

_SAMPLE_RUNS = 4
_RUN_ROWS = 32


class SourceReader:
    def __init__(self, source: OpenSource) -> None:
        self.source = source
        self.sample = sample_rows(source)
        if not (fields := source.fields):
            raise LatentsError(
                f"{source.table.label} has no field that can be read safely: unpickling can run any code. "
                "Set allow_pickle=True if you trust these files."
            )
        self._plain = {
            name: field_reader(source, name, field, self.sample)
            for name, field in fields.items()
            if isinstance(field, Field)
        }
        self._choices = {
            name: ChoiceReader(source, name, field, self.sample)
            for name, field in fields.items()
            if isinstance(field, Choice)
        }
        check_groups(source, list(self._choices.values()))
        self._read_choices(self.sample[:_RUN_ROWS], None)
        self._stored_names = list(
            dict.fromkeys(name for reader in self._plain.values() for name in reader.stored_names)
        )

        self.types: dict[str, ValueType] = {}
        self.pads: dict[str, set[Pad | None]] = {}
        self.declared_uneven: set[str] = set()
        self.plain_texts = {name for name, reader in self._plain.items() if reader.type.kind == "text"}
        for name, field in fields.items():
            options = [field] if isinstance(field, Field) else self._choices[name].options
            self.types[name] = (self._plain.get(name) or self._choices[name]).type
            self.pads[name] = {cast(Pad | None, option.pad) for option in options}
            if any(option.uneven for option in options):
                self.declared_uneven.add(name)

    def read(self, rows: Ints, seeds: Ints | None, undecoded: Collection[str] = ()) -> dict[str, Values]:
        """`undecoded` names those of `plain_texts` that are left where they lie."""
        for files in self.source.table.file_sets():
            files.check_some()
        located = self.source.table.locate(rows, self._stored_names) if self._stored_names else {}
        values: dict[str, Values] = {
            name: located[reader.stored_names[0]] if name in undecoded else reader.convert(rows, located)
            for name, reader in self._plain.items()
        }
        return values | self._read_choices(rows, seeds)

    def _read_choices(self, rows: Ints, seeds: Ints | None) -> dict[str, Values]:
        seen: GroupCounts = {}
        return {name: reader.read(rows, seeds, seen) for name, reader in self._choices.items()}

    def stored_names(self, name: str) -> list[str]:
        return list(dict.fromkeys((self._plain.get(name) or self._choices[name]).stored_names))

    def variants(self, name: str, rows: Ints) -> list[Values]:
        """One field of these rows, once for each option that a `Choice` could draw."""
        if name in self._plain:
            return [self._plain[name].read(rows)]
        reader = self._choices[name]
        if reader.choice.axis is not None:
            return [reader.read(rows, None, {})]
        return [reader.read_options(rows, np.full_like(rows, option)) for option in range(len(reader.options))]


def in_runs(rows: Ints) -> list[Ints]:
    """A sample in parts of about a batch, since some formats hold a copy of each row that they locate."""
    return [rows[start : start + _RUN_ROWS] for start in range(0, len(rows), _RUN_ROWS)]


def sample_rows(source: OpenSource) -> Ints:
    """The rows from which shapes are settled: a few runs, so that opening touches few shards."""
    count = source.selection.count
    if count <= 2 * _SAMPLE_RUNS * _RUN_ROWS:
        return source.selection.rows(np.arange(count))
    starts = np.array(spread(count - _RUN_ROWS + 1, _SAMPLE_RUNS))
    return source.selection.rows((starts[:, None] + np.arange(_RUN_ROWS)).reshape(-1))
