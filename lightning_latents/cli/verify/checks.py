"""One pass of `verify` over a source. It goes on past damage, to find all of it."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np

from lightning_latents.arrays import Ints
from lightning_latents.cli.output import show_message
from lightning_latents.cli.progress import progress
from lightning_latents.cli.verify.findings import Findings
from lightning_latents.cli.verify.rows import RowChecker
from lightning_latents.config import Source
from lightning_latents.dataset.join.joined import JoinedTable
from lightning_latents.dataset.select.listed import listed_rows
from lightning_latents.dataset.select.pieces import Pieces
from lightning_latents.dataset.source import OpenSource, open_source
from lightning_latents.dataset.views import View
from lightning_latents.errors import LatentsError
from lightning_latents.formats.base import Checksum, Table
from lightning_latents.formats.detect import open_table

_ROWS_AT_ONCE = 4096


def check_source(config: Source, *, allow_nonfinite: bool) -> Findings:
    findings = Findings()
    if config.exclude is None:
        # With a list of rows to leave out, our own format opens though a shard is lost.
        config = replace(config, exclude=())
    try:
        source = open_source(config).without_skipped()
    except LatentsError as error:
        findings.add_without_rows(str(error))
        # A filter or a join may have met a damaged shard, and can work once that is left out.
        if not config.flatten:
            with suppress(LatentsError):
                _check_files_alone(config, findings, error)
        return findings

    findings.excluded = _left_out(config, source.table)
    _check_joins(source.table, findings)
    _check_rows(source, findings, allow_nonfinite)
    return findings


def _left_out(config: Source, table: Table) -> Ints:
    """The rows that the source's lists leave out already."""
    excluded = listed_rows(config, "exclude", table)
    return excluded if config.skip_rows is None else np.union1d(excluded, listed_rows(config, "skip_rows", table))


def _check_rows(source: OpenSource, findings: Findings, allow_nonfinite: bool) -> None:
    pieces = Pieces(source.selection)
    checksums = _Checksums(source.table, findings)
    checker = RowChecker(source, findings, pieces.saw, allow_nonfinite=allow_nonfinite)
    with progress("Verifying", source.selection.count) as advance:
        for rows in pieces:
            checker.check(checksums.sound_rows(rows))
            findings.rows += len(rows)
            advance(len(rows))
    if checker.batch_error:
        findings.is_complete = False
        if not findings.problems:
            findings.add_without_rows(str(checker.batch_error))


def _check_files_alone(config: Source, findings: Findings, error: LatentsError) -> None:
    table = open_table(config)
    findings.excluded = _left_out(config, table)
    if not table.rows or not any(table.checksums(np.zeros(1, np.int64))):
        return
    # The cause may be a misspelt argument, and the pass may take hours.
    show_message(error)
    show_message("The source does not open, so only its checksums are compared.")
    checksums = _Checksums(table, findings)
    with progress("Verifying", table.rows) as advance:
        for rows in _all_rows(table):
            checksums.sound_rows(rows)
            advance(len(rows))


def _check_joins(table: Table, findings: Findings) -> None:
    """Compare the checksums of joined tables. A damaged key may have matched any row, so no rows are listed."""
    while isinstance(table, View):
        if isinstance(table, JoinedTable):
            joined_findings = Findings()
            checksums = _Checksums(table.other, joined_findings)
            for rows in _all_rows(table.other):
                checksums.sound_rows(rows)
            findings.checksums += joined_findings.checksums
            for problem in joined_findings.problems:
                findings.add_without_rows(problem.message)
        table = table.inner


def _all_rows(table: Table) -> Iterator[Ints]:
    for start in range(0, table.rows, _ROWS_AT_ONCE):
        yield np.arange(start, min(start + _ROWS_AT_ONCE, table.rows))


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
