"""Every later release must resume from this entry, on these files, with these rows."""

import json
from pathlib import Path

import torch

from lightning_latents import LatentDataModule, Source
from tests.support.states import as_version_1
from tests.trainer.judge import Judge, SaveAlways, fit

FIXTURES = Path(__file__).parents[1] / "fixtures"
PINNED = Path(__file__).with_name("checkpoint_v1.json")


def run(*callbacks, ckpt=None):
    train = [
        Source(FIXTURES / "mds_ndarray", fields={"id": "class"}, where="`class` < 1040", weight=2),
        Source(FIXTURES / "litdata_dict", fields={"id": "label"}, subsample=0.5, weight=1),
        Source(FIXTURES / "safetensors_shards", fields={"id": "labels"}, weight=0.5),
    ]
    data = LatentDataModule(train, val_fraction=0.1, global_batch_size=6, epoch_size=20, seed=7)
    flags = {"accumulate_grad_batches": 2, "val_check_interval": 4}
    return json.loads(json.dumps(fit(data, *callbacks, model=Judge(1060), ckpt=ckpt, **flags).history))


def test_an_entry_of_version_1_is_a_part_of_todays_and_resumes_with_the_same_rows(tmp_path):
    pinned, saver = json.loads(PINNED.read_text()), SaveAlways(tmp_path, ["on_train_batch_end"])
    assert run(saver) == pinned["history"]
    checkpoint = torch.load(saver.paths[3])
    entry = checkpoint["lightning_latents"]
    assert entry | {"data": as_version_1(entry["data"])} == pinned["entry"]
    torch.save(checkpoint | {"lightning_latents": pinned["entry"]}, tmp_path / "pinned.ckpt")
    assert run(ckpt=tmp_path / "pinned.ckpt") == pinned["history"]
