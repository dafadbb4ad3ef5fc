"""`fit`, `validate`, `test` and `predict`: LightningCLI, with `LatentDataModule` as the default for `data`."""

import os
import sys
from traceback import walk_tb
from typing import Any

from lightning.pytorch import LightningModule
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

from lightning_latents.errors import LatentsError

_OUR_DATA = "lightning_latents.LatentDataModule"


class _CLI(LightningCLI):
    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.set_defaults({"data": {"class_path": _OUR_DATA}})

    def before_instantiate_classes(self) -> None:
        config: Any = self.config[str(self.subcommand)]
        data = config.get("data")
        splits = ("train", "val", "test", "predict")
        if data and data.class_path == _OUR_DATA and not any(data.get(f"init_args.{split}") for split in splits):
            config["data"] = None  # the model brings its own loaders

    def instantiate_classes(self) -> None:
        try:
            super().instantiate_classes()
        except ValueError as error:
            # jsonargparse buries the cause under a copy of the whole config.
            if cause := _our_cause(error):
                self.parser.exit(2, f"error: {cause}\n")
            raise


def _our_cause(error: BaseException | None) -> LatentsError | None:
    if error is None or isinstance(error, LatentsError):
        return error
    # For a union, jsonargparse chains only the first member's error. The rest are in a local of the frame that raised.
    frames = [frame for frame, _ in walk_tb(error.__traceback__)]
    in_parser = frames and frames[-1].f_globals.get("__package__") == "jsonargparse"
    members = frames[-1].f_locals.get("exceptions", ()) if in_parser else ()
    return next(filter(None, map(_our_cause, (error.__cause__, *members))), None)


def run_trainer(arguments: list[str] | None) -> None:
    # An installed command does not look in the working directory, where the user's model usually is.
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    _CLI(
        LightningModule,
        subclass_mode_model=True,
        save_config_kwargs={"overwrite": True},  # a resumed run writes to the same folder
        parser_kwargs={"prog": "lightning-latents"},
        args=arguments,
    )
