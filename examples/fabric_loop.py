"""Fabric.

fabric run --devices 2 --accelerator cpu examples/fabric_loop.py runs/toy runs/fabric.ckpt --steps 5
"""

from pathlib import Path

import torch
from lightning.fabric import Fabric
from toy import loss_of, make_network, parse_arguments

from lightning_latents import LatentDataset, LatentLoader


def main() -> None:
    args = parse_arguments()
    fabric = Fabric()
    network = make_network()
    network, optimizer = fabric.setup(network, torch.optim.SGD(network.parameters(), lr=0.1))

    # Under tensor parallelism these are not the process's own rank and world size. A single device has none.
    ranks = getattr(fabric.strategy, "distributed_sampler_kwargs", {"rank": 0, "num_replicas": 1})
    loader = LatentLoader(
        LatentDataset(args.data),
        global_batch_size=12,
        rank=ranks["rank"],
        world_size=ranks["num_replicas"],
        device=fabric.device,
        metadata=True,
    )

    # The loader's state goes in as a plain value, since a sharded checkpoint would not call its load_state_dict.
    state = {"network": network, "optimizer": optimizer, "data": None, "step": 0}
    if Path(args.checkpoint).exists():
        fabric.load(args.checkpoint, state)
        loader.load_state_dict(state["data"])
    loader.check_ranks(step=state["step"])

    while state["step"] < args.steps:
        for batch in loader:
            fabric.backward(loss_of(network, batch, state["step"]))
            optimizer.step()
            optimizer.zero_grad()
            state["step"] += 1
            if state["step"] == args.steps:
                break
    state["data"] = loader.state_dict()
    fabric.save(args.checkpoint, state)


if __name__ == "__main__":
    main()
