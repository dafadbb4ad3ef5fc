"""Hugging Face accelerate.

accelerate launch examples/accelerate_loop.py runs/toy runs/accelerate --steps 5
"""

from pathlib import Path

import torch
from accelerate import Accelerator
from toy import loss_of, make_network, parse_arguments

from lightning_latents import LatentDataset, LatentLoader


def main() -> None:
    args, accelerator = parse_arguments(), Accelerator()
    network = make_network()
    network, optimizer = accelerator.prepare(network, torch.optim.SGD(network.parameters(), lr=0.1))

    # The loader stays out of `prepare`: it already gives each rank its own rows.
    loader = LatentLoader(LatentDataset(args.data), global_batch_size=12, metadata=True, device=accelerator.device)
    accelerator.register_for_checkpointing(loader)
    step, step_file = 0, Path(args.checkpoint, "step")
    if step_file.exists():
        accelerator.load_state(args.checkpoint, map_location="cpu")
        step = int(step_file.read_text())
    loader.check_ranks(step=step)

    while step < args.steps:
        for batch in loader:
            accelerator.backward(loss_of(network, batch, step))
            optimizer.step()
            optimizer.zero_grad()
            step += 1
            if step == args.steps:
                break
    accelerator.save_state(args.checkpoint)
    if accelerator.is_main_process:
        step_file.write_text(str(step))
    accelerator.end_training()


if __name__ == "__main__":
    main()
