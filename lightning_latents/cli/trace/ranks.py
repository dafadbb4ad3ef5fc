"""Count the data-parallel ranks that the `trainer` section of a config asks for."""

from collections.abc import Mapping
from typing import Any

from lightning_latents.config.values import whole
from lightning_latents.errors import LatentsError, warn


def count_ranks(trainer: Mapping[str, Any]) -> int:
    nodes = whole("num_nodes", trainer.get("num_nodes", 1))
    strategy = trainer.get("strategy")
    if isinstance(strategy, str):
        strategy = {"class_path": strategy}
    if isinstance(strategy, Mapping) and str(strategy.get("class_path")).endswith("ModelParallelStrategy"):
        # The ranks of a tensor-parallel group read the same rows. By default each node is one such group.
        size = (strategy.get("init_args") or {}).get("data_parallel_size", "auto")
        return nodes if size == "auto" else whole("data_parallel_size", size)
    return nodes * _count_devices(trainer)


def _count_devices(trainer: Mapping[str, Any]) -> int:
    devices = trainer.get("devices")
    if isinstance(devices, list):
        return len(devices)
    if isinstance(devices, str) and "," in devices:
        return sum(1 for part in devices.split(",") if part.strip())
    if str(devices).isdecimal():
        return int(str(devices))
    if trainer.get("accelerator") == "cpu":  # there "auto" means one process
        return 1
    if devices is not None:
        raise LatentsError(
            f"trainer.devices is {devices!r}, so the number of ranks depends on the machine that ran it. "
            "Give --world-size, with the data-parallel ranks of all nodes."
        )
    if trainer:
        warn(
            "The config has no trainer.devices, so one device a node is assumed. The Trainer takes all the GPUs that "
            "it finds. Give --world-size, with the data-parallel ranks of all nodes."
        )
    return 1
