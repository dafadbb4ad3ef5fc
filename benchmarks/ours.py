"""lightning-latents, through its public names."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmarks.datasets import pieces
from benchmarks.real_workloads import PACK_LENGTH, Uneven
from benchmarks.workloads import Workload
from lightning_latents import BlockShuffle, LatentDataset, LatentLoader, LatentWriter, Pack, Source


def write_rows(folder: Path, workload: Uneven) -> None:
    with LatentWriter(folder) as writer:
        for rows in pieces(workload.rows, 1024):
            writer.write({workload.field: list(map(workload.row, rows.tolist())), "label": rows})


def loader(
    folder: Path, workload: Workload, read_ahead: Any = "auto", field: Any = None, **options: Any
) -> Iterable[Any]:
    """`field` declares each field but the label."""
    fields = dict.fromkeys(workload.shapes, field) | {"label": None} if field else None
    block_size = workload.shapes["tokens"][0] if "tokens" in workload.shapes else None
    layout: Any = "stacked" if any(folder.glob("*[0-9].safetensors")) or (folder / "label.npy").exists() else None
    if (folder / "000000.npy").exists():
        layout = "samples"
    source = Source(folder, fields=fields, layout=layout, block_size=block_size, read_ahead=read_ahead)
    return LatentLoader(LatentDataset(source), batch_size=workload.batch_size, **options)


def mixture(folder: Path, workload: Workload) -> Iterable[Any]:
    """A half, a third and a sixth of the shards, each weighted by its rows."""
    shards = sorted(folder.glob("*.safetensors"))
    cuts = [0, len(shards) // 2, len(shards) * 5 // 6, len(shards)]
    parts = [shards[cuts[number] : cuts[number + 1]] for number in range(3)]
    sources = [Source(part, layout="stacked") for part in parts]
    sources = [replace(source, weight=len(LatentDataset(source))) for source in sources]
    return LatentLoader(LatentDataset(sources), batch_size=workload.batch_size)


def many_sources(
    folder: Path, workload: Workload, epoch_size: int, world_size: int = 1, count: int | None = None
) -> Iterable[Any]:
    """Weighted sources, by default one for each shard. `epoch_size` is that of one rank. Several ranks read stripes."""
    shards = sorted(folder.glob("*.safetensors"))
    count = count or len(shards)
    sources = [Source(shards[first::count], layout="stacked", weight=1) for first in range(count)]
    return LatentLoader(
        LatentDataset(sources),
        batch_size=workload.batch_size,
        epoch_size=world_size * epoch_size,
        shuffle=True if world_size == 1 else BlockShuffle(block_rows=8, stripes=8),
        rank=world_size // 3,
        world_size=world_size,
    )


def packs(folder: Path, workload: Uneven) -> Iterable[Any]:
    return LatentLoader(LatentDataset(folder), batch_size=8, pack=Pack(workload.field, PACK_LENGTH))
