"""The checks behind `verify`. They go on past damage, to find all of it in one pass."""

import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np

from lightning_latents.arrays import Ints
from lightning_latents.cli.pieces import object_bytes
from lightning_latents.cli.progress import progress
from lightning_latents.config import Field, Source
from lightning_latents.dataset.batch.chunk import Chunk
from lightning_latents.dataset.batch.tensors import as_tensor, raw_bytes, torch_dtype
from lightning_latents.dataset.fields.declared import options_of
from lightning_latents.dataset.fields.field import ColumnStack, FieldReader, ValueType, field_reader
from lightning_latents.dataset.fields.reader import SourceReader
from lightning_latents.dataset.fields.schema import Output, settle_outputs
from lightning_latents.dataset.select.listed import listed_rows
from lightning_latents.dataset.select.pieces import Pieces
from lightning_latents.dataset.source import OpenSource, open_source
from lightning_latents.dtypes import ITEM_SIZES
from lightning_latents.errors import LatentsError
from lightning_latents.formats.base import Cells, Checksum, Table, spread
from lightning_latents.formats.detect import open_table
from lightning_latents.writing.finite import nonfinite_rows

_ROWS_AT_ONCE = 4096
_MOST_PROBLEMS = 100
_TRIED_ROWS = 16
_NO_ROWS = np.empty(0, np.int64)


@dataclass
class Problem:
    """`kind` is "source", "file", "row" or "nonfinite". Only the first has no rows to leave out."""

    kind: str
    message: str
    rows: list[Ints]


@dataclass
class Findings:
    rows: int = 0  # that were checked
    checksums: int = 0  # that were compared
    is_complete: bool = True  # false if leaving out the bad rows may not be enough
    problems: list[Problem] = field(default_factory=list)
    unlisted: list[Ints] = field(default_factory=list)  # the rows of problems beyond `_MOST_PROBLEMS`
    excluded: Ints = field(default_factory=_NO_ROWS.copy)  # what the source leaves out already

    def add(self, kind: str, message: str, rows: Ints) -> None:
        if same := next((problem for problem in self.problems if problem.message == message), None):
            same.rows.append(rows)
        elif len(self.problems) < _MOST_PROBLEMS or kind == "source":
            self.problems.append(Problem(kind, message, [rows]))
        else:
            self.unlisted.append(rows)

    def give_up(self, error: LatentsError) -> None:
        self.is_complete = False
        self.add("source", str(error), _NO_ROWS)

    def bad_rows(self) -> Ints:
        parts = (rows for problem in self.problems for rows in problem.rows)
        return np.unique(np.concatenate([_NO_ROWS, *self.unlisted, *parts]))


def check_source(config: Source, *, allow_nonfinite: bool) -> Findings:
    findings = Findings()
    # With a list of rows to leave out, our own format opens though a shard is lost.
    config = replace(config, exclude=()) if config.exclude is None else config
    try:
        source = open_source(config)
    except LatentsError as error:
        findings.give_up(error)
        # A filter or a join may have met a damaged shard, and can work once that is left out.
        with suppress(LatentsError):
            if not config.flatten:
                _check_files_alone(config, findings, error)
        return findings

    findings.excluded = listed_rows(config, "exclude", source.table)
    pieces = Pieces(source.selection)
    files, checker = _Checksums(source.table, findings), _Rows(source, findings, pieces.saw, allow_nonfinite)
    with progress("Verifying", source.selection.count) as advance:
        for rows in pieces:
            checker.check(files.sound_rows(rows))
            findings.rows += len(rows)
            advance(len(rows))
    if checker.unsettled:
        findings.is_complete = False
        if not findings.problems:
            findings.give_up(checker.unsettled)
    return findings


def _check_files_alone(config: Source, findings: Findings, error: LatentsError) -> None:
    table = open_table(config)
    findings.excluded = listed_rows(config, "exclude", table)
    if not table.rows or not any(table.checksums(np.zeros(1, np.int64))):
        return
    # The cause may be a misspelt argument, and the pass may take hours.
    print(f"{error}\nThe source does not open, so only its checksums are compared.", file=sys.stderr)
    checksums = _Checksums(table, findings)
    with progress("Verifying", table.rows) as advance:
        for start in range(0, table.rows, _ROWS_AT_ONCE):
            rows = np.arange(start, min(start + _ROWS_AT_ONCE, table.rows))
            checksums.sound_rows(rows)
            advance(len(rows))


