"""Plain PyTorch.

torchrun --nproc-per-node 2 examples/torchrun_loop.py runs/toy runs/torchrun.ckpt --steps 5
"""

import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from toy import loss_of, make_network, parse_arguments

from lightning_latents import LatentDataset, LatentLoader


def main() -> None:
    args = parse_arguments()
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    network = DistributedDataParallel(make_network().to(device))
    optimizer = torch.optim.SGD(network.parameters(), lr=0.1)
    loader = LatentLoader(LatentDataset(args.data), global_batch_size=12, metadata=True, device=device)

    parts, step = {"network": network, "optimizer": optimizer, "loader": loader}, 0
    if Path(args.checkpoint).exists():
        saved = torch.load(args.checkpoint, map_location="cpu", weights_only=True)
        step = saved["step"]
        for name, part in parts.items():
            part.load_state_dict(saved[name])
    loader.check_ranks(step=step)

    while step < args.steps:
        for batch in loader:
            loss_of(network, batch, step).backward()
            optimizer.step()
            optimizer.zero_grad()
            step += 1
            if step == args.steps:
                break
    if dist.get_rank() == 0:  # the loader's state is the same on every rank
        torch.save({"step": step} | {name: part.state_dict() for name, part in parts.items()}, args.checkpoint)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
