"""A map-style dataset of the user's own as a source. A stock `DataLoader` says what its batches must be."""

import json
import os
import random
import sys
from collections import Counter, OrderedDict, namedtuple
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from lightning.pytorch.cli import LightningCLI
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset, get_worker_info

from lightning_latents import (
    LatentDataModule,
    LatentDataset,
    LatentLoader,
    LatentsError,
    LatentsWarning,
    SkipRow,
    Source,
)
from lightning_latents.cli import main
from tests.support.data import flat, ids, numbered
from tests.trainer.judge import Judge, fit

Pair = namedtuple("Pair", "x y")


class Numbers(Dataset):
    """The same rows as `numbered` writes."""

    def __init__(self, count: int = 24, first: int = 0, bad: tuple[int, ...] = ()):
        self.count, self.first, self.bad = count, first, bad
        self.fetched = []

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        assert type(index) is int
        self.fetched.append(index)
        if index in self.bad:
            raise SkipRow("it is bad")
        return {"id": self.first + index, "x": torch.full((3,), float(self.first + index))}


class Batched(Numbers):
    def __getitems__(self, indices):
        self.fetched.append(tuple(indices))
        return [Numbers(self.count, self.first, self.bad)[index] for index in indices]


class Made:
    """No subclass of `Dataset`: a `DataLoader` needs none."""

    def __init__(self, make):
        self.make = make

    def __len__(self):
        return 10

    def __getitem__(self, index):
        return self.make(index)


class Collated(Numbers):
    def __getitems__(self, indices):
        return torch.tensor(indices), torch.ones(len(indices), 2)


def described(batch):
    """All types and values of a batch."""
    if isinstance(batch, torch.Tensor):
        return batch.dtype, batch.device.type, batch.tolist()
    if isinstance(batch, dict):
        return type(batch), {key: described(value) for key, value in batch.items()}
    return (type(batch), list(map(described, batch))) if isinstance(batch, list | tuple) else batch


def nested(index):
    inner = OrderedDict(pair=Pair(np.float16(index), [index, index / 2]), flag=index > 3)
    return {"image": np.full((2, 2), index, np.uint8), "caption": f"no. {index}", "inner": inner}


@pytest.mark.parametrize("num_workers", [0, 2])
@pytest.mark.parametrize(
    ("dataset", "collate_fn"),
    [
        (TensorDataset(torch.arange(20.0).reshape(10, 2), torch.arange(10)), None),
        (Made(nested), None),
        (Made(float), None),
        (Subset(Batched(), [5, 3, 9, 1, 0]), None),
        (Made(torch.arange), list),
        (Collated(), tuple),
    ],
    ids=["tuples", "nested", "numbers", "subset", "collate_fn", "collated by __getitems__"],
)
def test_batches_are_those_of_a_dataloader(dataset, collate_fn, num_workers):
    ours = LatentLoader(dataset, batch_size=4, mode="eval", collate_fn=collate_fn, num_workers=num_workers, timeout=60)
    assert described(list(ours)) == described(list(DataLoader(dataset, batch_size=4, collate_fn=collate_fn)))


def test_tensors_reach_the_device_in_any_container():
    batch = next(iter(LatentLoader(Made(nested), batch_size=2, device="meta")))
    assert type(batch["inner"]) is OrderedDict
    assert batch["inner"]["pair"].x.is_meta


def test_the_order_is_that_of_files_and_resumes_on_another_layout(tmp_path):
    expected = flat(ids(LatentLoader(LatentDataset(numbered(tmp_path, 24)), batch_size=4, seed=3)))
    loader = LatentLoader(Numbers(), batch_size=4, seed=3)
    assert next(iter(loader))["id"].tolist() == expected[:4]
    ranks = [LatentLoader(Numbers(), batch_size=2, seed=3, rank=rank, world_size=2) for rank in range(2)]
    for rank in ranks:
        rank.load_state_dict(loader.state_dict())
    assert flat(flat(zip(*map(ids, ranks), strict=True))) == expected[4:]


@pytest.mark.parametrize("changed", [Source(Numbers(25)), Source(Numbers(), name="other"), Source(Batched())])
def test_a_state_knows_a_dataset_by_name_and_length(changed):
    state = LatentLoader(Numbers(), batch_size=4).state_dict()
    LatentLoader(LatentDataset(Source(Batched(), name="Numbers")), batch_size=4).load_state_dict(state)
    with pytest.raises(LatentsError, match="Numbers"):
        LatentLoader(LatentDataset(changed), batch_size=4).load_state_dict(state)


