"""The examples of docs/remote.md run."""

from lightning_latents import LatentDataModule
from tests.docs import runner
from tests.remote.support import checked_ids, flat, heavy


def epoch(module):
    module.setup("fit")
    return checked_ids(module.train_dataloader())


@heavy
def test_the_examples_train_from_a_bucket(server, data):
    server.upload(data.folder, "latents/train")
    server.put("latents/scores.csv", "score\n" + "".join(f"{row % 10}\n" for row in range(data.rows)))
    results = runner.run("docs/remote.md", replacing={"my-bucket": "data"})

    batches = epoch(results.modules_in_python[0])
    assert sorted(flat(batches)) == list(range(data.rows))
    assert epoch(results.modules_in_yaml[0]) == batches
    kept = epoch(LatentDataModule(results.names["good"], batch_size=100, drop_last=False))
    assert sorted(flat(kept)) == [row for row in range(data.rows) if row % 10 >= 5]
