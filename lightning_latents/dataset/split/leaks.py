"""Refuse a resume that would train on rows that the saved run held out for validation.

`val_fraction` picks rows by their place among the selected ones, so one row more or less moves every pick after it.
With `split_by` it picks them by their value, so rows may come and go as long as the split and the values stay.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np

from lightning_latents.arrays import Ints
from lightning_latents.dataset.join.names import ROW
from lightning_latents.dataset.select.pieces import in_pieces
from lightning_latents.dataset.select.row_lists import checksum_of
from lightning_latents.dataset.source import OpenSource, fingerprint_of
from lightning_latents.dataset.split.by_value import SplitValues
from lightning_latents.dataset.split.landmarks import LandmarkSearch, Sightings
from lightning_latents.errors import LatentsError, examples, warn
from lightning_latents.order.recipe import SourceFacts
from lightning_latents.order.saving.changes import is_same_data, match_sources
from lightning_latents.order.saving.records import HeldOut, Split
from lightning_latents.order.selection import AllRows, Run, Selection, split_rows, subsampled

# Each of today's changed sources is compared with so many changed ones of the state, those of its own name first.
_MOST_COMPARED = 16

_WAYS_OUT = (
    "on_data_change does not allow this. Restore the rows, the filters, val_fraction, split_seed and split_by of the "
    "saved run. To leave bad rows out, give them as Source(skip_rows=). To add data, give it as a source of its own. "
    "To give up the old validation rows, start a new run from the checkpoint's weights alone. If that run has split_by "
    'a field or "_key", its filters and files may change freely.'
)


@dataclass(frozen=True)
class TodaysSource:
    """A source of the run that resumes."""

    opened: OpenSource
    facts: SourceFacts
    sample: Ints  # the rows that opening has read
    row_bytes: int


def refuse_leaks(saved: Sequence[SourceFacts], today: Sequence[TodaysSource]) -> None:
    """Raise where a leak is shown or likely. Where the state cannot tell, warn."""
    matches = match_sources(saved, [source.facts for source in today])
    _warn_of_late_split(saved, today)
    _warn_of_wider_split(saved, today)
    # Sources that overlap an unchanged one were refused when they were opened.
    unchanged = {now: then for now, then in matches.items() if _is_unchanged(saved[then], today[now].facts)}
    changed = sorted(set(range(len(saved))) - set(unchanged.values()))
    suspects = [then for then in changed if saved[then].held_out or not saved[then].content]
    doubts = []
    for now, new in enumerate(today):
        if now in unchanged or not suspects:
            continue
        search = LandmarkSearch(new.opened, new.sample, new.row_bytes)
        forerunners = [then for then in suspects if then == matches.get(now) or saved[then].name == new.facts.name]
        for then in list(dict.fromkeys([*forerunners, *suspects]))[:_MOST_COMPARED]:
            if saved[then].content:
                doubts.append(_check(saved[then], new, search, then in forerunners))
            else:
                doubts.append(_check_version_1(saved[then], new, then in forerunners))
    doubt = next(filter(None, doubts), None)
    if doubt:
        warn(
            f"{doubt} If rows were only added or removed at its end, or it holds other data altogether, validation is "
            "sound. If not, rows that val_fraction held out may now be trained on. To be sure, restore the source as "
            "it was, and give new data as a source of its own, under another name."
        )


def _warn_of_late_split(saved: Sequence[SourceFacts], today: Sequence[TodaysSource]) -> None:
    """The leak in the other direction: rows that the saved run trained on are now held out."""
    unsplit = [old for old in saved if old.content and not old.held_out]
    names = [new.facts.name for new in today if new.facts.held_out and any(_is_akin(old, new.facts) for old in unsplit)]
    if names:
        warn(
            f"The saved run had no val_fraction and trained on all rows of {examples(names)}, so the rows that are now "
            "held out may have been trained on. For a sound validation, give val= rows that the run has never seen."
        )


def _warn_of_wider_split(saved: Sequence[SourceFacts], today: Sequence[TodaysSource]) -> None:
    """All sources of a run have one split."""
    old = saved[0].held_out
    new = today[0].facts.held_out
    if old and new and old.split != new.split and new.split.keeps_out(old.split):
        warn(
            f"val_fraction was {old.split.fraction} and is now {new.split.fraction}, so some of the rows that are now "
            "held out may have been trained on. For a sound validation, restore it."
        )


def _is_akin(old: SourceFacts, new: SourceFacts) -> bool:
    """Whether two sources of version 2 have one name, or one field with the same content."""
    assert old.content is not None
    assert new.content is not None
    return old.name == new.name or old.content.shares_a_digest(new.content)


def _is_unchanged(old: SourceFacts, new: SourceFacts) -> bool:
    return old.rows == new.rows and is_same_data(old, new)


def _check(old: SourceFacts, new: TodaysSource, search: LandmarkSearch, is_forerunner: bool) -> str | None:
    """Raise, or return what is in doubt. `is_forerunner` says that `new` seems to stand in the place of `old`."""
    held_out = old.held_out
    assert held_out is not None
    assert old.content is not None
    assert new.facts.content is not None
    has_same_size = held_out.stored_rows == new.opened.table.rows
    is_reordered = old.content.is_reordered(new.facts.content)
    shares_a_field = old.content.shares_a_digest(new.facts.content)
    if held_out.split.by not in (None, ROW):
        if has_same_size and shares_a_field and not is_reordered:  # The rows lie where they did.
            _refuse_training_on(np.array(held_out.examples, np.int64), new, held_out.split)
        if _keeps_out(new, held_out.split):
            return None
        is_akin = is_forerunner or shares_a_field or search.find(held_out, old.content.fields).shifts
        return _check_values(held_out.split, new) if is_akin else None
    if is_forerunner and is_reordered:
        raise _leak(new, "has its shards in another order, which moves them")

    sightings = search.find(held_out, old.content.fields)
    shifts = sightings.shifts
    is_sure = bool(shifts) and not sightings.is_any_lost
    if has_same_size and (shares_a_field or is_forerunner) and not shifts:
        shifts = frozenset([0])
        is_sure = shares_a_field or not held_out.row_landmarks
    complete = [_refuse_held_out_rows(held_out, new, sightings, shift) for shift in sorted(shifts)]
    if sightings.is_any_lost and not has_same_size:
        raise _leak(new, f"had {held_out.stored_rows:,} stored rows, and some have come or gone before its end")

    if not is_sure and (shifts or is_forerunner):
        return f"Source {new.facts.name!r} has other content, and the checkpoint cannot tell where its old rows lie."
    if not all(complete):
        return f"Source {new.facts.name!r} selects other rows, and the checkpoint lists only some that were held out."
    return None


def _keeps_out(new: TodaysSource, saved: Split) -> bool:
    return new.facts.held_out is not None and new.facts.held_out.split.keeps_out(saved)


def _check_values(saved: Split, new: TodaysSource) -> str | None:
    """Raise if `new` trains on a value that `saved` held out, or return what is in doubt."""
    assert saved.by is not None
    try:
        pieces = SplitValues(new.opened, saved.by).sides(new.opened.selection, saved)
        leaked = next((rows[is_held] for rows, is_held in pieces if is_held.any()), np.zeros(0, np.int64))
    except LatentsError:
        return f"Source {new.facts.name!r} lacks values of {saved.by!r}, by which the saved run held rows out."
    _refuse_training_on(leaked, new, saved)
    return None


def _refuse_held_out_rows(saved: HeldOut, new: TodaysSource, sightings: Sightings, shift: int) -> bool:
    """Raise if `new` trains on a held-out row, which now lies `shift` rows later. False if some are not known."""
    kept = _saved_kept_rows(saved, new.opened)
    if saved.split.by == ROW:
        if shift or not _keeps_out(new, saved.split):
            candidates = AllRows(saved.stored_rows) if kept is None else subsampled(kept, saved.subsample)
            for rows, is_held in SplitValues(new.opened, ROW).sides(candidates, saved.split):
                _refuse_training_on(rows[is_held & sightings.may_have_moved(rows, shift)] + shift, new, saved.split)
        return True
    if kept is not None and not shift and _is_split_alike(saved, new):
        return True
    if kept is not None:
        _, held = split_rows(subsampled(kept, saved.subsample), saved.split)
        for rows in in_pieces(held):
            _refuse_training_on(rows[sightings.may_have_moved(rows, shift)] + shift, new, saved.split)
        return True

    examples = np.array(saved.examples, np.int64)
    moved = examples[sightings.may_have_moved(examples, shift)] + shift
    _refuse_training_on(moved, new, saved.split)
    # The count of held-out rows follows from the count of kept ones, whichever those were.
    _, held = split_rows(subsampled(AllRows(saved.kept_rows), saved.subsample), saved.split)
    shares_rows = new.opened.kept.selection.contains(moved).any()
    return held.count == len(examples) or not shares_rows


def _saved_kept_rows(saved: HeldOut, source: OpenSource) -> Selection | None:
    """The rows that the saved run's filters kept, if those were all rows or the first of today's."""
    if saved.kept_rows == saved.stored_rows:
        return AllRows(saved.stored_rows)
    first = Run(source.kept.selection, 0, saved.kept_rows)
    if first.count == saved.kept_rows and f"{checksum_of(in_pieces(first)):016x}" == saved.kept_checksum:
        return first
    return None


def _is_split_alike(saved: HeldOut, new: TodaysSource) -> bool:
    """Whether the picks stay put, given that `_saved_kept_rows` knows the rows. It spares a look at each of them."""
    today = new.facts.held_out
    if today is None or (today.split, today.subsample) != (saved.split, saved.subsample):
        return False
    if saved.kept_rows < saved.stored_rows:
        return True
    last = min(saved.kept_rows, today.kept_rows) - 1
    return int(new.opened.kept.selection.rows(np.array([last]))[0]) == last


def _refuse_training_on(held: Ints, new: TodaysSource, split: Split) -> None:
    """`held` are today's places of rows that `split` held out."""
    trained = held[new.opened.selection.contains(held)]
    if not len(trained):
        return
    problem = f"would now train on {new.opened.describe(int(trained[0]))}"
    if new.facts.held_out is None or new.facts.held_out.split != split:
        problem += f", which {split} held out"
    raise _leak(new, problem)


