"""Saved states as a checkpoint gives them back."""

import json


def saved(owner):
    return json.loads(json.dumps(owner.state_dict()))


def as_version_1(state):
    """What the release of version 1 saved at the same place. `tests/release` pins the keys that are left."""
    added = ("content", "held_out")
    sources = [{key: value for key, value in source.items() if key not in added} for source in state["sources"]]
    return {key: value for key, value in state.items() if key != "step"} | {"version": 1, "sources": sources}
