"""Check that all ranks agree, and let them fail together if they do not."""

import itertools
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, wait
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist

from lightning_latents.dataset.lanes import IfKnown
from lightning_latents.errors import LatentsError, examples, warn
from lightning_latents.loading.distributed.ranks import has_group
from lightning_latents.loading.log import logger

_MOST_DIFFERENCES = 12
_MOST_EXAMPLES = 4
_MISSING = "missing"
_SAME_EVERYWHERE = "Give every node the same data, settings and checkpoint."
_SECONDS_BETWEEN_SIGNS_OF_LIFE = 1.0
_SIGNS_OF_LIFE_BETWEEN_LOG_LINES = 60

Facts = dict[str, object]


@dataclass(frozen=True)
class DataRank:
    """The one fact that is meant to differ between ranks: which share of the rows this one reads."""

    rank: int
    world_size: int


def agree_patiently(find_facts: Callable[[], Facts]) -> None:
    """An `agreement` on facts that may take hours to find, as on a node whose cache is cold.

    A collective times out if one rank is late for it. So the work runs in a thread, while all ranks keep telling each
    other whether they have finished. A rank that has died still fails the others.
    """
    if not has_group() or dist.get_world_size() == 1:
        find_facts()
        return
    work: Future[Facts] = Future()
    # A daemon, so that Ctrl-C or an error on another rank need not wait for it.
    threading.Thread(target=_fulfil, args=(work, find_facts), name="lightning-latents-opener", daemon=True).start()
    for number in itertools.count(1):
        wait([work], _SECONDS_BETWEEN_SIGNS_OF_LIFE)
        is_done = work.done()
        error = work.exception() if is_done else None
        reports = _gather(_describe(error) if error else {"is_done": is_done})
        if error:
            raise error
        _raise_others_errors(reports)
        late = [rank for rank, report in enumerate(reports) if not report["is_done"]]
        if not late:
            break
        if number % _SIGNS_OF_LIFE_BETWEEN_LOG_LINES == 0 and dist.get_rank() == 0:
            logger.info(f"Waiting for rank {examples(late, _MOST_EXAMPLES)} to open the data.")
    compare(_gather(work.result()))


def _fulfil(work: Future[Facts], find_facts: Callable[[], Facts]) -> None:
    try:
        work.set_result(find_facts())
    except BaseException as error:
        work.set_exception(error)


@contextmanager
def agreement(way_out: str = _SAME_EVERYWHERE) -> Iterator[Facts]:
    """Compare the facts that the block records with those of every other rank.

    A rank whose block fails still takes part, so all ranks raise together and none waits for it.
    """
    facts: Facts = {}
    try:
        yield facts
    except Exception as error:
        _gather(_describe(error))
        raise
    compare(_gather(facts), way_out)


def compare(reports: list[Mapping[str, object] | str], way_out: str = _SAME_EVERYWHERE) -> None:
    """Each report is a rank's facts, or the error that it met."""
    _raise_others_errors(reports)
    everyone = [report for report in reports if not isinstance(report, str)]
    differences = []
    names = dict.fromkeys(name for facts in everyone for name in facts)
    for name in names:
        values_of_ranks = [facts.get(name) for facts in everyone]
        shares = [value for value in values_of_ranks if isinstance(value, DataRank)]
        if shares:
            _warn_of_unread_shares(shares)
            continue
        holders: dict[str, list[int]] = {}  # each value, and the ranks that hold it
        for rank, facts in enumerate(everyone):
            holders.setdefault(str(facts.get(name, _MISSING)), []).append(rank)
        if any(isinstance(value, IfKnown) for value in values_of_ranks):
            holders.pop(_MISSING, None)
        if len(holders) > 1:
            values = [f"{value} on rank {examples(ranks, _MOST_EXAMPLES)}" for value, ranks in holders.items()]
            differences.append(f"  - {name}: {'; '.join(values[:_MOST_EXAMPLES])}")
    if differences:
        raise LatentsError(
            "The ranks disagree, and would fall out of step:",
            *differences[:_MOST_DIFFERENCES],
            way_out,
        )


def _warn_of_unread_shares(shares: list[DataRank]) -> None:
    """A group that is smaller than `world_size` can only be a part of the job, so nothing is said of it."""
    world_size = shares[0].world_size
    unread = sorted(set(range(world_size)) - {share.rank for share in shares})
    if unread and len(shares) >= world_size:
        warn(
            f"With world_size={world_size}, no process was given rank={examples(unread, _MOST_EXAMPLES)}, so nobody "
            "reads those rows. Give each process its own data-parallel rank, or leave out rank= and world_size=."
        )


def _describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


def _raise_others_errors(reports: list[Mapping[str, object] | str]) -> None:
    for rank, report in enumerate(reports):
        if isinstance(report, str):
            raise LatentsError(f"Rank {rank} could not set up its data, so all ranks stop. {report}")


def _gather(report: Mapping[str, object] | str) -> list[Any]:
    if not has_group() or dist.get_world_size() == 1:
        return [report]
    reports: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(reports, report)
    return reports
