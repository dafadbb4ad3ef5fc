"""Helper processes, which make the requests of a forked process such as a worker.

obstore's runtime does not survive a fork: every request of the child would hang. A helper is a fresh interpreter. It
reads a pickled `Request` from its stdin, and writes the parts of the answer, and then None or a `Failure`.
"""

import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from lightning_latents.storage.remote.connection.failures import Cause, Failure
from lightning_latents.storage.remote.connection.messages import Request
from lightning_latents.storage.remote.connection.transport import answer

_needs_helpers = False
_idle_helpers: "list[subprocess.Popen[bytes]]" = []
_parents_helpers: "list[subprocess.Popen[bytes]]" = []  # kept, so that this process never closes or awaits them


def send(request: Request) -> Iterator[Any]:
    """The parts of the answer, got in this process if it can make requests. It raises nothing but `Failure`."""
    return _answer_through_helper(request) if _needs_helpers else answer(request)


def _after_fork() -> None:
    global _needs_helpers
    _needs_helpers = "obstore" in sys.modules
    _parents_helpers.extend(_idle_helpers)
    _idle_helpers.clear()


os.register_at_fork(after_in_child=_after_fork)


def _answer_through_helper(request: Request) -> Iterator[Any]:
    helper = _take_helper()
    assert helper.stdin
    assert helper.stdout
    is_idle = False
    try:
        pickle.dump(request, helper.stdin)
        helper.stdin.flush()
        part = pickle.load(helper.stdout)
        while not isinstance(part, Failure | None):
            yield part
            part = pickle.load(helper.stdout)
        is_idle = True
    except (OSError, EOFError, pickle.UnpicklingError):
        part = Failure("the process that makes the requests has ended", Cause.NETWORK)
    finally:
        if is_idle:
            _idle_helpers.append(helper)
        else:
            with suppress(OSError), helper:
                helper.kill()
    if part is not None:
        raise part


def _take_helper() -> "subprocess.Popen[bytes]":
    with suppress(IndexError):
        return _idle_helpers.pop()
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    command = [sys.executable, "-c", f"from {__name__} import _serve; _serve()"]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)


def _serve() -> None:
    """Answer the parent's requests until it closes the pipe or ends."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    with suppress(EOFError, BrokenPipeError):
        while True:
            request = pickle.load(sys.stdin.buffer)
            ending = None
            try:
                for part in answer(request):
                    pickle.dump(part, sys.stdout.buffer)
            except Failure as failure:
                ending = failure
            pickle.dump(ending, sys.stdout.buffer)
            sys.stdout.buffer.flush()
    os._exit(0)
