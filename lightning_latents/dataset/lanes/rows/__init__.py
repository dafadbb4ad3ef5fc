"""What `skip_rows` and `row_weight` make of a source's lanes."""

from lightning_latents.dataset.lanes.rows.source_lanes import SourceLanes, source_lanes, warn_of_idle_repeats

__all__ = ["SourceLanes", "source_lanes", "warn_of_idle_repeats"]
