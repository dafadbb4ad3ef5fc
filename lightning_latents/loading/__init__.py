"""From a plan to batches in the caller's hands. Start with `pipeline.py`; `docs/architecture.md` draws it."""
