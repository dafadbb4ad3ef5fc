"""Exact resume under the Trainer: a callback (`hooks.py`) starts a `Driver` for each fit."""
