"""Notice files that may not belong to the data, such as copies and leftovers, and shards that may be missing.

Only a shard that is provably read twice is refused. All else is a doubt, which a list of the files settles.
"""

import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain, pairwise

from lightning_latents.errors import LatentsError, examples
from lightning_latents.formats.base import Table, sample_files
from lightning_latents.formats.chosen import ChosenFiles
from lightning_latents.formats.names import NUMBER, OWN_SOURCES, format_of, last_part, pattern_of
from lightning_latents.formats.saves import SHARD_COUNT, counted_shards
from lightning_latents.storage.files.links import find_aliases
from lightning_latents.storage.files.location import Location

# What browsers, file managers, Jupyter and people add to the name of a file or folder, and folders made for copies.
_COPY_MARK = re.compile(
    r"(?: ?\([0-9]+\)| \([^()/]*copy[^()/]*\)|(?: - |[-_. ])(?:copy(?: ?[0-9]+)?|bak|backup|old|orig|tmp|checkpoint))"
    r"(?=/|$)|(?<![^/])(?:copy of |(?:bak|backup|old|tmp)/)",
    re.IGNORECASE,
)
_WORK_FOLDER = re.compile(r"(?<![^/])(?:_temporary|_delta_log)/")
_RANGE = re.compile(r"([0-9]+)(?:[-_]|[-_]to[-_])([0-9]+)$")
_PARTITION = re.compile(r"(?<![^/])[^/=]*=[^/]*/")
# More spellings than `refuse_mixed_splits` knows, such as `trainA` and `testset`.
_SPLIT_WORD = re.compile(
    r"(?<![a-z])(train|trn|val|eval|test|tst|dev|h[eo]ld[-_]?out)(?:ing|id|idation)?(?:set|data|split|[a-d])?s?(?![a-z])"
)
_MOST_OUTSIDERS = 2
_SECONDS_BETWEEN_SAVES = 1
_SETTLE = "If all are data, give a list of the files as the path."
_SETTLE_ROWS = (
    "If all are data, give a list of the files as the path. Only what it lists is read, so it must include the rows' "
    "other files, such as captions, and any dataset.json."
)


def doubt_files(files: ChosenFiles, table: Table) -> str | None:
    """The first reason to think that the files, which `table` has read from a folder or a glob, are not the data."""
    if len(files.names) == 1:
        return _doubt_lone_file(files)
    checks = _Checks(files, table)
    doubts = [checks.aliases(), checks.copies(), checks.outsiders()]
    if files.location.names is None:
        doubts.insert(1, checks.splits())
    if files.location.names is None and not checks.are_rows and len(table.shard_rows) > 1:
        doubts += [_work_folders(files.location, files.found.names), checks.ranges(), checks.gaps(), checks.leftovers()]
    return next(chain(*doubts), None)


