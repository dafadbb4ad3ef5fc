"""A process for each loader, forked from a server that has imported that loader's library and no other.

A task is a generator function, named "module:function". `Task.step` runs it up to its next `yield`. Between steps its
whole process group is stopped, so that an idle loader's threads and workers cannot disturb the one being timed.
"""

import gc
import importlib
import os
import signal
import socket
import subprocess
import sys
import traceback
from collections.abc import Generator
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

_LONGEST_STEP = 600
_LONGEST_EXIT = 15
_ENVIRONMENT = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "LITDATA_DISABLE_VERSION_CHECK": "1"}
# glibc may hand each freed batch back to the kernel, which can halve a loader's speed. Ours sees to that itself.
_KEEP_FREED_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**27)}
_OUR_MODULES = ("ours", "fitting", "growth_tasks", "remote_ours", "scale_tasks", "uneven_tasks")


class TaskFailed(Exception):
    pass


class Task:
    def __init__(self, name: str, connection: Connection) -> None:
        self._name, self._connection = name, connection
        self._group: int = self._receive()

    def step(self, value: Any = None) -> Any:
        self._signal(signal.SIGCONT)
        self._connection.send(value)
        failure, result = self._receive()
        if failure:
            raise TaskFailed(f"{self._name} failed:\n{failure}")
        self._signal(signal.SIGSTOP)
        return result

    def close(self) -> None:
        """The task first gets time to tidy up: some peers leave shared memory behind otherwise."""
        if self._connection.closed:
            return
        self._signal(signal.SIGCONT)
        with suppress(OSError, EOFError):
            self._connection.send(GeneratorExit)
            self._connection.poll(_LONGEST_EXIT)
        self._signal(signal.SIGKILL)
        self._connection.close()

    def __enter__(self) -> "Task":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _receive(self) -> Any:
        try:
            if self._connection.poll(_LONGEST_STEP):
                return self._connection.recv()
        except (EOFError, OSError):
            raise TaskFailed(f"{self._name} ended without an answer. Its own messages are above.") from None
        raise TaskFailed(f"{self._name} gave no answer in {_LONGEST_STEP} seconds.")

    def _signal(self, number: int) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._group, number)


class Servers:
    """Modules under `benchmarks.peers` run in the peers' environment, and all others in this one."""

    def __init__(self, peers_python: Path, cache: Path) -> None:
        self._peers_python, self._cache = peers_python, cache
        self._servers: dict[str, tuple[subprocess.Popen[bytes], socket.socket]] = {}

    def start(self, name: str, *arguments: Any, library: str | None = None) -> Task:
        """`library` is the module whose server runs the task, if that is not the task's own."""
        ours, theirs = socket.socketpair()
        with theirs:
            socket.send_fds(self._server(library or name.partition(":")[0]), [b"."], [theirs.fileno()])
        connection = Connection(ours.detach())
        connection.send((name, arguments))
        return Task(library or name, connection)

    def call(self, name: str, *arguments: Any) -> Any:
        """Run a plain function in a process of its own."""
        with self.start(name, *arguments) as task:
            return task.step()

    def close(self) -> None:
        for process, channel in self._servers.values():
            channel.close()
            process.wait()

    def _server(self, module: str) -> socket.socket:
        if module not in self._servers:
            python = self._python_for(module)
            if not python.exists():
                raise TaskFailed(f"{python} is missing. `make bench` makes the peers' environment; or give --peers.")
            help_for_peers = {} if module in _OUR_MODULES else _KEEP_FREED_MEMORY
            ours, theirs = socket.socketpair()
            with theirs:
                process = subprocess.Popen(
                    [python, "-m", "benchmarks.processes", module, str(theirs.fileno())],
                    pass_fds=[theirs.fileno()],
                    cwd=Path(__file__).parents[1],
                    env=os.environ | _ENVIRONMENT | help_for_peers | {"LIGHTNING_LATENTS_CACHE": str(self._cache)},
                )
            self._servers[module] = process, ours
        return self._servers[module][1]

    def _python_for(self, module: str) -> Path:
        if module == "peers.hugging_face":  # Mosaic and `datasets` need different releases of `huggingface_hub`
            return self._peers_python.parents[2] / ".venv-huggingface/bin/python"
        return self._peers_python if module.startswith("peers.") else Path(sys.executable)


def resolve(name: str) -> Any:
    module, _, function = name.partition(":")
    return getattr(importlib.import_module(f"benchmarks.{module}"), function)


def _serve(module: str, channel: socket.socket) -> None:
    importlib.import_module(f"benchmarks.{module}")
    gc.freeze()  # or a child's collector would copy the libraries' objects, and they would count as its memory
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    while descriptors := socket.recv_fds(channel, 1, 1)[1]:
        if os.fork() == 0:
            try:
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                channel.close()
                os.setpgid(0, 0)
                _run(Connection(descriptors[0]))
            finally:
                os._exit(0)
        os.close(descriptors[0])
    os._exit(0)


def _run(connection: Connection) -> None:
    name, arguments = connection.recv()
    connection.send(os.getpid())
    task = None
    while (value := connection.recv()) is not GeneratorExit:
        try:
            task = task or resolve(name)(*arguments)
            connection.send((None, task.send(value) if isinstance(task, Generator) else task))
        except Exception:
            connection.send((traceback.format_exc(), None))
    if isinstance(task, Generator):
        task.close()
    connection.send(None)


if __name__ == "__main__":
    _serve(sys.argv[1], socket.socket(fileno=int(sys.argv[2])))
