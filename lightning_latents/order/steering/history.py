"""The short history in a state, from which every earlier step can be found again.

An era is a part of the run in which nothing happened that its settings do not say. A resume with other data or another
batch size begins a new one, and so does a jump between epochs. A run that nobody has touched stores no era at all.
"""

from dataclasses import replace

from lightning_latents.order.plans.stretch import Stretch
from lightning_latents.order.quotas import restarted
from lightning_latents.order.saving.state import Cut, Era, State

# Only a loop that jumps between epochs all the time gets near these. The oldest eras are then forgotten.
_MOST_ERAS = 256
_MOST_CUTS = 256


def eras(state: State) -> tuple[Era, ...]:
    """The eras up to this state, as far as they are known. The last has the state's own schedules."""
    if state.step is None or state.pace is None:
        return ()
    if not state.history:
        return (Era(restarted(replace(state, step=0, stage=0, skipped=0))),)
    *earlier, last = state.history
    start = replace(last.start, sources=state.sources, keys=state.keys, pace=state.pace, added=state.added)
    return (*earlier, replace(last, start=start))


def in_new_era(state: State, before: State) -> State:
    """`state`, as the start of an era that follows those of `before`."""
    if state.step is None:
        return state
    earlier = [era for era in eras(before) if era.start.step != state.step]
    history = (*earlier, Era(replace(state, history=())))
    return replace(state, history=history[-_MOST_ERAS:])


def counted_from(state: State, step: int) -> State:
    """The same place in a run whose earlier steps are not known, such as one that was saved with version 1."""
    state = replace(state, step=step, history=())
    is_start = not (step or state.epoch or state.position)
    return state if is_start else replace(state, history=(Era(state),))


def estimated_step(state: State, first: State) -> int:
    """Version 1 did not count steps. This is right if the global batch size has always been that of a `first` state."""
    stretch = Stretch(first)
    return state.epoch * stretch.steps + -(-state.position // stretch.batch_size)


def after_cut(state: State, steps: int) -> State:
    """`state` starts an epoch. Note that the one before was left early, after so many steps."""
    if state.step is None:
        return state
    *earlier, last = eras(state)
    cuts = list(last.cuts)
    ended = state.epoch - 1
    if cuts and (cuts[-1].last_epoch, cuts[-1].steps) == (ended - 1, steps):
        cuts[-1] = cuts[-1]._replace(last_epoch=ended)
    else:
        cuts.append(Cut(ended, ended, steps))
    if len(cuts) > _MOST_CUTS:
        return in_new_era(state, state)
    return replace(state, history=(*earlier, replace(last, cuts=tuple(cuts))))
