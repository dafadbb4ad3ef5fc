"""The sources of a DataModule's splits, and the datasets that they open as."""

from collections.abc import Mapping

from lightning_latents.config import Source, Sources, as_sources, is_dataset
from lightning_latents.config.values import number, whole
from lightning_latents.dataset.dataset import LatentDataset, check_splits, hold_out
from lightning_latents.errors import LatentsError, examples
from lightning_latents.lazy import cached_property
from lightning_latents.order.saving.records import Split

SPLITS = ("train", "val", "test", "predict")

_MOST_SHOWN = 3


class Splits:
    """The splits that a DataModule was given, checked. `split in splits` says whether one has data."""

    def __init__(
        self, given: Mapping[str, Sources | None], val_fraction: float | None, split_seed: int, split_by: str | None
    ) -> None:
        self._sources = {split: as_sources(value) for split, value in given.items() if value is not None}
        if not self._sources:
            raise LatentsError("LatentDataModule has no data. Give train, val, test or predict.")
        self._val_fraction = None if val_fraction is None else number("val_fraction", val_fraction, at_most=1)
        if val_fraction is not None and ("train" not in self._sources or "val" in self._sources):
            raise LatentsError("val_fraction holds out a share of train, so give train and no val.")
        self._split_seed = whole("split_seed", split_seed, None)
        if split_by is not None and not (isinstance(split_by, str) and split_by):
            raise LatentsError(f"split_by must be the name of one field, '_key' or '_row', not {split_by!r}.")
        if split_by is not None and val_fraction is None:
            raise LatentsError("split_by says which rows val_fraction holds out. Give val_fraction too, or remove it.")
        self._split_by = split_by
        self._opened: dict[str, list[LatentDataset]] = {}

    def __contains__(self, split: str) -> bool:
        return split in self._sources or (split == "val" and self._val_fraction is not None)

    def __str__(self) -> str:
        parts = []
        for split, sources in self._sources.items():
            labels = examples(map(_label, sources), _MOST_SHOWN)
            parts.append(f"{split}={labels}" if len(sources) == 1 else f"{split}=[{labels}]")
        if self._val_fraction is not None:
            parts.append(f"val_fraction={self._val_fraction}")
        if self._split_by is not None:
            parts.append(f"split_by={self._split_by!r}")
        return ", ".join(parts)

    def arguments(self) -> dict[str, object]:
        """The DataModule's arguments that are kept here, by name."""
        sources = {split: self._sources.get(split) for split in SPLITS}
        split = {"val_fraction": self._val_fraction, "split_seed": self._split_seed, "split_by": self._split_by}
        return {**sources, **split}

    def open(self, split: str) -> list[LatentDataset]:
        """Training mixes its sources in one dataset. Evaluation has a dataset for each."""
        if self._val_fraction is not None and split in ("train", "val"):
            return [self._held_out[split]]
        if split == "train":
            self._opened[split] = [LatentDataset(self._sources[split])]
        else:
            self._opened[split] = [LatentDataset(source) for source in self._sources[split]]
        check_splits([dataset for datasets in self._opened.values() for dataset in datasets])
        return self._opened[split]

    @cached_property
    def _held_out(self) -> dict[str, LatentDataset]:
        assert self._val_fraction is not None
        split = Split(self._val_fraction, self._split_seed, self._split_by)
        train, val = hold_out(LatentDataset(self._sources["train"]), split)
        return {"train": train, "val": val}


def _label(source: Source) -> str:
    """A path can be shown, since `Source` refuses one that holds a secret."""
    if source.name:
        return source.name
    if is_dataset(source.path):
        return type(source.path).__name__
    if isinstance(source.path, tuple):
        return f"{len(source.path)} file(s) from {source.path[0]}"
    return str(source.path)
