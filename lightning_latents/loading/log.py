"""The package's logger. Its few lines matter, so they show even where logging has not been set up."""

import logging
import sys


class _UnlessConfigured(logging.Handler):
    """A handler that prints to stderr for as long as the program has set up no logging of its own."""

    def emit(self, record: logging.LogRecord) -> None:
        if len(logger.handlers) == 1 and not logging.root.handlers:
            print(self.format(record), file=sys.stderr)


logger = logging.getLogger("lightning_latents")
logger.addHandler(_UnlessConfigured())
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)
