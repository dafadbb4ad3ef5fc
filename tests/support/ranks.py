"""Real ranks, cheaply: they are forked from one server process that has imported Lightning already."""

import multiprocessing
import os
import signal
import socket
import time
import traceback
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import wait

import torch
import torch.distributed as dist

# The first optimizer imports torch._dynamo, which takes seconds.
PRELOADED = ["lightning.pytorch", "torch._dynamo", "lightning_latents.loading.loader", "tests.support.ranks"]


@dataclass
class Outcome:
    value: object = None
    error: str | None = None  # the traceback, if the rank raised
    exit_code: int | None = None


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def context():
    server = multiprocessing.get_context("forkserver")
    server.set_forkserver_preload(PRELOADED)
    return server


def launch(function, world_size, *args, nodes=1, group=False, timeout=120, meanwhile=None):
    """Call the module-level `function(*args)` on each rank, with the variables that torchrun would set.

    Returns an `Outcome` for each rank. With `group` the gloo process group is made first; Lightning makes its own.
    `meanwhile` is called here with the ranks' processes.
    """
    port, per_node = free_port(), world_size // nodes
    processes, pipes = [], {}
    for rank in range(world_size):
        variables = os.environ | {
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(port),
            "GLOO_SOCKET_IFNAME": "lo",
            "RANK": str(rank),
            "WORLD_SIZE": str(world_size),
            "LOCAL_RANK": str(rank % per_node),
            "LOCAL_WORLD_SIZE": str(per_node),
            "GROUP_RANK": str(rank // per_node),
            "TORCHELASTIC_RUN_ID": "test",
        }
        receiver, sender = context().Pipe(duplex=False)
        processes.append(context().Process(target=_run, args=(function, args, variables, group, sender)))
        processes[-1].start()
        sender.close()
        pipes[receiver] = rank

    outcomes, deadline = [Outcome() for _ in processes], time.monotonic() + timeout
    try:
        if meanwhile:
            meanwhile(processes)
        while pipes:
            ready = wait(list(pipes), max(deadline - time.monotonic(), 0))
            assert ready, f"Ranks {list(pipes.values())} still run after {timeout} s. The others gave {outcomes}."
            for pipe in ready:
                rank = pipes.pop(pipe)
                with pipe, suppress(EOFError):
                    outcomes[rank] = pipe.recv()
        for outcome, process in zip(outcomes, processes, strict=True):
            process.join(30)
            outcome.exit_code = process.exitcode
    finally:
        for process in processes:
            if process.is_alive():
                os.kill(process.pid, signal.SIGKILL)
    return outcomes


def run_ranks(function, world_size, *args, **options):
    """`launch`, where every rank must succeed. Returns what each returned: plain values, not tensors."""
    outcomes = launch(function, world_size, *args, **options)
    for rank, outcome in enumerate(outcomes):
        assert outcome.error is None, f"Rank {rank} raised:\n{outcome.error}"
    assert [outcome.exit_code for outcome in outcomes] == [0] * world_size
    return [outcome.value for outcome in outcomes]


def _run(function, args, variables, group, sender):
    os.environ.clear()
    os.environ.update(variables)
    # A rank's own workers should start as they do in an ordinary script.
    multiprocessing.set_start_method("fork", force=True)
    torch.set_num_threads(1)
    try:
        if group:
            dist.init_process_group("gloo")
        outcome = Outcome(value=function(*args))
        if dist.is_initialized():
            # The group ends with the process. Destroying it can deadlock in torch 2.4, which joins gloo's threads
            # under the GIL while one of them waits for the GIL.
            dist.barrier()
    except BaseException:
        outcome = Outcome(error=traceback.format_exc())
    sender.send(outcome)
