"""The arguments with which every tool names a source: a path or a YAML file, and flags that override it."""

import argparse
from collections.abc import Sequence
from typing import Any, get_args

from lightning_latents.cli.config_file import parse_yaml, read_config
from lightning_latents.config import Source, as_sources
from lightning_latents.errors import LatentsError, examples
from lightning_latents.formats.base import FileLayout
from lightning_latents.trainer.splits import SPLITS

_PLAIN_FLAGS = (
    "format",
    "layout",
    "where",
    "rows",
    "exclude",
    "subsample",
    "block_size",
    "stride",
    "flatten",
    "cache_dir",
    "allow_pickle",
)


def add_source_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "path", metavar="PATH", help="a file, folder, glob or URL; or a .yaml file with the arguments of a Source"
    )
    add = parser.add_argument_group("training config", "These choose among its sources.").add_argument
    add("--split", choices=SPLITS, help="the sources to read (default: the first of these that the config has)")
    add("--source", metavar="NUMBER", type=int, help="one source of a list, counting from 0")
    add = parser.add_argument_group("source", "These override the YAML file.").add_argument
    add("--format", help="the file format, where detection is not enough")
    add("--layout", choices=get_args(FileLayout), help="rows along the first axis, or a row per file or HDF5 group")
    add("--fields", help="names with commas between, or YAML such as '{z: {name: latent, dtype: float16}}'")
    add("--join", action="append", help="a table or dataset, or YAML such as '{path: labels.csv, key: name}'")
    add("--where", metavar="EXPRESSION", help="keep the rows that pass, such as 'height >= 256'")
    add("--rows", metavar="FILE", help="keep the rows that this file lists")
    add("--exclude", metavar="FILE", help="leave out the rows that this file lists")
    add("--subsample", type=float, metavar="FRACTION", help="keep this fraction of the rows")
    add("--block-size", type=int, metavar="TOKENS", help="cut a token stream into rows of this length")
    add("--stride", type=int, metavar="TOKENS", help="start a block every so many tokens")
    add("--documents", metavar="true|ID", help="true if the files record where documents end, or the id that ends one")
    add("--flatten", action="store_true", default=None, help="read [N, T, ...] fields as N * T rows")
    add("--cache-dir", metavar="FOLDER", help="the node's cache folder")
    add("--allow-pickle", action="store_true", default=None, help="decode pickled values, which can run any code")


def sources_from(args: argparse.Namespace) -> tuple[Source, ...]:
    """The sources that the arguments name, with the flags applied to each."""
    is_config = args.path.lower().endswith((".yaml", ".yml")) and "://" not in args.path
    if args.split and not is_config:
        raise LatentsError(f"--split chooses from a training config, but {args.path} is no YAML file. Leave it out.")
    listed = read_config(args.path).sources(args.split) if is_config else [{"path": args.path}]
    if args.source is not None:
        if not 0 <= args.source < len(listed):
            raise LatentsError(f"--source takes 0 to {len(listed) - 1} for {args.path}, not {args.source}.")
        listed = [listed[args.source]]

    overrides = _overrides(args)
    sources = as_sources([arguments | overrides for arguments in listed])
    if args.rows or args.exclude:
        only_source(sources, "a list of rows belongs to one")
    return sources


def only_source(sources: Sequence[Source], reason: str) -> Source:
    """The one source. `reason` says why there must not be several."""
    if len(sources) > 1:
        choices = examples([f"{number}: {source.name or source.path}" for number, source in enumerate(sources)], 30)
        raise LatentsError(f"The config lists {len(sources)} sources, but {reason}. Choose with --source: {choices}.")
    return sources[0]


def heading(number: int, source: Source) -> str:
    """The line above each source's result, where there are several."""
    return f"# Source {number}: {source.name or source.path!a}"


def _overrides(args: argparse.Namespace) -> dict[str, Any]:
    """The arguments of `Source` that flags give."""
    overrides = {name: getattr(args, name) for name in _PLAIN_FLAGS if getattr(args, name) is not None}
    if args.fields is not None:
        overrides["fields"] = _parse_fields(args.fields)
    if args.documents is not None:
        overrides["documents"] = parse_yaml(args.documents, "--documents")
    if args.join is not None:
        overrides["join"] = [parse_yaml(join, "--join") if join.startswith("{") else join for join in args.join]
    return overrides


def _parse_fields(text: str) -> Any:
    if text.lstrip().startswith(("{", "[")):
        return parse_yaml(text, "--fields")
    return [name.strip() for name in text.split(",") if name.strip()]
