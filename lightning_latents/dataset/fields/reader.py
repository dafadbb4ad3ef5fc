"""Read all output fields of one source."""

from collections.abc import Callable, Collection
from functools import partial
from typing import cast

import numpy as np

from lightning_latents.arrays import Ints
from lightning_latents.config import Choice, Pad
from lightning_latents.dataset.fields.choice import ChoiceReader, GroupCounts, check_groups
from lightning_latents.dataset.fields.declared import all_options, names_of, options_of
from lightning_latents.dataset.fields.factory import AnyFieldReader, field_reader
from lightning_latents.dataset.fields.field import FieldReader, Values, ValueType
from lightning_latents.dataset.fields.settings.crop import crop_groups
from lightning_latents.dataset.fields.settings.defaults import DefaultReader
from lightning_latents.dataset.source import OpenSource
from lightning_latents.errors import LatentsError
from lightning_latents.formats.base import Cells, StoredField, Table, spread
from lightning_latents.order.selection import Selection

_SAMPLE_RUNS = 4
_RUN_ROWS = 32
_MOST_DESCRIBED_FIELDS = 12


class SourceReader:
    """Gives the values of a source's output fields for any of its rows."""

    def __init__(self, source: OpenSource) -> None:
        if not source.fields and source.dataset is None:
            raise _nothing_to_read(source.table, source.config.allow_pickle)
        self.source = source
        self.sample = sample_rows(source.served)
        self.types: dict[str, ValueType] = {}
        self.pads: dict[str, set[Pad | None]] = {}
        self.declared_uneven: set[str] = set()
        self._plain: dict[str, AnyFieldReader] = {}
        self._choices: dict[str, ChoiceReader] = {}
        for name, field in source.fields.items():
            if isinstance(field, Choice):
                self._choices[name] = ChoiceReader(source, name, field, self.sample)
            else:
                self._plain[name] = field_reader(source, name, field, self.sample)
            self.types[name] = self._reader(name).type
            self.pads[name] = {cast(Pad | None, option.pad) for option in options_of(field)}
            if any(option.uneven for option in options_of(field)):
                self.declared_uneven.add(name)
        defaults = {name: reader for name, reader in self._plain.items() if isinstance(reader, DefaultReader)}
        self.defaulted = list(defaults)
        self.constants = {name for name, reader in defaults.items() if reader.is_constant}
        self.plain_texts = {name for name, reader in self._plain.items() if reader.type.kind == "text"} - set(defaults)
        self._crop_groups = crop_groups(source)
        self._cropped = {name: group for group in self._crop_groups for name in group.crops}
        self._whole = {name: reader for name, reader in self._plain.items() if name not in self._cropped}
        stored_names = (name for reader in self._whole.values() for name in reader.stored_names)
        self._plain_stored_names = list(dict.fromkeys(stored_names))

        check_groups(source, list(self._choices.values()))
        self._read_choices(self.sample[:_RUN_ROWS], None)  # A wrong axis shows now.
        self._read_crops(self.sample[:_RUN_ROWS], None)

    @property
    def has_draws(self) -> bool:
        return bool(self._choices or self._cropped)

    @property
    def copies_rows(self) -> bool:
        """Whether `read` copies or converts arrays. Usually it only works out where they lie."""
        options = all_options(self.source.fields)
        is_converted = any(option.cast and option.default is not None and names_of(option) for option in options)
        is_loaded = any(option.load for option in options)
        return is_converted or is_loaded or any(group.copies_rows for group in self._crop_groups)

    def read(self, rows: Ints, seeds: Ints | None, undecoded: Collection[str] = ()) -> dict[str, Values]:
        """`seeds` drive each `Choice` and `Crop`. `undecoded` names those of `plain_texts` that stay where they lie."""
        table = self.source.table
        for files in table.file_sets():
            files.check_some()
        located = table.locate(rows, self._plain_stored_names) if self._plain_stored_names else {}
        values: dict[str, Values] = {}
        for name, reader in self._whole.items():
            if name in undecoded and isinstance(reader, FieldReader):
                cells = located[reader.stored_names[0]]
                reader.check_missing(rows, cells)
                values[name] = cells
            else:
                values[name] = reader.convert(rows, located)
        return values | self._read_choices(rows, seeds) | self._read_crops(rows, seeds)

    def variants(self, name: str, rows: Ints) -> list[Values]:
        """One field of these rows, once for each option that a `Choice` could draw. A crop is its fixed part."""
        if name not in self._cropped:
            return self._whole_variants(name, rows)
        read_whole = cast(Callable[[Ints], list[Cells]], partial(self._whole_variants, name))
        return list(self._cropped[name].variants(name, rows, read_whole))

    def stored_names(self, name: str) -> list[str]:
        """The stored fields that an output field is made of."""
        return list(dict.fromkeys(self._reader(name).stored_names))

    def check_selected_rows(self) -> None:
        """Report the missing values and the doubts that the table knows of at opening."""
        for name in self.types:
            self._reader(name).check_selected_rows()

    def _reader(self, name: str) -> AnyFieldReader | ChoiceReader:
        return self._plain[name] if name in self._plain else self._choices[name]

    def _read_choices(self, rows: Ints, seeds: Ints | None) -> dict[str, Values]:
        seen: GroupCounts = {}
        choices = {name: reader for name, reader in self._choices.items() if name not in self._cropped}
        return {name: reader.read(rows, seeds, seen) for name, reader in choices.items()}

    def _read_crops(self, rows: Ints, seeds: Ints | None) -> dict[str, Values]:
        def read_whole(name: str, run: slice) -> Cells:
            if name in self._plain:
                return cast(Cells, self._plain[name].read(rows[run]))
            return cast(Cells, self._choices[name].read(rows[run], None if seeds is None else seeds[run], {}))

        values: dict[str, Values] = {}
        for group in self._crop_groups:
            values |= group.read(rows, seeds, read_whole)
        return values

    def _whole_variants(self, name: str, rows: Ints) -> list[Values]:
        if name in self._plain:
            return [self._plain[name].read(rows)]
        return self._choices[name].variants(rows)


