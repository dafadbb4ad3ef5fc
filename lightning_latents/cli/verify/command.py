"""`lightning-latents verify`: check sizes, checksums and values, and list the bad rows for `exclude` or `skip_rows`."""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from lightning_latents.cli.output import show
from lightning_latents.cli.sources import add_source_arguments, heading, only_source, sources_from
from lightning_latents.cli.verify.bad_rows import check_writable, free_name, write_rows
from lightning_latents.cli.verify.checks import check_source
from lightning_latents.cli.verify.findings import Problem
from lightning_latents.config import Source
from lightning_latents.errors import examples

_ROWS_NAMED = 8
_PROBLEMS_PRINTED = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source_arguments(parser)
    parser.add_argument(
        "--bad-rows",
        metavar="FILE",
        type=Path,
        help="where to list the bad rows, even if there are none (default: a new bad-rows.txt, if there are any)",
    )
    parser.add_argument("--allow-nonfinite", action="store_true", help="do not count NaN and infinity as bad")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def run(args: argparse.Namespace) -> int:
    sources = sources_from(args)
    if args.bad_rows:
        only_source(sources, "--bad-rows lists the rows of one")
        check_writable(args.bad_rows)

    reports = []
    for number, source in enumerate(sources):
        report = _verify(source, args.bad_rows, args.allow_nonfinite)
        reports.append(report)
        if args.json:
            continue
        if len(sources) > 1:
            show([heading(number, source)])
        show(_report_lines(report, source))

    sound = sum(report["ok"] for report in reports)
    is_ok = sound == len(reports)
    if args.json:
        print(json.dumps(reports[0] if len(reports) == 1 else {"ok": is_ok, "sources": reports}, indent=2))
    elif len(reports) > 1:
        show(["", f"{'OK' if is_ok else 'FAILED'}: {sound} of {len(reports)} sources are sound."])
    return 0 if is_ok else 1


def _verify(source: Source, asked_list: Path | None, allow_nonfinite: bool) -> dict[str, Any]:
    findings = check_source(source, allow_nonfinite=allow_nonfinite)
    bad_rows = findings.bad_rows()
    written_list = None
    if len(bad_rows) or (asked_list and findings.is_complete):
        written_list = asked_list or free_name()
        # A source takes one list, so this one must be able to replace the one that it has.
        write_rows(written_list, np.union1d(bad_rows, findings.excluded))
    return {
        "ok": not findings.problems,
        "complete": findings.is_complete,
        "rows": findings.rows,
        "checksums": findings.checksums,
        "bad_rows": len(bad_rows),
        "bad_rows_file": None if written_list is None else str(written_list),
        "problems": [_describe(problem) for problem in findings.problems],
    }


def _describe(problem: Problem) -> dict[str, Any]:
    rows = np.unique(np.concatenate(problem.rows))
    first_rows = rows[:_ROWS_NAMED].tolist()
    return {"kind": problem.kind, "message": problem.message, "rows": len(rows), "first_rows": first_rows}


def _report_lines(report: dict[str, Any], source: Source) -> Iterator[str]:
    for problem in report["problems"][:_PROBLEMS_PRINTED]:
        yield from problem["message"].split("\n")
        others = problem["rows"] - len(problem["first_rows"])
        if problem["rows"]:
            yield f"  Rows: {examples(problem['first_rows'])}" + (f" and {others:,} more" if others else "")
    if len(report["problems"]) > _PROBLEMS_PRINTED:
        yield "More problems are not shown."

    checked = f"{report['rows']:,} rows and {report['checksums']:,} checksums"
    if report["ok"]:
        yield f"OK: checked {checked}."
    else:
        yield f"FAILED: checked {checked}; bad rows: {report['bad_rows']:,}."
    if report["ok"] and not report["checksums"]:
        yield "With no checksums, a changed value that is still finite goes unseen."
    if report["bad_rows"]:
        yield from _advice(report, source)


def _advice(report: dict[str, Any], source: Source) -> Iterator[str]:
    yield f"To leave them out of a new run: Source(..., exclude={report['bad_rows_file']!r})"
    yield f"For a run under way, which exclude would reorder: Source(..., skip_rows={report['bad_rows_file']!r})"
    if source.subsample is not None and source.subsample < 1:
        yield "With exclude, subsample keeps other rows than those that were checked. Verify again without subsample."
    if not report["complete"]:
        yield "The damage kept some checks from running. Verify again, with --exclude and that file."
