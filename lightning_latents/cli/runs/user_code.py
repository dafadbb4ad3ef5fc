"""Build the datasets and the functions that a config names. Those of the user's own need permission."""

from collections.abc import Callable
from typing import Any

from jsonargparse import ArgumentError, ArgumentParser

from lightning_latents import transforms
from lightning_latents.cli.config_file import dataset_class, import_from_working_folder
from lightning_latents.config import MapDataset
from lightning_latents.errors import LatentsError


def build_datasets(sources: Any, is_allowed: bool) -> Any:
    """A split's sources as a config gives them, with each dataset's description replaced by the dataset."""
    if isinstance(sources, list):
        return [build_datasets(source, is_allowed) for source in sources]
    name = dataset_class(sources)
    if name and not is_allowed:
        raise LatentsError(
            f"The config names the dataset {name}, and the order depends on its length. Building it runs its code: "
            "pass --allow-import if you trust the config."
        )
    if name:
        return _build(f"the dataset {name}", sources, MapDataset)
    if isinstance(sources, dict) and "path" in sources:
        return sources | {"path": build_datasets(sources["path"], is_allowed)}
    return sources


def build_functions(setting: str, given: Any, is_allowed: bool) -> Any:
    """A setting's function, or its list of them. Each is an import path, or a `class_path` with its `init_args`."""
    if isinstance(given, list):
        return [build_functions(setting, each, is_allowed) for each in given]
    name = str(given.get("class_path") if isinstance(given, dict) else given)
    if not is_allowed and not _is_ready_transform(name, given):
        raise LatentsError(
            f"The config names {name} as {setting}. Measuring it runs its code: pass --allow-import if you trust the "
            "config."
        )
    return _build(name, given, Callable[..., Any])


def _is_ready_transform(name: str, given: Any) -> bool:
    """Whether it is one of ours, whose arguments name no further code."""
    module, _, class_name = name.rpartition(".")
    is_ours = module == transforms.__name__ and class_name in transforms.__all__
    return is_ours and isinstance(given, dict) and "class_path" not in repr(given.get("init_args"))


def _build(name: str, description: Any, kind: Any) -> Any:
    """With the trainer's own parser, so that the arguments mean the same here and there."""
    import_from_working_folder()
    parser = ArgumentParser(exit_on_error=False)
    parser.add_argument("--value", type=kind)
    try:
        return parser.instantiate_classes(parser.parse_object({"value": description})).value
    except (ArgumentError, ValueError) as error:
        raise LatentsError(f"Cannot build {name}. Correct the config:", *str(error).split("\n")) from error
