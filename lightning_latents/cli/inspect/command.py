"""`lightning-latents inspect`: what a source holds, and a config to start from."""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lightning_latents.cli.inspect.config import tried_config
from lightning_latents.cli.inspect.fields import SampledField, sample_field
from lightning_latents.cli.inspect.paths import Found, find_source
from lightning_latents.cli.inspect.text import report_lines
from lightning_latents.cli.inspect.uneven.plot import plot
from lightning_latents.cli.inspect.uneven.report import unevenness
from lightning_latents.cli.inspect.uneven.spread import Spread
from lightning_latents.cli.output import held_warnings, show, show_message
from lightning_latents.cli.plots import check_plot
from lightning_latents.cli.sources import add_source_arguments, heading, sources_from
from lightning_latents.dataset.fields.reader import sample_rows
from lightning_latents.dataset.fields.schema import FieldSchema
from lightning_latents.dataset.views import main_table
from lightning_latents.formats.base import Table
from lightning_latents.storage.remote.ranges import probing


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    parser.add_argument(
        "--plot", metavar="FILE", type=Path, help="also draw how lengths or shapes are spread, as .png, .svg or .pdf"
    )


def run(args: argparse.Namespace) -> int:
    if args.plot:
        check_plot(args.plot)
    sources = sources_from(args)
    with probing():
        reports, spreads = zip(*(_report(find_source(source)) for source in sources), strict=True)
    if args.plot:
        _plot(args.plot, spreads)
    for report in reports:
        for message in report["warnings"]:
            show_message(message, "warning: ")

    if args.json:
        print(json.dumps(reports[0] if len(reports) == 1 else {"sources": reports}))
        return 0
    for number, report in enumerate(reports):
        if number:
            print()
        if len(reports) > 1:
            show([heading(number, sources[number])])
        show(report_lines(report))
    return 0


def _plot(path: Path, spreads: Sequence[list[Spread]]) -> None:
    """`spreads` has a list for each source."""
    titled: dict[str, Spread] = {}
    for number, own in enumerate(spreads):
        titled |= {f"source {number}: {each.name}" if len(spreads) > 1 else each.name: each for each in own}
    if titled:
        plot(path, titled)
    else:
        show_message(f"{path} is not written, since no field was seen to differ in shape.", "warning: ")


def _report(found: Found) -> tuple[dict[str, Any], list[Spread]]:
    table = found.opened.table
    main = main_table(table)
    keys = table.keys()
    first_key = None if keys is None else keys[0].as_py()
    size = _size(main)
    rows = sample_rows(found.opened.served)
    with held_warnings() as field_warnings:
        sampled = {name: sample_field(table, name, rows) for name in table.fields}
    config = tried_config(found, sampled, rows, first_key or "", size)
    uneven = unevenness(config, found.opened, has_shards=size is not None)
    report = {
        "path": table.label,
        "format": table.format,
        "layout": getattr(main, "layout", None),
        "rows": table.rows,
        "selected_rows": found.opened.selection.count,
        "shards": None if size is None else len(table.shard_rows),
        "bytes": size,
        "first_key": first_key,
        "provenance": table.provenance,
        "fingerprint": found.opened.fingerprint,
        "fields": {name: _describe_stored(field) for name, field in sampled.items()},
        "batch": {name: _describe_in_batch(field) for name, field in config.schema.items()},
        "spread": uneven.described,
        "alternatives": uneven.alternatives,
        "notes": [*found.notes, *config.notes, *uneven.notes],
        "warnings": list(dict.fromkeys([*found.warnings, *field_warnings, *config.warnings])),
        "config": None if config.data is None else {"data": config.data},
    }
    return report, uneven.spreads


def _size(table: Table) -> int | None:
    """The bytes of the user's files, or None with a file per row."""
    files = table.user_files()
    if files is None:
        return None
    return sum({file.label: file.size for file in files}.values())


def _describe_stored(field: SampledField) -> dict[str, Any]:
    stored = field.stored
    return {
        "dtype": "pickle" if stored.pickled else stored.dtype or stored.kind,
        "shape": field.shape,
        "bytes": [min(field.sizes), max(field.sizes)] if field.sizes else None,
        "example": field.example(),
        "by_default": stored.by_default and not stored.pickled,
    }


def _describe_in_batch(field: FieldSchema) -> dict[str, Any]:
    dtype = field.dtype.__name__ if isinstance(field.dtype, type) else str(field.dtype).removeprefix("torch.")
    return {"dtype": dtype, "shape": field.shape}