class _Checksums:
    """Compares each checksum just before its rows are read, so that the disk is read once."""

    def __init__(self, table: Table, findings: Findings) -> None:
        self._table = table
        self._findings = findings
        # By name, for the last piece alone: rows come in stored order, and there may be a checksum for each.
        self._matches: dict[str, bool] = {}

    def sound_rows(self, rows: Ints) -> Ints:
        """Those of these rows that no failed checksum covers."""
        earlier = self._matches
        self._matches = {}
        is_sound = np.ones(len(rows), bool)
        for checksum in self._table.checksums(rows):
            matches = earlier[checksum.name] if checksum.name in earlier else self._compare(checksum)
            self._matches[checksum.name] = matches
            if not matches:
                is_sound &= (rows < checksum.rows.start) | (rows >= checksum.rows.stop)
        return rows[is_sound]

    def _compare(self, checksum: Checksum) -> bool:
        self._findings.checksums += 1
        try:
            checksum.compare()
        except LatentsError as error:
            self._findings.add("file", str(error), np.arange(checksum.rows.start, checksum.rows.stop))
            return False
        return True


class _Rows:
    """Reads rows as training would, but with every variant of a `Choice`."""

    def __init__(self, source: OpenSource, findings: Findings, saw: Callable[[int], None], allow_nonfinite: bool):
        self._source, self._findings, self._saw, self._allow_nonfinite = source, findings, saw, allow_nonfinite
        self.unsettled: LatentsError | None = None
        self._batches: tuple[SourceReader, dict[str, Output]] | None = None
        try:
            reader = SourceReader(source)
            self._batches = reader, settle_outputs([reader])
        except LatentsError as error:  # a wrong declaration, or a bad row among those that settle the shapes
            self.unsettled = error
        self._readers = []
        for name, declared in source.fields.items():
            for option in options_of(declared):
                if self._batches:
                    self._readers.append((name, field_reader(source, name, option, self._batches[0].sample)))
                elif found := _any_reader(source, name, option):
                    self._readers.append((name, found))

    def check(self, rows: Ints) -> None:
        """Rows that fail together are halved until each failure has its row."""
        if not len(rows) or (problem := self._problem(rows)) is None:
            return
        # A message that names no row is about the file, or the part of it, that holds both ends.
        if len(rows) == 1 or problem == self._problem(rows[:1]) == self._problem(rows[-1:]):
            self._findings.add("row", problem, rows)
        else:
            self.check(rows[: len(rows) // 2])
            self.check(rows[len(rows) // 2 :])

    def _problem(self, rows: Ints) -> str | None:
        try:
            for files in self._source.table.file_sets():
                files.check_some()
            read = [(name, reader.type, reader.read(rows)) for name, reader in self._readers]
            if self._batches:
                reader, outputs = self._batches
                chunk = Chunk([reader], outputs, np.zeros_like(rows), rows, None)
                if any(output.pad for output in outputs.values()):
                    chunk.batch(0, len(rows), pad_longest=False)
        except LatentsError as error:
            return str(error)
        for name, value_type, values in read:
            if not isinstance(values, Cells):
                self._saw(object_bytes(values))
                continue
            self._saw(int(values.spans.sizes.sum()))
            for dtype, places in () if self._allow_nonfinite else _nonfinite(values, value_type):
                self._findings.add("nonfinite", f"Field {name!r} holds NaN or infinity as {dtype}.", rows[places])
        return None


def _any_reader(source: OpenSource, name: str, option: Field) -> FieldReader | ColumnStack | None:
    """A field of objects takes its type from a row, which must not be a bad one."""
    for place in spread(source.selection.count, _TRIED_ROWS):
        with suppress(LatentsError):
            return field_reader(source, name, option, source.selection.rows(np.array([place])))
    return None


def _nonfinite(cells: Cells, value_type: ValueType) -> Iterator[tuple[str, Ints]]:
    """The places that are not finite as stored, or else after `cast`, which can overflow."""
    stored, cast, sizes = str(value_type.dtype), str(value_type.cast), cells.spans.sizes
    if not any("float" in dtype or "complex" in dtype for dtype in (stored, cast)):
        return
    if (sizes == sizes[0]).all():
        raw = cells.spans.gather(int(sizes[0])).reshape(-1)
    else:
        raw = np.frombuffer(bytearray().join(cells.spans.to_bytes()), np.uint8)
    if len(as_stored := nonfinite_rows(raw, stored, np.cumsum(sizes))):
        yield stored, as_stored
    if cast != stored:
        converted = as_tensor(raw, torch_dtype(stored), (len(raw) // ITEM_SIZES[stored],)).to(torch_dtype(cast))
        ends = np.cumsum(sizes) // ITEM_SIZES[stored] * ITEM_SIZES[cast]
        if len(as_cast := np.setdiff1d(nonfinite_rows(raw_bytes(converted), cast, ends), as_stored)):
            yield cast, as_cast
