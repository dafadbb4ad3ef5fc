"""The arguments with which every tool names a source: a path or a YAML file, and flags that override it."""

import argparse
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lightning_latents.config import Source, as_sources
from lightning_latents.errors import LatentsError, examples
from lightning_latents.formats.tables.saved_text import to_utf8

_SPLITS = ("train", "val", "test", "predict")
_PLAIN_FLAGS = (
    "format",
    "layout",
    "where",
    "rows",
    "exclude",
    "subsample",
    "block_size",
    "flatten",
    "cache_dir",
    "allow_pickle",
)


def add_source_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "path", metavar="PATH", help="a file, folder, glob or URL; or a .yaml file with the arguments of a Source"
    )
    add = parser.add_argument_group("training config", "These choose among its sources.").add_argument
    add("--split", choices=_SPLITS, help="the sources to read (default: the first of these that the config has)")
    add("--source", metavar="NUMBER", type=int, help="one source of a list, counting from 0")
    add = parser.add_argument_group("source", "These override the YAML file.").add_argument
    add("--format", help="the file format, where detection is not enough")
    add("--layout", choices=["stacked", "samples"], help="rows along each array's first axis, or a row per file")
    add("--fields", help="names with commas between, or YAML such as '{z: {name: latent, dtype: float16}}'")
    add("--join", action="append", help="a table or dataset, or YAML such as '{path: labels.csv, key: name}'")
    add("--where", metavar="EXPRESSION", help="keep the rows that pass, such as 'height >= 256'")
    add("--rows", metavar="FILE", help="keep the rows that this file lists")
    add("--exclude", metavar="FILE", help="leave out the rows that this file lists")
    add("--subsample", type=float, metavar="FRACTION", help="keep this fraction of the rows")
    add("--block-size", type=int, metavar="TOKENS", help="cut a token stream into rows of this length")
    add("--flatten", action="store_true", default=None, help="read [N, T, ...] fields as N * T rows")
    add("--cache-dir", metavar="FOLDER", help="the node's cache folder")
    add("--allow-pickle", action="store_true", default=None, help="decode pickled values, which can run any code")


def sources_from(args: argparse.Namespace) -> tuple[Source, ...]:
    is_config = args.path.lower().endswith((".yaml", ".yml")) and "://" not in args.path
    if not is_config and args.split:
        raise LatentsError(f"--split chooses from a training config, but {args.path} is no YAML file. Leave it out.")
    listed = _read_config(args.path, args.split) if is_config else [{"path": args.path}]
    if args.source is not None:
        if not 0 <= args.source < len(listed):
            raise LatentsError(f"--source takes 0 to {len(listed) - 1} for {args.path}, not {args.source}.")
        listed = [listed[args.source]]
    arguments = {name: value for name in _PLAIN_FLAGS if (value := getattr(args, name)) is not None}
    if args.fields is not None:
        is_yaml = args.fields.lstrip().startswith(("{", "["))
        names = [name.strip() for name in args.fields.split(",") if name.strip()]
        arguments["fields"] = _parse_yaml(args.fields, "--fields") if is_yaml else names
    if args.join is not None:
        arguments["join"] = [_parse_yaml(join, "--join") if join.startswith("{") else join for join in args.join]
    sources = as_sources([own | arguments for own in listed])
    if args.rows or args.exclude:
        only_source(sources, "a list of rows belongs to one")
    return sources


def only_source(sources: Sequence[Source], reason: str) -> Source:
    if len(sources) > 1:
        choices = examples([f"{number}: {source.name or source.path}" for number, source in enumerate(sources)], 30)
        raise LatentsError(f"The config lists {len(sources)} sources, but {reason}. Choose with --source: {choices}.")
    return sources[0]


def heading(number: int, source: Source) -> str:
    """Stands above each source's result, where there are several."""
    return f"# Source {number}: {source.name or source.path!a}"


def read_yaml(path: str) -> Any:
    try:
        return _parse_yaml(to_utf8(Path(path).expanduser().read_bytes(), path).decode(), path)
    except OSError as error:
        raise LatentsError(f"Cannot read {path}: {error.strerror}. Correct the path.") from error


def _read_config(path: str, split: str | None) -> list[dict[str, Any]]:
    """Each source's arguments: from the whole file, or from a split of a LightningCLI config."""
    config = _section(_section(read_yaml(path), "data"), "init_args")
    splits = [name for name in _SPLITS if isinstance(config, Mapping) and config.get(name) and "path" not in config]
    if split and split not in splits:
        raise LatentsError(f"{path} has no `data.{split}`. It has {examples(splits) or 'no splits'}.")
    if splits:
        config = config[split or splits[0]]
    sources = []
    for item in config if isinstance(config, list) else [config]:
        item = {"path": item} if splits and isinstance(item, str) else _section(item, "init_args")
        if not isinstance(item, Mapping) or "path" not in item:
            found = f"only {examples(item)}" if isinstance(item, Mapping) and item else "no settings"
            raise LatentsError(
                f"{path} holds {found}. It needs `path:` and other arguments of a Source, or `data.train`."
            )
        sources.append(dict(item))
    return sources


def _section(config: Any, name: str) -> Any:
    return config[name] if isinstance(config, Mapping) and name in config and "path" not in config else config


def _parse_yaml(text: str, label: str) -> Any:
    import yaml
    from jsonargparse import get_loader

    try:
        # The trainer's own loader, so that `1e-3` means the same here and there.
        return get_loader("yaml")(text)
    except (yaml.YAMLError, RecursionError) as error:
        # The parser's own message quotes the line, which may hold a secret.
        mark = getattr(error, "problem_mark", None)
        place = f" at line {mark.line + 1}, column {mark.column + 1}" if mark else ""
        problem = getattr(error, "problem", None) or "it holds control characters, or is nested too deeply"
        raise LatentsError(f"{label} is not valid YAML{place}: {problem}. Correct it.") from error
