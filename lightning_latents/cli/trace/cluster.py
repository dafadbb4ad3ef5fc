"""The layout that a run has at its checkpoint. Callbacks may have changed what its config says."""

from dataclasses import dataclass

from lightning_latents.cli.runs.config import RunConfig
from lightning_latents.cli.trace.checkpoints import Saved
from lightning_latents.order.recipe import Layout


@dataclass(frozen=True)
class Cluster:
    """A layout, and how far it holds."""

    layout: Layout
    is_scheduled: bool  # a callback sets the accumulation, so the batches are those of the checkpoint's epoch alone
    horizon: str | None  # what the run does that hides the rows of all later epochs, if anything


def cluster_at(config: RunConfig, saved: Saved, world_size: int | None, accumulate: int | None) -> Cluster:
    """`world_size` and `accumulate` are the user's, or None."""
    progress = saved.progress
    scheduled = None
    if accumulate is None:
        scheduled = config.accumulation_in(saved.state.epoch if saved.state else 0)
        if scheduled is None and progress and progress.accumulate[0] != progress.accumulate[1]:
            scheduled = progress.accumulate[1]

    sizes = progress.batch_sizes if progress else None
    assigned = sizes.this_epoch if sizes and sizes.initial == config.data.get("batch_size") else None
    layout = config.layout(world_size, scheduled or accumulate, assigned)

    horizon = None
    if config.trainer.get("overfit_batches"):
        horizon = "has overfit_batches"
    elif assigned:
        horizon = "assigns its batch size in a hook"
    elif scheduled and not layout.sizes_are_global:
        horizon = "changes its accumulation"
    return Cluster(layout, scheduled is not None, horizon)