def in_runs(rows: Ints) -> list[Ints]:
    """A sample in parts of about a batch, since some formats hold a copy of each row that they locate."""
    return [rows[start : start + _RUN_ROWS] for start in range(0, len(rows), _RUN_ROWS)]


def sample_rows(selection: Selection) -> Ints:
    """The rows that tell a field's shape at opening. They are a few runs, so that opening touches few shards."""
    count = selection.count
    if count <= 2 * _SAMPLE_RUNS * _RUN_ROWS:
        return selection.rows(np.arange(count))
    starts = np.array(spread(count - _RUN_ROWS + 1, _SAMPLE_RUNS))
    return selection.rows((starts[:, None] + np.arange(_RUN_ROWS)).reshape(-1))


def _nothing_to_read(table: Table, allow_pickle: bool) -> LatentsError:
    """The error for a source with no `fields`, none of whose stored fields is read by default."""
    if not table.fields:
        return LatentsError(f"{table.label} has no fields. Check the path.")
    described = [f"{name!r} {_describe(field)}" for name, field in table.fields.items()]
    if len(described) > _MOST_DESCRIBED_FIELDS:
        described[_MOST_DESCRIBED_FIELDS:] = [f"and there are {len(described) - _MOST_DESCRIBED_FIELDS:,} more"]
    sentences = [f"{table.label} has no field that is read by default: {'; '.join(described)}."]

    pickled = [] if allow_pickle else [name for name, field in table.fields.items() if field.pickled]
    others = [name for name in table.fields if name not in pickled]
    if others:
        example = next((name for name in others if not name.startswith("_")), others[0])
        sentences.append(f"Name those that you want, as in fields=[{example!r}].")
    if any(field.kind == "bytes" for field in table.fields.values()):
        sentences.append("Bytes become a tensor with Field(dtype=, shape=).")
    if pickled:
        sentences.append("Unpickling can run any code: set allow_pickle=True if you trust these files.")
    return LatentsError(" ".join(sentences))


def _describe(field: StoredField) -> str:
    if field.pickled:
        return "is pickled"
    if field.kind == "object":
        return f"holds {field.type_name or 'objects'!s:.60}, which it gives as plain Python values"
    return f"holds {field.dtype or field.kind}"
