"""Saved states as a checkpoint gives them back."""

import json


def saved(owner):
    return json.loads(json.dumps(owner.state_dict()))


def as_version_1(state):
    """What the release of version 1 saved at the same place. `tests/release` pins the keys that are left."""
    sources = [_without(source, "content", "held_out") for source in state["sources"]]
    lanes = [_without(lane, "passed_over") for lane in state["lanes"]]
    return _without(state, "step", "epoch_steps", "pace", "history") | {
        "version": 1,
        "sources": sources,
        "lanes": lanes,
    }


def _without(entries, *keys):
    return {key: value for key, value in entries.items() if key not in keys}
