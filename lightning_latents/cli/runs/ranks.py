"""Count the data-parallel ranks that the `trainer` section of a config asks for."""

from collections.abc import Mapping
from typing import Any

from lightning_latents.config.values import whole
from lightning_latents.errors import warn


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
    if trainer:
        cause = "The config has no trainer.devices" if devices is None else f"trainer.devices is {devices!r}"
        warn(
            f"{cause}, so the Trainer takes all the GPUs that it finds, and one device a node is assumed. If the run "
            "had more, the batches shown are not its own: give --world-size, with the data-parallel ranks of all nodes."
        )
    return 1
