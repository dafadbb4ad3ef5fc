"""The promises hold for any `Buckets`, crossed with mixtures, filters, shuffles, clusters and places to resume."""

import math
import random
from collections import Counter, defaultdict
from dataclasses import dataclass

import pytest
import torch

from lightning_latents import BlockShuffle, Buckets, Choice, Field, LatentDataset, LatentLoader, Pad, Source
from tests.support.clips import LONGEST, length_of, seconds_of, shape_of, write_clips
from tests.support.states import saved

pytestmark = pytest.mark.filterwarnings("ignore:The last rows cannot give")

IDS = {"a": range(110), "b": range(1000, 1060)}
LAYOUTS = [(2, 1), (1, 2), (2, 2), (3, 2), (1, 4)]  # ranks, and accumulated batches
MOST_ROWS = 24
LENGTH_EDGES = [6, 12, 20, LONGEST]
SEEDS = [pytest.param(seed, marks=() if seed in (1, 3, 5, 7) else pytest.mark.slow) for seed in range(24)]


def bound(value, edges):
    return next(edge for edge in edges if value <= edge)


def source_of(row_id):
    return "a" if row_id in IDS["a"] else "b"


def shape_name(row_id):
    return "x".join(map(str, shape_of(row_id)))


# The arguments, and for a row its bucket's name and its cost. Edges that the loader chooses are passed in.
KINDS = [
    ({"by": "latent"}, lambda i, _: (shape_name(i), math.prod(shape_of(i)))),
    ({"by": ["_source", "latent"]}, lambda i, _: (f"{source_of(i)}/{shape_name(i)}", math.prod(shape_of(i)))),
    ({"by": "tokens", "edges": LENGTH_EDGES}, lambda i, edges: (bound(length_of(i), edges),) * 2),
    ({"by": "tokens", "edges": 3}, lambda i, edges: (bound(length_of(i), edges),) * 2),
    ({"by": "latent", "edges": [1, 5], "axis": -2}, lambda i, edges: (bound(shape_of(i)[1], edges),) * 2),
    ({"by": "seconds", "edges": [0.1, 0.3, 2]}, lambda i, edges: (bound(seconds_of(i), edges),) * 2),
    ({"by": "_source"}, lambda i, _: (source_of(i), None)),
    (
        {"by": ["_source", "tokens"], "edges": [12, LONGEST]},
        lambda i, edges: (f"{source_of(i)}/{bound(length_of(i), edges)}", bound(length_of(i), edges)),
    ),
]


@dataclass
class Case:
    dataset: LatentDataset
    settings: dict
    ids: list
    buckets: dict  # each id's
    step_rows: dict  # each bucket's
    is_single_pass: bool

    def loaders(self, layout, state=None, **settings):
        ranks, accumulate = layout
        place = {"world_size": ranks, "accumulate": accumulate}
        loaders = [LatentLoader(self.dataset, rank=rank, **place, **self.settings | settings) for rank in range(ranks)]
        for loader in loaders if state else ():
            loader.load_state_dict(state)
        return loaders


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {name: write_clips(tmp_path_factory.mktemp(name), ids) for name, ids in IDS.items()}


def shifted(row):
    return {**row, "latent": row["latent"] + 1}


