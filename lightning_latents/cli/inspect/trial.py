"""Run a config to its first batch, so that `inspect` prints none that fails."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lightning_latents.arrays import Ints
from lightning_latents.dataset.dataset import LatentDataset
from lightning_latents.dataset.fields.schema import FieldSchema
from lightning_latents.errors import LatentsError
from lightning_latents.loading.loader import LatentLoader
from lightning_latents.transforms import SamplePosterior

_BATCH_SIZE = 32
_RANGES = 8


@dataclass(frozen=True)
class Outcome:
    """What a trial found: the dataset, and a batch size that its rows can fill."""

    trial: "Trial"
    dataset: LatentDataset
    batch_size: int

    @property
    def schema(self) -> dict[str, FieldSchema]:
        return self.dataset.schema


@dataclass(frozen=True)
class Trial:
    """How much of a config can be run cheaply."""

    rows: Ints | None  # for a large source, the rows that stand in for its selection, so that no filter scans it
    reads_batch: bool  # false where a batch would download shards, and opening must do

    def run(
        self, source: Mapping[str, Any], bucket_by: str | None = None, posteriors: Sequence[Mapping[str, Any]] = ()
    ) -> Outcome:
        """`source` holds the arguments of a `Source`. A failure raises its `LatentsError`."""
        dataset = self.open(source)
        batch_size = min(_BATCH_SIZE, len(dataset))
        if self.reads_batch:
            transforms = [SamplePosterior(**arguments) for arguments in posteriors]
            buckets = bucket_by or needed_ranges(dataset)
            loader, batch_size = _loader(dataset, batch_size, bucket_by=buckets, device_transforms=transforms)
            next(iter(loader))
        return Outcome(self, dataset, batch_size)

    def run_section(self, data: Mapping[str, Any]) -> None:
        """Try how the `data` section of a config makes its training batches."""
        dataset = self.open(data["train"])
        if self.reads_batch:
            options = {name: data[name] for name in ("batch_size", "bucket_by", "pack") if name in data}
            next(iter(LatentLoader(dataset, drop_last=False, rank=0, world_size=1, **options)))

    def open(self, source: Mapping[str, Any]) -> LatentDataset:
        if self.rows is not None:
            source = {**source, "rows": self.rows, "exclude": None, "where": None, "subsample": None}
        return LatentDataset(source)

    def failing_fields(self, source: Mapping[str, Any], fields: Mapping[str, Any]) -> dict[str, str]:
        """Each of the fields that fails by itself, with the reason. They are halved, as there may be thousands."""
        try:
            self.run({**source, "fields": fields})
        except LatentsError as error:
            items = list(fields.items())
            if len(items) == 1:
                return dict.fromkeys(fields, str(error))
            middle = len(items) // 2
            return self.failing_fields(source, dict(items[:middle])) | self.failing_fields(source, dict(items[middle:]))
        return {}


def needed_ranges(dataset: LatentDataset) -> dict[str, Any] | None:
    """A `bucket_by` for a source that declares `Pad("bucket")`, which does not run without ranges."""
    for name, output in dataset._outputs.items():
        if output.pad and output.pad.length == "bucket":
            return {"by": name, "edges": _RANGES} | ({"axis": output.pad.axis} if output.pad.axis else {})
    return None


def _loader(dataset: LatentDataset, batch_size: int, **options: Any) -> tuple[LatentLoader, int]:
    """A loader, and its batch size. That is halved until some bucket fills a batch."""
    while True:
        try:
            loader = LatentLoader(dataset, batch_size=batch_size, rank=0, world_size=1, **options)
            len(loader)  # plans the epoch, and raises if it has no batch
        except LatentsError:
            if batch_size == 1:
                raise
            batch_size //= 2
        else:
            return loader, batch_size
