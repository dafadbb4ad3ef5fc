"""Read the YAML files that the tools take. Nothing that a file names is imported or called."""

import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from lightning_latents.errors import LatentsError, examples
from lightning_latents.formats.tables.text.saved_text import to_utf8
from lightning_latents.trainer.splits import SPLITS


@dataclass(frozen=True)
class ConfigFile:
    """A LightningCLI config, or a file with the arguments of a DataModule, of one `Source` or of several."""

    path: str
    data: dict[str, Any]  # the arguments of the DataModule or of the one source
    trainer: dict[str, Any]
    listed: list[Any] | None  # the sources, if the file is a plain list of them

    def sources(self, split: str | None) -> list[dict[str, Any]]:
        """The arguments of each source of a split, by default the first that the file has."""
        splits = [] if "path" in self.data else [name for name in SPLITS if self.data.get(name)]
        if split and split not in splits:
            raise LatentsError(f"{self.path} has no `data.{split}`. It has {examples(splits) or 'no splits'}.")
        if not splits:
            return [self._source(item) for item in self.listed or [self.data]]
        chosen = self.data[split or splits[0]]
        items = chosen if isinstance(chosen, list) else [chosen]
        return [self._source({"path": item} if isinstance(item, str) else item) for item in items]

    def _source(self, item: object) -> dict[str, Any]:
        arguments = _settings(_inside(item, "init_args"))
        dataset = dataset_class(item) or dataset_class(arguments.get("path"))
        if dataset:
            raise LatentsError(
                f"{self.path} names the dataset {dataset}, but this command reads files and runs none of your code. "
                "Give it the path of the files, or choose another source with --source."
            )
        if "path" not in arguments:
            found = f"only {examples(arguments)}" if arguments else "no settings"
            raise LatentsError(
                f"{self.path} holds {found}. It needs `path:` and other arguments of a Source, or `data.train`."
            )
        return arguments


def read_config(path: str) -> ConfigFile:
    try:
        content = Path(path).expanduser().read_bytes()
    except OSError as error:
        raise LatentsError(f"Cannot read {path}: {error.strerror}. Correct the path.") from error
    config = parse_yaml(to_utf8(content, path).decode(), path)
    data = _inside(_inside(config, "data"), "init_args")
    trainer = _settings(config).get("trainer")
    return ConfigFile(path, _settings(data), _settings(trainer), data if isinstance(data, list) else None)


def dataset_class(item: object) -> str | None:
    """The `class_path` of a source that is a dataset of the user's own."""
    name = str(_settings(item).get("class_path", ""))
    is_ours = name == "Source" or name.startswith("lightning_latents.")
    return name if name and not is_ours else None


def import_from_working_folder() -> None:
    """An installed command does not look in the working directory, where the user's modules usually are."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())


def parse_yaml(text: str, label: str) -> Any:
    """Parse with the trainer's own loader, so that `1e-3` means the same here and there."""
    from jsonargparse import get_loader

    try:
        return get_loader("yaml")(text)
    except (yaml.YAMLError, RecursionError) as error:
        # The parser's own message quotes the line, which may hold a secret.
        mark = getattr(error, "problem_mark", None)
        place = f" at line {mark.line + 1}, column {mark.column + 1}" if mark else ""
        problem = getattr(error, "problem", None) or "it holds control characters, or is nested too deeply"
        raise LatentsError(f"{label} is not valid YAML{place}: {problem}. Correct it.") from error


def _inside(config: Any, name: str) -> Any:
    """The section of this name, if there is one. The arguments of a `Source` have no sections."""
    settings = _settings(config)
    return settings[name] if name in settings and "path" not in settings else config


def _settings(section: object) -> dict[str, Any]:
    """A section without its nulls: a saved config spells out every default as one."""
    if not isinstance(section, Mapping):
        return {}
    return {name: value for name, value in section.items() if value is not None}
