"""`lightning-latents verify`: check sizes, checksums and values, and list the bad rows for `Source(exclude=)`."""

import argparse
import json
import os
from itertools import chain, count
from pathlib import Path
from typing import Any

import numpy as np

from lightning_latents.arrays import Ints
from lightning_latents.cli.sources import add_source_arguments, heading, only_source, sources_from
from lightning_latents.cli.verify.checks import Findings, Problem, check_source
from lightning_latents.config import Source
from lightning_latents.dataset.select.listed import INDEX_HEADER
from lightning_latents.errors import LatentsError, examples

_ROWS_NAMED = 8
_PROBLEMS_PRINTED = 20
_LINES_AT_ONCE = 65536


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
        _check_target(args.bad_rows)
    reports = []
    for number, source in enumerate(sources):
        report, findings = _verify(source, args.bad_rows, args.allow_nonfinite)
        reports.append(report)
        if not args.json:
            if len(sources) > 1:
                print(heading(number, source))
            print(_as_text(report, findings))
    is_ok = all(report["ok"] for report in reports)
    if args.json:
        print(json.dumps(reports[0] if len(reports) == 1 else {"ok": is_ok, "sources": reports}, indent=2))
    elif len(reports) > 1:
        print(f"\n{'OK' if is_ok else 'FAILED'}: {sum(r['ok'] for r in reports)} of {len(reports)} sources are sound.")
    return 0 if is_ok else 1


def _verify(source: Source, path: Path | None, allow_nonfinite: bool) -> tuple[dict[str, Any], Findings]:
    findings = check_source(source, allow_nonfinite=allow_nonfinite)
    bad = findings.bad_rows()
    if len(bad) or (path and findings.is_complete):
        path = path or _free_name()
        # A source takes one list, so this one must be able to replace the one that it has.
        _write_rows(path, np.union1d(bad, findings.excluded))
    else:
        path = None
    report = {
        "ok": not findings.problems,
        "complete": findings.is_complete,
        "rows": findings.rows,
        "checksums": findings.checksums,
        "bad_rows": len(bad),
        "bad_rows_file": path and str(path),
        "problems": [_describe(problem) for problem in findings.problems],
    }
    return report, findings


def _describe(problem: Problem) -> dict[str, Any]:
    rows = np.unique(np.concatenate(problem.rows))
    first = rows[:_ROWS_NAMED].tolist()
    return {"kind": problem.kind, "message": problem.message, "rows": len(rows), "first_rows": first}


def _as_text(report: dict[str, Any], findings: Findings) -> str:
    lines = []
    for problem in report["problems"][:_PROBLEMS_PRINTED]:
        rest = problem["rows"] - len(problem["first_rows"])
        rows = examples(problem["first_rows"]) + (f" and {rest:,} more" if rest else "")
        lines.append(problem["message"] + (f"\n  Rows: {rows}" if rows else ""))
    if len(findings.problems) > _PROBLEMS_PRINTED:
        lines.append("More problems are not shown.")
    checked = f"{report['rows']:,} rows and {report['checksums']:,} checksums"
    if report["ok"]:
        lines.append(f"OK: checked {checked}.")
        if not report["checksums"]:
            lines.append("With no checksums, a changed value that is still finite goes unseen.")
    else:
        lines.append(f"FAILED: checked {checked}; bad rows: {report['bad_rows']:,}.")
    if report["bad_rows"]:
        lines.append(f"To leave them out: Source(..., exclude={report['bad_rows_file']!r})")
        if not report["complete"]:
            lines.append("The damage kept some checks from running. Verify again, with --exclude and that file.")
    return "\n".join(lines)


def _check_target(path: Path) -> None:
    """Before the pass, which may take hours."""
    if path.suffix.lower() in (".json", ".npy"):
        raise LatentsError(f"--bad-rows writes text, but {path} would be read as {path.suffix}. Use .txt.")
    if not os.access(path.parent, os.W_OK | os.X_OK) or (path.exists() and not path.is_file()):
        raise LatentsError(f"Cannot write {path}. Give --bad-rows a file in a folder that exists and is writable.")
    if path.is_file():
        with path.open("rb") as stream:
            if stream.readline(64).strip() not in (b"", INDEX_HEADER.encode()):
                raise LatentsError(f"{path} exists, and is not a list that verify wrote. Give --bad-rows a new file.")


def _free_name() -> Path:
    """An earlier list may be in use, for other data."""
    names = chain(["bad-rows.txt"], (f"bad-rows-{number}.txt" for number in count(2)))
    return Path(next(name for name in names if not os.path.lexists(name)))


def _write_rows(path: Path, rows: Ints) -> None:
    # A list that was cut short would pass for a whole one.
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("w") as stream:
            stream.write(f"{INDEX_HEADER}\n")
            for start in range(0, len(rows), _LINES_AT_ONCE):
                stream.writelines(f"{row}\n" for row in rows[start : start + _LINES_AT_ONCE].tolist())
        partial.replace(path)
    except OSError as error:
        raise LatentsError(f"Cannot write {path}: {error.strerror}. Choose another file with --bad-rows.") from error
    finally:
        if os.path.lexists(partial):
            partial.unlink()