def _check_version_1(old: SourceFacts, new: TodaysSource, is_forerunner: bool) -> str | None:
    """Such a state holds a fingerprint of the training rows and their count, but does not say if any were held out."""
    today = new.facts.held_out
    for rows, content_digest in _likely_selections(new.opened):
        if rows.count == old.rows and fingerprint_of(content_digest, rows) == old.fingerprint:
            return None  # Nothing was held out.
        for split in _likely_splits(rows.count, old.rows, today):
            training, held = split_rows(rows, split)
            if training.count == old.rows and fingerprint_of(content_digest, training) == old.fingerprint:
                for piece in in_pieces(held):
                    _refuse_training_on(piece, new, split)
                return None
    if today is None or not is_forerunner:
        return None
    if new.facts.rows < old.rows and today.kept_rows < today.stored_rows:
        raise _leak(new, f"had {old.rows:,} training rows, and its filters now leave {new.facts.rows:,}")
    return f"Source {new.facts.name!r} has changed, and the checkpoint is too old to tell which rows were held out."


def _likely_selections(source: OpenSource) -> Iterator[tuple[Selection, bytes]]:
    """Today's rows before the split, with and without the filters and `subsample`, and their content digests."""
    filters = {source.kept_digest: source.kept.selection, source.stored_digest: AllRows(source.table.rows)}
    for content_digest, subsample in product(filters, dict.fromkeys([source.config.subsample, None])):
        yield subsampled(filters[content_digest], subsample), content_digest


def _likely_splits(rows: int, training_rows: int, today: HeldOut | None) -> list[Split]:
    """Today's split, and those of a round fraction that would leave so many training rows."""
    share = 1 - training_rows / max(rows, 1)
    if not 0 < share < 1:
        return []
    fractions = [float(f"{share:.{digits}g}") for digits in (1, 2, 3)] + [1 / round(1 / share)]
    seeds = [0]
    if today is not None:
        fractions.insert(0, today.split.fraction)
        seeds.insert(0, today.split.seed)
    return list(dict.fromkeys(Split(fraction, seed) for fraction, seed in product(fractions, seeds) if fraction < 1))


def _leak(new: TodaysSource, problem: str) -> LatentsError:
    return LatentsError(
        f"This resume would train on rows that were held out for validation: source {new.facts.name!r} {problem}.",
        _WAYS_OUT,
    )
