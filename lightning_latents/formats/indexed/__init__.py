"""What MDS and LitData share: an `index.json`, and shards that start with a table of their rows' offsets."""

from lightning_latents.formats.indexed.parts import indexed_format, refuse_deep_parts

__all__ = ["indexed_format", "refuse_deep_parts"]