class _Checks:
    """The checks on the files of a table. Each method yields the doubts of one kind."""

    def __init__(self, files: ChosenFiles, table: Table) -> None:
        self._location = files.location
        self._label = files.location.label
        self._names = files.names
        self._stems = files.stems
        self._patterns = files.patterns
        self._distinct_patterns = set(files.patterns)
        self._table = table
        has_file_per_row = table.layout == "samples" and table.rows == len(files.names)
        self._are_shards = len(table.shard_rows) == len(files.names) and not has_file_per_row
        self.are_rows = table.layout == "samples" and not self._are_shards
        self._settle = _SETTLE_ROWS if self.are_rows else _SETTLE

    def aliases(self) -> Iterator[str]:
        if self._location.folder.is_remote:
            return
        root = self._location.folder.label
        for pair in find_aliases(root, self._names):
            problem = f"{pair[0]!r} and {pair[1]!r} in {self._label} are links to one file"
            is_symbolic = len({os.path.realpath(os.path.join(root, name)) for name in pair}) == 1
            if is_symbolic:
                self._refuse_if_read_twice(pair[0], problem)
            # Tools that save space make hard links of rows that happen to be equal.
            if is_symbolic or self._has_own_rows(pair[0]):
                yield f"{problem}, which is read twice. Remove one of them. {self._settle}"

    def splits(self) -> Iterator[str]:
        """Every file is named for a split, and not all for one. Among classes, `train` is just one of many."""
        names = (name.rpartition("/")[0] for name in self._names) if self.are_rows else self._names
        first_names: dict[frozenset[str], str] = {}
        for name in dict.fromkeys(names):
            words = frozenset(_SPLIT_WORD.findall(name.lower()))
            if not words:
                return
            first_names.setdefault(words, name)
        if len(first_names) > 1:
            yield (
                f"{self._label} holds {examples(first_names.values())}, which look like different splits. All are "
                f"read. Give one of them as the path, or choose with a glob. {OWN_SOURCES}"
            )

    def copies(self) -> Iterator[str]:
        # The extension does not count: `a.tar` is `a.tar.gz` unpacked. A row's files do share their stem.
        originals = dict(zip(reversed(self._stems), reversed(self._names), strict=True))
        # `np.save` to "a.npy.tmp" writes "a.npy.tmp.npy".
        originals.update(zip(self._names, self._names, strict=True))
        marked = {pattern for pattern in self._distinct_patterns if _COPY_MARK.search(pattern.replace("#", "0"))}
        for name, stem, pattern in zip(self._names, self._stems, self._patterns, strict=True):
            unmarked = _COPY_MARK.sub("", stem) if pattern in marked else stem
            original = originals.get(unmarked, name)
            if original == name or (self.are_rows and unmarked == stem):
                continue
            problem = f"{name!r} in {self._label} looks like a copy of {original!r}"
            if self._look_equal(name, original):
                self._refuse_if_read_twice(name, problem)
            elif self.are_rows and stem.endswith(")"):
                continue  # A browser also numbers different files that came with one name.
            elif not (self.are_rows or self._are_shards):
                continue  # It is a field of its own, as `logits_old` is beside `logits`.
            yield f"{problem}, and both are read. Move the copy elsewhere. {self._settle}"

    def outsiders(self) -> Iterator[str]:
        """A file or two beside one numbered series: the shards merged into one, or statistics."""
        if not (self._are_shards or self.are_rows) or len(self._distinct_patterns) == 1:
            return
        patterns = list(map(last_part, self._patterns))
        series, length = Counter(patterns).most_common(1)[0]
        if not 0 < len(patterns) - length <= min(_MOST_OUTSIDERS, length - 1):
            return
        odd = [name for name, pattern in zip(self._names, patterns, strict=True) if pattern != series]
        if self._are_shards and 2 * self._rows_of(odd[0]) == self._table.rows:
            problem = f"{odd[0]!r} in {self._label} has as many rows as all the other files, so it may be them merged"
        elif self._location.names is None and "#" in series and self._are_unrelated(odd):
            problem = f"{self._label} holds {examples(odd)} beside {length:,} files named like {series!r}"
        else:
            return
        yield f"{problem}. All are read. Move what is not data elsewhere. {self._settle}"

    def ranges(self) -> Iterator[str]:
        """Shards that are named for their rows, as `emb_100-200` is, must follow each other."""
        if not self._are_shards or not _RANGE.search(self._stems[0]):
            return
        matches = list(filter(None, map(_RANGE.search, self._stems)))
        if len(matches) < len(self._names):
            return
        rows = self._table.shard_rows.tolist()
        excess = {count - (int(match[2]) - int(match[1])) for match, count in zip(matches, rows, strict=True)}
        if excess not in ({0}, {1}):  # The last row may be named, or the one after it.
            return
        for shard, (before, after) in enumerate(pairwise(matches)):
            is_one_series = before.string[: before.start()] == after.string[: after.start()]
            step = int(after[1]) - int(before[1])
            if is_one_series and step != rows[shard]:
                problem = "overlap, so rows may come twice" if step < rows[shard] else "leave a gap between them"
                yield (
                    f"By their names, {self._names[shard]!r} and {self._names[shard + 1]!r} in {self._label} "
                    f"{problem}. Keep the shards of one whole save. {self._settle}"
                )

    def gaps(self) -> Iterator[str]:
        """Numbers that a series of shards skips or repeats. Offsets, times and hashes skip more than they use."""
        counted = {match.string for match in counted_shards(self._names)}
        first_names: dict[tuple[str, tuple[int, ...]], str] = {}
        for name, stem, pattern in zip(self._names, self._stems, self._patterns, strict=True):
            if name in counted:
                continue
            first = first_names.setdefault(_place_in_series(stem, pattern), name)
            if first != name:
                yield f"{first!r} and {name!r} in {self._label} have the same number. Remove the older. {self._settle}"

        last_numbers = sorted(numbers[-1] for _, numbers in first_names if numbers)
        if all(after == before + 1 for before, after in pairwise(last_numbers)):
            return  # There is one series, or they take turns, as in `rank0_step0`, `rank1_step1`, `rank0_step2`.
        runs: dict[tuple[str, tuple[int, ...]], dict[int, str]] = {}
        for (pattern, numbers), name in first_names.items():
            for place, number in enumerate(numbers):
                runs.setdefault((pattern, numbers[:place]), {}).setdefault(number, name)
        for run in runs.values():
            skipped = max(run) - min(run) + 1 - len(run)
            if 0 < skipped < len(run):
                before, after = next(pair for pair in pairwise(sorted(run)) if pair[1] > pair[0] + 1)
                yield (
                    f"{self._label} has no shard between {run[before]!r} and {run[after]!r}, so rows may be missing. "
                    "Restore it, or give a glob as the path to read just what it matches."
                )

    def leftovers(self) -> Iterator[str]:
        """A shorter save over a longer one leaves a short shard in the middle, and only older files after it."""
        if not self._are_shards or self._location.folder.is_remote or len(self._distinct_patterns) > 1:
            return
        rows = self._table.shard_rows.tolist()
        last = next((shard for shard in range(len(rows) - 1) if rows[shard] != rows[0]), None)
        if last is None or rows[last] > rows[0]:
            return
        times = [os.path.getmtime(os.path.join(self._location.folder.label, name)) for name in self._names]
        if max(times[last + 1 :]) + _SECONDS_BETWEEN_SAVES < min(times[: last + 1]):
            yield (
                f"In {self._label}, {self._names[last]!r} is short, like the last shard of a save, and the files from "
                f"{self._names[last + 1]!r} on are older. They are read, but may be left from an earlier save. "
                f"Remove them. {self._settle}"
            )

    def _are_unrelated(self, names: Sequence[str]) -> bool:
        """A short series is no stranger, nor among rows is a class of one, such as `fox_1` after `cat_9`."""
        patterns = [pattern_of(last_part(name)) for name in names]
        if not self._are_shards:
            return not any("#" in pattern for pattern in patterns)
        are_series = len(set(patterns)) < len(patterns) and "#" in patterns[0]
        return not (are_series or all(map(SHARD_COUNT.search, names)))

    def _rows_of(self, name: str) -> int:
        return int(self._table.shard_rows[self._names.index(name)])

    def _has_own_rows(self, name: str) -> bool:
        return self._are_shards and self._rows_of(name) > 0

    def _refuse_if_read_twice(self, name: str, problem: str) -> None:
        if self._has_own_rows(name):
            raise LatentsError(
                f"{problem}, so the same {self._rows_of(name):,} rows would come twice. Remove one of them, or give a "
                "list of the files that you mean as the path."
            )

    def _look_equal(self, *names: str) -> bool:
        """By the size and a sample of the content."""
        files = [self._location.folder.find(name) for name in names]
        return len({tuple(sample_files([file])) if file else None for file in files}) == 1


