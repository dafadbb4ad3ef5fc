"""Sources whose rows know their id, class and length, and runs over them."""

from itertools import chain, islice, repeat

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from lightning_latents import LatentDataset, LatentLoader, Source
from tests.support.data import flat, ids

CLASS_OF = np.array([0] * 7 + [1] * 2 + [2])  # by the id's last digit


def labelled(folder, rows=120, first=0, shards=3):
    """Parquet shards with `id`, `label`, `name`, `side` (0 or 1) and `tokens`, which has `1 + id % 5` values."""
    folder.mkdir(parents=True, exist_ok=True)
    for numbers in np.array_split(np.arange(first, first + rows), shards):
        columns = {
            "id": numbers,
            "label": CLASS_OF[numbers % 10],
            "name": [f"class {label}" for label in CLASS_OF[numbers % 10]],
            "side": numbers // 3 % 2,
            "tokens": [[number] * (1 + number % 5) for number in numbers.tolist()],
        }
        pq.write_table(pa.table(columns), folder / f"from_{numbers[0]:06}.parquet")
    return Source(folder, fields=["id"])


def loader(sources, **settings):
    return LatentLoader(LatentDataset(sources), **{"batch_size": 8, "drop_last": False} | settings)


def steps(loader, count):
    """The ids of the next batches, over as many epochs as that takes."""
    return ids(islice(chain.from_iterable(repeat(loader)), count))


def epoch(loader):
    return flat(ids(loader))
