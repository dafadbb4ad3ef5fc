"""Run the examples of a page from top to bottom, in the working directory, and check what they print.

- A `python` block shares its names with the page's earlier ones. Each `print(...)` ends in a comment with its output.
- An `sh` block of our tools' commands is followed by a `text` block with its output, where `...` stands for any text.
  Other `sh` blocks, which train or install, are not run here.
- A `yaml` block with a `data` section is built into a DataModule, as the command line would build it.
  If its first line is a comment such as `# config.yaml`, it is also written to that file.
"""

import doctest
import io
import re
import shlex
from contextlib import redirect_stdout
from dataclasses import dataclass, field
from pathlib import Path

import yaml
from jsonargparse import ArgumentParser

from lightning_latents import LatentDataModule
from lightning_latents.cli import main
from tests.support.commands import ROOT

_BLOCK = re.compile(r"^```(\w+)\n(.*?)^```", re.MULTILINE | re.DOTALL)
_TOOL = re.compile(r"lightning-latents (inspect|verify|stats|pack|trace|plan) ")
_FILE_NAME = re.compile(r"# (\w+\.yaml)\n")


@dataclass
class Results:
    """What a page's examples made."""

    names: dict
    modules_in_python: list = field(default_factory=list)
    modules_in_yaml: list = field(default_factory=list)


def read(page):
    return (ROOT / page).read_text(encoding="utf-8")


def run(page, *, given=None, replacing=None, module=None):
    """`given` has the names that the page takes for granted, and `replacing` swaps its placeholders for real values.

    With a `module`, the page runs in that, so that its YAML can name its classes.
    """
    text = read(page)
    for placeholder, value in (replacing or {}).items():
        assert placeholder in text
        text = text.replace(placeholder, value)

    results = Results(vars(module) if module else {"__name__": "example", **(given or {})})
    blocks = _BLOCK.findall(text)
    for (language, code), following in zip(blocks, [*blocks[1:], ("", "")], strict=True):
        if language == "python":
            _run_python(code, page, results)
        elif language == "sh" and _TOOL.match(code):
            assert following[0] == "text", f"{page} does not show the output of:\n{code}"
            _run_commands(code, shown=following[1])
        elif language == "yaml" and "data" in yaml.safe_load(code):
            results.modules_in_yaml.append(_build(yaml.safe_load(code)["data"]))
            named = _FILE_NAME.match(code)
            if named:
                Path(named[1]).write_text(code, encoding="utf-8")
    return results


def _run_python(code, page, results):
    earlier = results.names.get("data")
    with redirect_stdout(io.StringIO()) as printed:
        exec(compile(code, f"an example in {page}", "exec"), results.names)
    if "print(" in code:
        assert printed.getvalue().splitlines() == re.findall(r"print\(.*\)  # (.*)", code)
    if results.names.get("data") is not earlier:
        results.modules_in_python.append(results.names["data"])


def _run_commands(code, shown):
    assert shown.replace("...", "").strip()
    with redirect_stdout(io.StringIO()) as printed:
        for command in code.replace("\\\n", " ").splitlines():
            assert main(shlex.split(command, comments=True)[1:]) == 0
    matches = doctest.OutputChecker().check_output(shown, printed.getvalue(), doctest.ELLIPSIS)
    assert matches, f"{code}printed:\n{printed.getvalue()}"


def _build(section):
    parser = ArgumentParser(exit_on_error=False)
    parser.add_class_arguments(LatentDataModule, "data")
    instantiate = getattr(parser, "instantiate", None) or parser.instantiate_classes
    return instantiate(parser.parse_object({"data": section})).data