def _place_in_series(stem: str, pattern: str) -> tuple[str, tuple[int, ...]]:
    """A file's series and its numbers. The value of a partition, such as `label=4/`, is no number but a name."""
    if "=" in stem:
        pattern = "".join(_PARTITION.findall(stem)) + pattern
        stem = _PARTITION.sub("", stem)
    return pattern, tuple(map(int, NUMBER.findall(stem)))


def _work_folders(location: Location, all_names: Sequence[str]) -> Iterator[str]:
    """Spark keeps failed attempts, and Delta Lake keeps removed files, among the data."""
    for match in filter(None, (_WORK_FOLDER.search(name) for name in all_names if "/" in name)):
        yield (
            f"{location.label} holds the folder {match[0]!r}, whose writer leaves files behind that are no longer "
            "part of the data. All are read. Give a list of the current files as the path."
        )


def _doubt_lone_file(files: ChosenFiles) -> str | None:
    """A lone file can be chosen for the number in its name, as `stats_v2.pt` is beside a larger `latents.npy`."""
    location = files.location
    (chosen,) = files.names
    others = [name for name in files.found.names if format_of(name) not in (None, files.format)]
    if files.source.format is not None or not others:
        return None

    def size(name: str) -> int:
        file = location.folder.find(name)
        return file.size if file else 0

    largest = max(others, key=size)
    if size(largest) <= size(chosen):
        return None
    return (
        f"{location.label} is read from {chosen!r}, and the larger {largest!r} is passed over. "
        "Give the file that you mean as the path."
    )
