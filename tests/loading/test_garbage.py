import gc
from itertools import islice

import numpy as np

from lightning_latents import LatentDataset, LatentLoader


def test_batches_that_are_located_ahead_add_no_objects_for_the_collector(tmp_path):
    """Objects that wait for long bring on full collections, each of which stops the training loop."""
    np.save(tmp_path / "x.npy", np.arange(8000))
    loader = LatentLoader(LatentDataset(tmp_path / "x.npy"), batch_size=1)
    assert sum(1 for _ in loader) == 8000  # fills every cache
    gc.collect()
    before = len(gc.get_objects())

    batches = iter(loader)
    assert sum(1 for _ in islice(batches, 2000)) == 2000
    added = len(gc.get_objects()) - before
    loader.close()
    assert added < 300  # some 1,000 batches or more are located by now
