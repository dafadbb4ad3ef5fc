"""What the tools print. All of it passes through here, so that no control character in a name reaches the terminal."""

import re
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TextIO

import yaml

from lightning_latents.errors import LatentsWarning, printable

Line = Sequence[str]  # the cells of one line of a table

# The trainer's loader takes more for a number than PyYAML does, such as `1e3`. So all else is quoted.
_PLAIN_WORD = re.compile(r"[^\W\d][\w./-]*|/[\w./-]*")


def show(lines: Iterable[str], stream: TextIO | None = None) -> None:
    """Print lines to stdout. What is not printable, or not in the stream's encoding, is escaped."""
    stream = stream or sys.stdout
    encoding = stream.encoding or "utf-8"
    for line in lines:
        print(printable(line).encode(encoding, "backslashreplace").decode(encoding), file=stream)


def show_message(message: object, prefix: str = "") -> None:
    """Print an error or a warning of ours to stderr. Its own lines are already escaped, and stay lines."""
    show(f"{prefix}{message}".split("\n"), sys.stderr)


@contextmanager
def plain_warnings() -> Iterator[None]:
    """Print each `LatentsWarning` once, as a line without the file and the code that Python would add."""
    shown: set[str] = set()
    show_other = warnings.showwarning

    def show_warning(message: Warning | str, category: type[Warning], *place: Any, **options: Any) -> None:
        if not issubclass(category, LatentsWarning):
            show_other(message, category, *place, **options)
        elif str(message) not in shown:
            shown.add(str(message))
            show_message(message, "warning: ")

    with warnings.catch_warnings():
        warnings.showwarning = show_warning
        yield


@contextmanager
def held_warnings() -> Iterator[list[str]]:
    """Print no warning. When the block ends, the list holds the message of each `LatentsWarning`."""
    messages: list[str] = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", LatentsWarning)
        yield messages
    ours = (str(each.message) for each in caught if issubclass(each.category, LatentsWarning))
    messages += dict.fromkeys(ours)


def aligned(lines: Sequence[Line]) -> Iterator[str]:
    """A table, with each column as wide as its widest cell."""
    escaped = [list(map(printable, line)) for line in lines]
    widths = [max(map(len, column)) for column in zip(*escaped, strict=True)]
    for line in escaped:
        yield "  ".join(map(str.ljust, line, widths)).rstrip()


def yaml_lines(config: Mapping[str, Any]) -> list[str]:
    """A config as lines that `show` leaves as they are, and that the trainer reads back unchanged."""
    encoding = sys.stdout.encoding or "utf-8"
    text = _as_yaml(config, allow_unicode=True)
    fits_encoding = text.encode(encoding, "replace").decode(encoding) == text
    if not fits_encoding or not text.replace("\n", "").isprintable():
        text = _as_yaml(config, allow_unicode=False)
    return text.rstrip().split("\n")


def _as_yaml(config: Mapping[str, Any], *, allow_unicode: bool) -> str:
    return yaml.dump(config, Dumper=_Dumper, sort_keys=False, allow_unicode=allow_unicode, width=2**20)


class _Dumper(yaml.SafeDumper):
    """Writes no anchors, quotes all text but plain words, and keeps a list of plain values on one line."""

    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.Node:
        style = None if _PLAIN_WORD.fullmatch(text) else '"'
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)

    def represent_items(self, items: list[Any]) -> yaml.Node:
        on_one_line = not any(isinstance(item, dict) for item in items)
        return self.represent_sequence("tag:yaml.org,2002:seq", items, on_one_line)


_Dumper.add_representer(str, _Dumper.represent_text)
_Dumper.add_representer(list, _Dumper.represent_items)
