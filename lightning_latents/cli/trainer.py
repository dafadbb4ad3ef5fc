"""`fit`, `validate`, `test` and `predict`: LightningCLI, with `LatentDataModule` as the default for `data`."""

from typing import Any

from jsonargparse import Namespace
from lightning.pytorch import LightningModule
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI, instantiate_class
from torch.utils.data import Dataset, Subset

from lightning_latents.cli.config_file import dataset_class, import_from_working_folder
from lightning_latents.errors import LatentsError
from lightning_latents.loading.options import FUNCTION_OPTIONS
from lightning_latents.trainer.datamodule import LatentDataModule
from lightning_latents.trainer.splits import SPLITS

_OUR_DATA = "lightning_latents.LatentDataModule"


class _CLI(LightningCLI):
    """Lightning's command line, with our data module as the default."""

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.set_defaults({"data": {"class_path": _OUR_DATA}})

    def before_instantiate_classes(self) -> None:
        config: Any = self.config[str(self.subcommand)]
        data = config.get("data")
        if data and data.class_path == _OUR_DATA and not any(data.get(f"init_args.{split}") for split in SPLITS):
            config["data"] = None  # the model brings its own loaders

    def instantiate_classes(self) -> None:
        try:
            super().instantiate_classes()
        except ValueError as error:
            # jsonargparse buries the cause under a copy of the whole config.
            cause = _our_cause(error) or self._mistake_in_data()
            if cause:
                self.parser.exit(2, f"error: {cause}\n")
            raise

    def _mistake_in_data(self) -> LatentsError | None:
        """Where an argument may have several types, jsonargparse keeps only the text of our error. So ask again."""
        config: Any = self.config[str(self.subcommand)]
        if config.get("data.class_path") != _OUR_DATA:  # a subclass may mean something else by these names
            return None
        arguments = _as_plain(config.get("data.init_args") or {})
        arguments |= {split: _with_stand_ins(arguments.get(split)) for split in SPLITS}
        try:
            for name in FUNCTION_OPTIONS:
                _build_our_transforms(arguments.pop(name, None))
            LatentDataModule(**arguments)
        except LatentsError as error:
            return error
        return None


def _our_cause(error: BaseException | None) -> LatentsError | None:
    while error is not None and not isinstance(error, LatentsError):
        error = error.__cause__
    return error


def _with_stand_ins(sources: Any) -> Any:
    """An empty dataset takes the place of each of the user's own, since building one may be slow."""
    if dataset_class(sources):
        return Subset(Dataset(), [])
    if isinstance(sources, dict) and "path" in sources:
        return sources | {"path": _with_stand_ins(sources["path"])}
    return list(map(_with_stand_ins, sources)) if isinstance(sources, list) else sources


def _build_our_transforms(configs: Any) -> None:
    """The user's own classes are left alone, since building one may be slow."""
    for config in configs if isinstance(configs, list) else [configs]:
        if isinstance(config, dict) and config.get("class_path", "").startswith("lightning_latents."):
            instantiate_class((), config)


def _as_plain(value: Any) -> Any:
    """jsonargparse's namespaces as dicts, at any depth."""
    if isinstance(value, Namespace):
        value = value.as_dict()
    if isinstance(value, dict):
        return {key: _as_plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_plain(item) for item in value]
    return value


def run_trainer(arguments: list[str] | None) -> None:
    import_from_working_folder()
    _CLI(
        LightningModule,
        subclass_mode_model=True,
        save_config_kwargs={"overwrite": True},  # a resumed run writes to the same folder
        parser_kwargs={"prog": "lightning-latents"},
        args=arguments,
    )