def test_no_item_is_fetched_before_its_batch_is_due():
    dataset = Numbers(4000)
    loader = LatentLoader(dataset, batch_size=4)
    assert dataset.fetched == []
    taken = [batch["id"].tolist() for _, batch in zip(range(30), loader, strict=False)]
    assert dataset.fetched == flat(taken)


def test_getitems_is_called_once_for_a_batch():
    dataset = Batched()
    assert list(map(tuple, ids(LatentLoader(dataset, batch_size=4)))) == dataset.fetched


def tell_worker(worker_id):
    get_worker_info().dataset.first = 100 * (worker_id + 1)


@pytest.mark.parametrize("context", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_workers_fetch_from_the_dataset_that_worker_init_fn_sees(context):
    dataset = Numbers(8)
    options = {"num_workers": 2, "worker_init_fn": tell_worker, "multiprocessing_context": context, "timeout": 120}
    assert ids(LatentLoader(dataset, batch_size=4, mode="eval", **options)) == [
        [100, 101, 102, 103],
        [204, 205, 206, 207],
    ]
    assert dataset.fetched == []


@pytest.mark.parametrize("kind", [Numbers, Batched])
def test_a_skipped_item_is_treated_as_one_that_a_transform_skips(kind):
    def skip(row):
        if row["id"] in (3, 7):
            raise SkipRow
        return row

    with pytest.warns(LatentsWarning):
        expected = ids(LatentLoader(kind(), batch_size=4, transform=skip))
    with pytest.warns(LatentsWarning, match=r"skipped row [37] of .*it is bad"):
        assert ids(LatentLoader(kind(bad=(3, 7)), batch_size=4)) == expected
    with pytest.warns(LatentsWarning, match="left out"):
        assert flat(ids(LatentLoader(kind(9, bad=(3, 7)), batch_size=4, mode="eval"))) == [0, 1, 2, 4, 5, 6, 8]


def test_reseed_gives_an_item_the_same_draws_on_any_layout_and_new_ones_each_epoch():
    dataset = Subset(Made(lambda index: [index, random.random(), np.random.rand(), torch.rand(()).item()]), range(8))

    def two_epochs(**options):
        loader = LatentLoader(dataset, reseed=True, collate_fn=list, timeout=60, **options)
        return flat(loader) + flat(loader)

    rows = two_epochs(batch_size=4)
    assert two_epochs(batch_size=2, num_workers=2) == rows
    assert [len(set(column)) for column in zip(*rows, strict=True)] == [8, 16, 16, 16]


def test_datasets_and_files_mix_as_files_alone_do(tmp_path):
    folders = [numbered(tmp_path / str(first), 24, first) for first in (0, 100, 200)]

    def mixture(*paths):
        return LatentDataset([Source(path, weight=weight) for path, weight in zip(paths, (3, 1, 2), strict=True)])

    files = mixture(*folders)
    mixed = mixture(Numbers(), folders[1], Batched(first=200))
    for options in ({"batch_size": 5}, {"batch_size": 2, "metadata": True, "transform": dict.copy}):
        assert described(list(LatentLoader(mixed, **options))) == described(list(LatentLoader(files, **options)))
    assert described(mixed[20:52]) == described(files[20:52])
    assert mixed[50]["id"] == 202


def test_a_join_filters_and_buckets_but_leaves_the_items_alone(tmp_path):
    table = tmp_path / "sizes.csv"
    table.write_text("size,score\n" + "".join(f"{index % 2 + 1},{index}\n" for index in range(10)))
    source = Source(Made(lambda index: (index, torch.ones(index % 2 + 1))), join=table, where="score >= 2")
    batches = list(LatentLoader(LatentDataset(source), batch_size=2, bucket_by="size"))
    assert sorted(flat(numbers.tolist() for numbers, _ in batches)) == list(range(2, 10))
    assert Counter(values.shape for _, values in batches) == {(2, 1): 2, (2, 2): 2}


def test_val_fraction_splits_datasets_and_sees_one_that_is_given_twice():
    data = LatentDataModule([Numbers(), Numbers(first=100)], val_fraction=0.25, batch_size=4)
    train, val = flat(ids(data.train_dataloader())), flat(ids(data.val_dataloader()))
    assert (len(val), sorted(train + val)) == (12, [*range(24), *range(100, 124)])
    dataset = Numbers()
    with pytest.raises(LatentsError, match="share rows"):
        LatentDataModule([dataset, Source(dataset, rows=range(3, 20))], val_fraction=0.25, batch_size=4).setup()


class Stream(IterableDataset):
    def __iter__(self):
        return iter(range(3))

    def __len__(self):
        return 3


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (lambda: Stream(), {}, "Stream is an IterableDataset"),
        (lambda: Dataset(), {}, "A dataset needs __len__"),
        (lambda: Numbers(0), {}, "has 0 rows"),
        (lambda: Source(Numbers(), fields=["x"]), {}, "cannot be given 'fields'"),
        (lambda: [torch.ones(8), torch.ones(8)], {}, "Expected a path"),
        (lambda: Made(lambda index: 1 / (index - 2)), {}, r"row 2 of source 'Made' .*ZeroDivisionError"),
        (lambda: Made(torch.ones), {}, "batch that starts with row 0 .*equal size"),
        (lambda: Collated(), {"reseed": True}, "gave a tuple that is not a list"),
        (lambda: Numbers(), {"bucket_by": "x"}, "bucket_by needs 'x'"),
    ],
)
def test_what_cannot_work_is_explained(source, options, message):
    with pytest.raises(LatentsError, match=message):
        list(LatentLoader(LatentDataset(source()), batch_size=4, shuffle=False, **options))


