"""The settings for rows in a config, under the Trainer, and on several ranks."""

from collections import Counter
from dataclasses import replace

import pytest
import torch.distributed as dist

from lightning_latents import LatentDataModule, LatentsError
from tests.dataset.helpers import written
from tests.dataset.training import fit, joined
from tests.rows.support import labelled
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.filterwarnings("ignore:.*has no shard between")


def test_a_config_skips_weights_repeats_and_splits(tmp_path):
    source = labelled(tmp_path / "data")
    bad = written(tmp_path / "bad.txt", "_row\n" + "\n".join(map(str, range(30))))
    config = f"""
    data:
      train:
        path: {source.path}
        fields: [id, label]
        skip_rows: {bad}
        row_weight: 1 / count(label)
        repeats: 4.5
      val_fraction: 0.2
      split_by: id
      batch_size: 50
      drop_last: false
    """
    batches = fit(written(tmp_path / "config.yaml", config))
    trained = joined(batches["train"], "id").tolist()
    held = joined(batches["val"], "id").tolist()
    assert sorted({*trained}.union(held)) == list(range(30, 120))
    assert not set(trained) & set(held)
    counts = Counter(joined(batches["train"], "label").tolist())
    assert list(counts.values()) == pytest.approx([4.5 * 96 / 3] * 3, rel=0.25)


def differences(source):
    """What `setup` says where rank 1 alone has each setting."""
    settings = {"val_fraction": 0.2, "batch_size": 4}
    cases = [
        (replace(source, skip_rows=range(10)), settings),
        (replace(source, row_weight="label"), settings),
        (replace(source, repeats=2), settings),
        (source, settings | {"split_by": "id"}),
    ]
    messages = []
    for case in cases:
        train, arguments = case if dist.get_rank() else (source, settings)
        with pytest.raises(LatentsError) as caught:
            LatentDataModule(train, **arguments).setup("fit")
        messages.append(str(caught.value))
    LatentDataModule(replace(source, skip_rows=[1, 2][:: 1 - 2 * dist.get_rank()]), **settings).setup("fit")
    return messages


@pytest.mark.slow
def test_ranks_whose_settings_differ_are_refused(tmp_path):
    for messages in run_ranks(differences, 2, labelled(tmp_path), group=True):
        for name, message in zip(["skip_rows", "row_weight", "repeats", "split"], messages, strict=True):
            assert f"source 0 {name}" in message
