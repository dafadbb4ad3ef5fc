"""Where rows come from."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from lightning_latents.config.datasets import MapDataset, is_dataset
from lightning_latents.config.fields import FieldsArgument, as_fields
from lightning_latents.config.schedule import Schedule, as_weight
from lightning_latents.config.secrets import refuse_secret_options, refuse_secret_url
from lightning_latents.config.values import (
    as_config,
    as_list,
    byte_count,
    changed_settings,
    flag,
    is_list,
    number,
    one_of,
    plain,
    settle,
    short_repr,
    shortened,
    whole,
)
from lightning_latents.errors import LatentsError, examples

if TYPE_CHECKING:
    PathArgument = str | os.PathLike[str]
else:
    # For `os.PathLike` jsonargparse takes the `str` of any value, so a source with a mistake would become a path.
    PathArgument = str | Path

# In this order: jsonargparse would try to import a path as a class, and would print a dataset as a `Path`.
PathOrDataset = str | MapDataset | PathArgument

_SETTINGS_OF_FILES = ("format", "layout", "fields", "block_size", "documents", "flatten", "expect")


@dataclass(frozen=True)
class Join:
    """More fields for a source's rows, from a table or another dataset. Give it as `Source(join=)`.

    For example, `Join("labels.csv", key="name")` gives each row the columns of the line that has its name.

    Args:
        path: A CSV, TSV, JSON Lines or Parquet table, or anything that `Source` opens.
        key: The column that holds each row's key. Without it, rows that have names are matched by name, and others by
            position, unless a column that both sides have speaks against it. `"_row"` joins by position unchecked.
        on: The source's field that holds the keys, where its name is not that of `key`.
        key_pattern: A regular expression. Its first group, in each of the table's keys, is what is matched.
        fields: The columns to take, given as in `Source`. By default all are taken. If each has a `default`, rows of
            the source may have no match.
    """

    path: Sequence[PathArgument] | PathArgument
    _: KW_ONLY
    key: str | None = None
    on: str | None = None
    key_pattern: str | None = None
    fields: FieldsArgument | None = None

    def __post_init__(self) -> None:
        _check_key_pattern(self.key_pattern)
        settle(self, path=_paths(self.path), fields=as_fields(self.fields))

    def __repr__(self) -> str:
        return short_repr(self)


@dataclass(frozen=True)
class Source:
    """Where a set of rows is stored, which of them to take, and what to make of their fields.

    It only describes: nothing is read until a `LatentDataset` or a `LatentDataModule` opens it. The files are then read
    where they lie, and are never changed. Wherever a `Source` goes, so does a path, a dataset or a mapping of these
    arguments.

    Args:
        path: A file, a folder, a glob, a list of files, or a URL. Or a map-style dataset of your own, whose items are
            fetched and collated as a `DataLoader` would.
        name: What messages call the source. By default it is the last part of the path, or a dataset's class.
        format: The file format, such as "npy", "parquet" or "tokens". By default it is detected.
        layout: "stacked" if the rows lie along each array's first axis, or "samples" if each file or archive member is
            a row. In HDF5, "groups" makes a row of each group. By default it is detected.
        fields: A list of stored names, or a mapping from each name in the batch to a stored name, a `Field` or a
            `Choice`. By default all fields are read, but for pickles and for extras such as a row's `_key`.
        join: More fields, from tables or other datasets: a path, a `Join`, or a list of these.
        key_pattern: A regular expression. Its first group, in each row's key, is what joins match.
        where: Keep the rows that pass this expression, such as "height >= 256 and size(text) > 0".
        rows: Keep only these rows: indices, a mask or keys, or a file that lists them.
        exclude: Leave out these rows, given in the same ways as `rows`.
        subsample: Keep this fraction of the rows, the same ones in every run.
        weight: The source's share of a mixture. Give it for all sources or for none. A mapping `{step: weight}` changes
            it at those steps, and a `Schedule` changes it smoothly. A weight of 0 pauses the source.
        repeats: How often each row comes in an epoch, where the sources have no weights. It may be a fraction.
        row_weight: An expression, as in `where`, that says how often each row comes, such as "1 / count(label)".
        skip_rows: Rows, given as for `exclude`, that get a substitute in training and are left out in evaluation.
            Unlike `exclude` it moves no other row, so it may change at any resume.
        block_size: Cut a stream of tokens into rows of this length, in the field `tokens`. It also cuts columns of
            token lists, which keep their names.
        stride: Blocks start every so many tokens. By default each starts where the one before it ends.
        documents: True if the files record where documents end, or else the id that ends one. With `block_size`, a
            batch gains `segment_ids`, `position_ids`, `cu_seqlens` and `max_seqlen`. Without it, a row is a document.
        flatten: Read fields of shape `[N, T, ...]` as `N * T` rows.
        expect: Provenance that a dataset from `LatentWriter` must have, such as `{"encoder": "sd-vae"}`.
        cache_dir: The folder, on each node, for downloaded and inflated shards, listings and the results of filters.
        cache_limit: The most that cached shards may take: bytes, or a size such as "200GB".
        copy_to_cache: Read a slow mounted folder through the cache, as if it were an object store.
        storage_options: The object store's settings, such as its endpoint. Credentials come from the environment.
        read_ahead: What the kernel loads from the disk. "files" lets it read around each row, which is best when the
            data fits in memory. "rows" asks only for the rows of the next batches. "auto" chooses by the data's size,
            and takes "rows" for a small part of wide MDS or LitData rows.
        allow_pickle: Decode pickled values. That can run any code, so set it only for files that you trust.
    """

    path: Sequence[PathArgument] | PathOrDataset
    _: KW_ONLY
    name: str | None = None
    format: str | None = None
    layout: Literal["stacked", "samples", "groups"] | None = None
    fields: FieldsArgument | None = None
    join: Join | Sequence[Join | PathArgument] | PathArgument | None = None
    key_pattern: str | None = None
    where: str | None = None
    # jsonargparse reads a quoted "007" again, as 7, unless `str` is the first type that it tries.
    rows: Sequence[str | bool | int] | PathArgument | None = None
    exclude: Sequence[str | bool | int] | PathArgument | None = None
    subsample: float | None = None
    weight: Schedule | Mapping[int, float] | float | None = None
    repeats: float = 1
    row_weight: str | None = None
    skip_rows: Sequence[str | bool | int] | PathArgument | None = None
    block_size: int | None = None
    stride: int | None = None
    documents: bool | int | None = None
    flatten: bool = False
    expect: Mapping[str, str | Any] | None = None
    cache_dir: PathArgument | None = None
    cache_limit: int | str | None = None
    copy_to_cache: bool = False
    storage_options: Mapping[str, str | Any] | None = None
    read_ahead: Literal["auto", "files", "rows"] = "auto"
    allow_pickle: bool = False

    def __post_init__(self) -> None:
        for name in ("expect", "storage_options"):
            if not isinstance(getattr(self, name), Mapping | None):
                raise LatentsError(f"{name} must be a mapping, not a {type(getattr(self, name)).__name__}.")
        refuse_secret_options(self.storage_options or {})
        for listed in (self.rows, self.exclude, self.skip_rows):
            if isinstance(listed, str):
                refuse_secret_url(listed)
        for name in ("name", "format", "where", "row_weight"):
            if not isinstance(getattr(self, name), str | None):
                raise LatentsError(f"{name} must be a string, not {getattr(self, name)!r}.")
        for name in ("flatten", "copy_to_cache", "allow_pickle"):
            flag(name, getattr(self, name))
        _check_key_pattern(self.key_pattern)
        if self.key_pattern is not None and not self.join:
            raise LatentsError("key_pattern says what joins match on, but the source has no join. Remove it.")
        one_of("layout", self.layout, ["stacked", "samples", "groups", None])
        one_of("read_ahead", self.read_ahead, ["auto", "files", "rows"])
        if self.weight is not None and self.repeats != 1:
            raise LatentsError("weight and repeats both say how often a source's rows come. Give one of them.")
        if is_dataset(self.path):
            _refuse_settings_of_files(self)
        if self.stride is not None and self.block_size is None:
            raise LatentsError(f"stride={self.stride} says where blocks start. Set block_size too, or remove it.")
        if self.flatten and _documents(self.documents) is not None:
            raise LatentsError("flatten makes a row of each token, which leaves no documents. Remove one of the two.")
        settle(
            self,
            path=self.path if is_dataset(self.path) else _paths(self.path),
            fields=as_fields(self.fields),
            join=_joins(self.join),
            subsample=None if self.subsample is None else number("subsample", self.subsample, at_most=1),
            weight=as_weight(self.weight),
            repeats=number("repeats", self.repeats),
            block_size=None if self.block_size is None else whole("block_size", self.block_size),
            stride=None if self.stride is None else whole("stride", self.stride),
            documents=_documents(self.documents),
            expect=plain(self.expect),
            cache_dir=None if self.cache_dir is None else _path(self.cache_dir),
            cache_limit=None if self.cache_limit is None else byte_count("cache_limit", self.cache_limit),
            storage_options=plain(self.storage_options),
        )

    def __repr__(self) -> str:
        return short_repr(self)


Sources = Source | Sequence[Source | PathOrDataset] | PathOrDataset


def end_token(source: Source) -> int | None:
    """The id that ends a document, if `documents` gives one. To Python, the id 1 equals True."""
    return None if source.documents is True else source.documents


def as_sources(value: Any) -> tuple[Source, ...]:
    """Normalise a path, a dataset, a `Source`, a mapping of its arguments, or a sequence of these."""
    sources = tuple(as_config(Source, item) for item in as_list(value))
    if not sources:
        raise LatentsError("The list of sources is empty.")
    return sources


def _refuse_settings_of_files(source: Source) -> None:
    given = [name for name in changed_settings(source) if name in _SETTINGS_OF_FILES]
    if given:
        raise LatentsError(
            f"A {type(source.path).__name__} makes its own items, so it cannot be given {examples(given)}, which say "
            "how to read files. Remove them, and change the items in the dataset or with transform=."
        )


def _documents(value: object) -> bool | int | None:
    if value is None or isinstance(value, bool):
        return value or None
    return whole("documents, unless it is true or false,", value, 0)


def _path(path: object) -> str:
    text = os.fspath(path) if isinstance(path, str | os.PathLike) else None
    if not isinstance(text, str) or not text or "\0" in text:
        could_be_dataset = text is None and hasattr(path, "__getitem__")
        hint = " A dataset needs __len__ and __getitem__, and may not be a list or an array." * could_be_dataset
        raise LatentsError(f"Expected a path, not {shortened(path)}.{hint}")
    refuse_secret_url(text)
    return text


def _paths(path: Any) -> tuple[str, ...] | str:
    if not is_list(path):
        return _path(path)
    if not path:
        raise LatentsError("The list of files is empty.")
    return tuple(map(_path, path))


def _check_key_pattern(pattern: Any) -> None:
    if pattern is None:
        return
    try:
        groups = re.compile(pattern).groups
    except (re.error, TypeError) as error:
        raise LatentsError(f"key_pattern {pattern!r} is no regular expression: {error}.") from None
    if not groups:
        raise LatentsError(f"key_pattern {pattern!r} has no group. Put parentheses around the part to match on.")


def _joins(join: Any) -> tuple[Join, ...] | None:
    if join is None:
        return None
    return tuple(as_config(Join, item) for item in as_list(join))
