"""The `lightning-latents` command. Each tool is a module with `add_arguments(parser)` and `run(args) -> int`."""

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

from lightning_latents.cli.output import plain_warnings, show_message
from lightning_latents.errors import LatentsError, printable

_TRAINER_COMMANDS = {
    "fit": "Train a model (LightningCLI).",
    "validate": "Run validation (LightningCLI).",
    "test": "Run the test set (LightningCLI).",
    "predict": "Run prediction, or precompute latents (LightningCLI).",
}
_TOOLS = {
    "inspect": "Show a source's format, rows, shards and fields, and a config to paste.",
    "verify": "Check sizes, checksums and non-finite values, and list the bad rows.",
    "stats": "Compute the per-channel mean and standard deviation.",
    "pack": "Write any readable source as our format or as LitData.",
    "trace": "Show where a checkpoint stands, the rows of any step, and the steps of any row.",
    "plan": "Show a run's steps, and each source's share and passes, before any training.",
    "bench": "Measure how fast a config's data is read, where the time goes, and what may help.",
}


class _Parser(argparse.ArgumentParser):
    """Escapes the arguments that it quotes in an error. A shell's glob can put any file name among them."""

    def error(self, message: str) -> NoReturn:
        super().error(printable(message))


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, by default that of `sys.argv`, and return its exit status."""
    arguments = list(sys.argv[1:] if argv is None else argv)
    command = arguments[0] if arguments else None
    if command in _TRAINER_COMMANDS:
        # Imported late: the tools should not wait for Lightning.
        from lightning_latents.cli.trainer import run_trainer

        run_trainer(None if argv is None else arguments)
        return 0

    args = _parser(command).parse_args(arguments)
    tool = import_module(f"{__name__}.{args.command}")
    try:
        with plain_warnings():
            return int(tool.run(args))
    except LatentsError as error:
        show_message(error, "error: ")
        return 2


def _parser(command: str | None) -> argparse.ArgumentParser:
    """Only the chosen tool is imported, so only it adds its arguments."""
    parser = _Parser(prog="lightning-latents", description="Train on precomputed latents.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in (_TRAINER_COMMANDS | _TOOLS).items():
        subparser = commands.add_parser(name, help=summary, description=summary)
        if name == command:
            import_module(f"{__name__}.{name}").add_arguments(subparser)
    return parser
