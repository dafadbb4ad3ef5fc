"""Build the datasets that a config names by `class_path`. The order depends on their lengths."""

from typing import Any

from jsonargparse import ArgumentError, ArgumentParser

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
        return _build(name, sources)
    if isinstance(sources, dict) and "path" in sources:
        return sources | {"path": build_datasets(sources["path"], is_allowed)}
    return sources


def _build(name: str, description: dict[str, Any]) -> Any:
    """With the trainer's own parser, so that the arguments mean the same here and there."""
    import_from_working_folder()
    parser = ArgumentParser(exit_on_error=False)
    parser.add_argument("--dataset", type=MapDataset)
    try:
        return parser.instantiate_classes(parser.parse_object({"dataset": description})).dataset
    except (ArgumentError, ValueError) as error:
        raise LatentsError(f"Cannot build the dataset {name}. Correct the config:", *str(error).split("\n")) from error