CONFIG = f"""
model: tests.trainer.judge.Judge
trainer: {{accelerator: cpu, devices: 1, logger: false, enable_progress_bar: false, enable_checkpointing: false}}
data:
  train:
    - path: {{class_path: {__name__}.Numbers, init_args: {{count: 12}}}}
      exclude: [0]
    - {{class_path: {__name__}.Batched, init_args: {{count: 9, first: 50}}}}
    - Numbers
  val: {{class_path: {__name__}.Numbers}}
  batch_size: 4
"""


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["lightning-latents"])
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(os, "environ", dict(os.environ))  # LightningCLI leaves its seed there
    numbered(tmp_path / "Numbers", 4, 100)  # a path, though a class has that name
    Path("config.yaml").write_text(CONFIG)
    return "config.yaml"


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_class_path_trains_resumes_and_is_traced(config, capsys):
    def cli(*arguments):
        return LightningCLI(Judge, LatentDataModule, subclass_mode_model=True, args=list(arguments), run=False)

    with pytest.raises(SystemExit):
        cli(f"--config={config}", "--print_config")
    Path("printed.yaml").write_text(capsys.readouterr().out)
    whole = fit(cli(f"--config={config}").datamodule).steps
    assert sorted(flat(whole[:6])) == [*range(1, 12), *range(50, 59), *range(100, 104)]
    fit(cli(f"--config={config}").datamodule, max_steps=3).trainer.save_checkpoint("third.ckpt")
    assert fit(cli("--config=printed.yaml").datamodule, ckpt="third.ckpt").steps == whole

    capsys.readouterr()
    assert main(["trace", "printed.yaml", "third.ckpt", "--json", "--allow-import"]) == 0
    firsts = {"Numbers[": 0, "Batched[": 50}
    rows = json.loads(capsys.readouterr().out)["batches"][0]["rows"]
    assert sorted(firsts.get(row["file"][:8], 100) + row["row"] for row in rows) == whole[3]


@pytest.mark.parametrize(("command", "advice"), [("trace", "--allow-import"), ("inspect", "runs none of your code")])
def test_no_tool_builds_a_dataset_unasked(config, capsys, command, advice):
    assert main([command, config]) != 0
    assert advice in capsys.readouterr().err


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_our_command_names_a_mistake_beside_a_dataset(config, capsys):
    settings = yaml.safe_load(CONFIG)
    settings["data"]["train"][0]["flatten"] = True
    Path(config).write_text(yaml.safe_dump(settings))
    with pytest.raises(SystemExit):
        main(["fit", f"--config={config}"])
    assert "cannot be given 'flatten'" in capsys.readouterr().err
