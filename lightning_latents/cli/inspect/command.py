"""`lightning-latents inspect`: what a source holds, and a config to start from."""

import argparse
import dataclasses
import json
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import yaml

from lightning_latents.cli.inspect.config import Suggestion
from lightning_latents.cli.inspect.fields import Sampled, sample_field
from lightning_latents.cli.inspect.paths import Found, find_source
from lightning_latents.cli.sources import add_source_arguments, heading, sources_from
from lightning_latents.dataset.dataset import LatentDataset
from lightning_latents.dataset.fields.reader import sample_rows
from lightning_latents.dataset.select.downloads import stored_bytes
from lightning_latents.dataset.views import main_table
from lightning_latents.errors import LatentsError
from lightning_latents.formats.samples.folder import FolderTable
from lightning_latents.formats.tables.text_table import TextTable
from lightning_latents.storage.remote.ranges import probing

_BATCH_SIZE = 32


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def run(args: argparse.Namespace) -> int:
    sources = sources_from(args)
    with probing():
        reports = [_report(find_source(source)) for source in sources]
    if args.json:
        print(json.dumps(reports[0] if len(reports) == 1 else {"sources": reports}))
        return 0
    encoding = sys.stdout.encoding or "utf-8"
    texts = ["\n".join(_as_text(report, encoding)) for report in reports]
    if len(texts) > 1:
        texts = [f"{heading(number, sources[number])}\n{text}" for number, text in enumerate(texts)]
    print("\n\n".join(texts).encode(encoding, "backslashreplace").decode(encoding))
    return 0


def _report(found: Found) -> dict[str, Any]:
    source, opened, table = found.source, found.opened, found.opened.table
    rows, keys, main = sample_rows(opened), table.keys(), main_table(table)
    sampled = {name: sample_field(table, name, rows) for name in table.fields}
    first_key = None if keys is None else keys[0].as_py()
    train, data, notes = _plain(source), {"batch_size": _BATCH_SIZE}, list(found.notes)

    if source.fields is None and not source.flatten and not any(join.fields for join in source.join or ()):  # type: ignore[union-attr]
        suggestion = Suggestion(sampled, first_key or "", table.format, source.allow_pickle)
        notes += suggestion.notes
        if suggestion.fields and not suggestion.is_default:
            train["fields"] = suggestion.fields if any(suggestion.fields.values()) else list(suggestion.fields)
        if suggestion.where:
            train["where"] = f"({source.where}) and {suggestion.where}" if source.where else suggestion.where
            rows = rows[[all(sampled[name].sizes[at] for name in suggestion.filled) for at in range(len(rows))]]
        extras = {"bucket_by": suggestion.bucket_by, "device_transforms": suggestion.transforms}
        data |= {name: value for name, value in extras.items() if value}  # type: ignore[misc]
    splits = {"train": train} | ({"val": train | {"path": found.val}} if found.val else {})

    # Open the config on the sampled rows alone, so that a suggested filter scans nothing.
    trial = train | {"rows": rows, "exclude": None, "where": None, "subsample": None}
    batch = {}
    try:
        batch = LatentDataset(trial).schema
    except LatentsError as error:
        if source.fields is not None:
            raise
        notes.append(f"The config does not open as it is. {error}")
    is_file_per_row = isinstance(main, FolderTable)
    size = sum(file.size for file in main.origins) if isinstance(main, TextTable) else stored_bytes(main.file_sets())
    return {
        "path": table.label,
        "format": table.format,
        "rows": table.rows,
        "selected_rows": opened.selection.count,
        "shards": None if is_file_per_row else len(table.shard_rows),
        "bytes": None if is_file_per_row else size,
        "first_key": first_key,
        "provenance": table.provenance,
        "fingerprint": opened.fingerprint,
        "fields": {name: _describe(field) for name, field in sampled.items()},
        "batch": {
            name: {"dtype": getattr(own.dtype, "__name__", str(own.dtype).removeprefix("torch.")), "shape": own.shape}
            for name, own in batch.items()
        },
        "notes": notes,
        "config": {"data": splits | data},
    }