def random_case(seed, folders):
    rng = random.Random(seed)
    arguments, describe = KINDS[seed % len(KINDS)]
    pad = Pad("bucket") if "tokens" in arguments["by"] else Pad("longest", multiple=4)
    tokens = Field("tokens", pad=pad)
    if rng.random() < 0.4:
        tokens = Choice([tokens, Field("other", pad=pad)])
    is_filtered = rng.random() < 0.5
    has_weights = rng.random() < 0.4
    common = {"fields": {"id": None, "tokens": tokens, "latent": None}, "where": "id % 7 != 3" if is_filtered else None}
    weights = {name: rng.randint(1, 4) if has_weights else None for name in IDS}
    dataset = LatentDataset([Source(folders[name], name=name, weight=weights[name], **common) for name in IDS])
    ids = [i for i in [*IDS["a"], *IDS["b"]] if not (is_filtered and i % 7 == 3)]

    edges = arguments.get("edges")
    if isinstance(edges, int):
        edges = list(map(int, saved(LatentLoader(dataset, batch_size=1, bucket_by=Buckets(**arguments)))["edges"]))
    described = {i: describe(i, edges) for i in ids}
    costs = dict(described.values())
    step_rows = dict.fromkeys(costs, MOST_ROWS)
    sizing = {"per_step": rng.choice([1, 1, 2])}
    if None not in costs.values() and rng.random() < 0.7:
        multiple = rng.choice([1, 2, 3])
        budget = math.ceil(max(costs.values()) * rng.randint(6, 10))
        sizing |= {"budget": budget, "multiple": multiple}
        step_rows = {name: min(int(budget / cost + 1e-9) // multiple * multiple, 24) for name, cost in costs.items()}
    if not isinstance(arguments.get("edges"), int) and rng.random() < 0.6:
        sizing["sizes"] = {rng.choice(list(costs)): rng.choice([7, 10, 26])}
        step_rows |= sizing["sizes"]

    settings = {
        "global_batch_size": MOST_ROWS,
        "bucket_by": Buckets(**arguments, **sizing),
        "shuffle": rng.choice([True, False, BlockShuffle(16, window_blocks=2)]),
        "drop_last": has_weights and rng.random() < 0.5,
        "transform": rng.choice([None, shifted]),
        "seed": seed,
        "metadata": True,
    }
    return Case(dataset, settings, ids, {i: name for i, (name, _) in described.items()}, step_rows, not has_weights)


def checked_rows(case, batch):
    """The id, the seed and the drawn variant of each valid row, once the batch is known to be right."""
    ids = batch["id"].tolist()
    assert len({case.buckets[i] for i in ids}) == 1
    lengths = torch.tensor([length_of(i) for i in ids])
    assert torch.equal(batch["tokens_mask"], torch.arange(batch["tokens"].shape[1]) < lengths[:, None])
    assert torch.equal(batch["tokens"].abs(), batch["tokens_mask"] * (batch["id"][:, None] + 1).int())
    assert [tuple(latent.shape) for latent in batch["latent"]] == list(map(shape_of, ids))
    rows = zip(ids, batch["_seed"].tolist(), batch["tokens"][:, 0].tolist(), strict=True)
    return [row for row, is_valid in zip(rows, batch["_valid"], strict=True) if is_valid]


def run(case, loaders, last_epoch=1):
    """Each step's sorted rows, and the state before it."""
    steps = defaultdict(list)
    states = {}
    while loaders[0].epoch <= last_epoch:
        epoch = loaders[0].epoch
        step = loaders[0].step
        states.setdefault(step, loaders[0].state_dict())
        for batches in zip(*loaders, strict=True):
            steps[epoch, step] += [row for batch in batches for row in checked_rows(case, batch)]
            if loaders[0].step != step:
                step = loaders[0].step
                states[step] = loaders[0].state_dict()
    assert saved(loaders[-1]) == saved(loaders[0])
    return {place: sorted(rows) for place, rows in steps.items()}, states


@pytest.mark.parametrize("seed", SEEDS)
def test_a_resume_on_any_cluster_gives_the_same_steps_of_the_right_size(folders, seed):
    case = random_case(seed, folders)
    rng = random.Random(seed)
    first, *others = rng.sample(LAYOUTS, 3)
    steps, states = run(case, case.loaders(first))
    for layout in others:
        cut = rng.randrange(len(steps))
        resumed, _ = run(case, case.loaders(layout, states[cut]))
        assert resumed == {place: rows for place, rows in steps.items() if place[1] >= cut}

    parts = case.settings["bucket_by"].per_step
    short_parts = Counter()
    for (epoch, _), rows in steps.items():
        by_bucket = Counter(case.buckets[i] for i, _, _ in rows)
        assert len(by_bucket) <= parts
        for name, count in by_bucket.items():
            assert count <= case.step_rows[name]
            short_parts[epoch, name] += bool(count % (case.step_rows[name] // parts))
    assert max(short_parts.values()) <= case.is_single_pass
    if case.is_single_pass:
        assert sorted(i for (epoch, _), rows in steps.items() if epoch == 1 for i, _, _ in rows) == case.ids


@pytest.mark.parametrize("seed", SEEDS)
def test_evaluation_gives_each_row_once_in_batches_no_larger_than_in_training(folders, seed):
    case = random_case(seed, folders)
    ranks = 1 + seed % 3
    transforms = {"transform": None, "eval_transform": case.settings["transform"]}
    served = []
    for batches in zip(*case.loaders((ranks, 1), mode="eval", pad_eval=seed % 2 == 1, **transforms), strict=True):
        for batch in batches:
            assert len(batch["id"]) <= math.ceil(case.step_rows[case.buckets[int(batch["id"][0])]] / ranks)
            served += [i for i, _, _ in checked_rows(case, batch)]
    assert sorted(served) == case.ids


@pytest.mark.parametrize("seed", [3, pytest.param(0, marks=pytest.mark.slow)])
def test_workers_give_the_same_steps(folders, seed):
    case = random_case(seed, folders)
    workers = {"num_workers": 2, "multiprocessing_context": "fork", "timeout": 60}
    assert run(case, case.loaders((1, 2), **workers), 0) == run(case, case.loaders((1, 2)), 0)