def _describe(field: Sampled) -> dict[str, Any]:
    return {
        "dtype": "pickle" if field.stored.pickled else field.stored.dtype or field.stored.kind,
        "shape": field.shape,
        "bytes": [min(field.sizes), max(field.sizes)] if field.sizes else None,
        "example": field.example(),
        "by_default": field.stored.by_default and not field.stored.pickled,
    }


def _plain(value: Any) -> Any:
    """Config objects as dicts and lists, without the settings that are at their defaults."""
    if dataclasses.is_dataclass(value):
        settings = ((field, getattr(value, field.name)) for field in dataclasses.fields(value))
        return {field.name: _plain(own) for field, own in settings if own != field.default} or None
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    return list(map(_plain, value)) if isinstance(value, list | tuple) else value


def _as_text(report: Mapping[str, Any], encoding: str) -> Iterator[str]:
    selected = "" if report["selected_rows"] == report["rows"] else f" ({report['selected_rows']:,} selected)"
    facts = {
        "path": report["path"],
        "format": report["format"],
        "rows": f"{report['rows']:,}{selected}",
        "shards": "a file per row" if report["shards"] is None else f"{report['shards']:,} ({report['bytes']:,} bytes)",
        "first key": report["first_key"],
        "provenance": json.dumps(report["provenance"]) if report["provenance"] else None,
        "fingerprint": report["fingerprint"],
    }
    yield from _aligned([(name, value) for name, value in facts.items() if value is not None])
    yield ""
    lines = [("stored field", "dtype", "shape", "bytes", "example")]
    for name, field in report["fields"].items():
        sizes = " to ".join(f"{size:,}" for size in sorted(set(field["bytes"] or ())))
        lines.append((name, field["dtype"], _shape(field["shape"]), sizes, field["example"] or ""))
    yield from _aligned(lines)
    if batch := [(name, field["dtype"], _shape(field["shape"])) for name, field in report["batch"].items()]:
        yield ""
        yield from _aligned([("batch field", "dtype", "shape"), *batch])
    yield "\n# A config to start from. Shapes and sizes come from a sample of rows."
    yield from (f"# {_safe(note)}" for note in report["notes"])
    text = _as_yaml(report["config"], allow_unicode=True)
    is_safe = text.replace("\n", "").isprintable() and text.encode(encoding, "replace").decode(encoding) == text
    yield (text if is_safe else _as_yaml(report["config"], allow_unicode=False)).rstrip()


def _shape(shape: Sequence[int | None] | None) -> str:
    return "" if shape is None else f"({', '.join('?' if size is None else str(size) for size in shape)})"


def _safe(text: str) -> str:
    """Control codes in a name must not reach the terminal."""
    return text if text.isprintable() else ascii(text)


def _aligned(lines: Sequence[Sequence[str]]) -> Iterator[str]:
    cells = [list(map(_safe, line)) for line in lines]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ("  ".join(map(str.ljust, line, widths)).rstrip() for line in cells)


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.Node:
        """The trainer's loader takes more for a number than PyYAML does, such as `1e3`."""
        is_word = re.fullmatch(r"[^\W\d][\w./-]*|/[\w./-]*", text)
        return self.represent_scalar("tag:yaml.org,2002:str", text, None if is_word else '"')

    def represent_items(self, items: list[Any]) -> yaml.Node:
        return self.represent_sequence("tag:yaml.org,2002:seq", items, not any(isinstance(x, dict) for x in items))


_Dumper.add_representer(str, _Dumper.represent_text)
_Dumper.add_representer(list, _Dumper.represent_items)


def _as_yaml(config: Mapping[str, Any], *, allow_unicode: bool) -> str:
    return yaml.dump(config, Dumper=_Dumper, sort_keys=False, allow_unicode=allow_unicode, width=2**20)
