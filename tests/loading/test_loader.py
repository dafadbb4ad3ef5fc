import copy
import io
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file
from torch.utils.data import DataLoader

from lightning_latents import Field, LatentDataset, LatentLoader, LatentsError, LatentWriter, Source
from tests.formats.indexed_support import write_litdata, write_mds
from tests.support.data import flat, ids, numbered


def epochs(loader, until=2):
    return [(epoch, batch["id"].tolist()) for epoch in range(loader.epoch, until) for batch in loader]


def test_the_order_is_the_same_in_every_format_and_for_any_shards(dataset, tmp_path):
    numbers = np.arange(23)
    for shard, part in enumerate(np.split(numbers, [3, 15])):
        save_file({"id": part}, tmp_path / f"shard_{shard}.safetensors")
    rows = [[number.tobytes()] for number in numbers]
    with LatentWriter(tmp_path / "ours") as writer:
        writer.write({"id": torch.from_numpy(numbers)})
    others = [
        f"{tmp_path}/*.safetensors",
        write_mds(tmp_path / "mds", {"id": ("int", 8)}, [rows[:9], rows[9:]]),
        write_litdata(tmp_path / "litdata", [{"id": number} for number in range(23)]),
        tmp_path / "ours",
    ]
    expected = epochs(LatentLoader(dataset, batch_size=4))
    assert [epochs(LatentLoader(LatentDataset(path), batch_size=4)) for path in others] == [expected] * 4


@pytest.mark.parametrize("drop_last", [True, False])
def test_a_state_saved_after_any_batch_resumes_there(dataset, drop_last):
    loader, states, seen = LatentLoader(dataset, batch_size=4, drop_last=drop_last), [], []
    for epoch in range(2):
        for batch in loader:
            seen.append((epoch, batch["id"].tolist()))
            torch.save(loader.state_dict(), stream := io.BytesIO())
            states.append(torch.load(io.BytesIO(stream.getvalue()), weights_only=True))
    assert len(seen) == 2 * len(loader) == (10 if drop_last else 12)
    for done, state in enumerate(states, 1):
        resumed = LatentLoader(dataset, batch_size=4, drop_last=drop_last)
        resumed.load_state_dict(state)
        assert resumed.state_dict() == state
        assert epochs(resumed) == seen[done:]


def test_a_state_saved_within_an_accumulation_serves_that_step_again(dataset):
    loader = LatentLoader(dataset, batch_size=2, accumulate=3)
    first = [batch["id"].tolist() for _, batch in zip(range(5), loader, strict=False)]
    loader.load_state_dict(loader.state_dict())
    assert ids(loader)[:2] == first[3:]


def test_four_then_two_then_three_ranks_get_the_same_global_batches(tmp_path):
    dataset, state, steps = LatentDataset(numbered(tmp_path, 97)), None, []
    for world_size in (4, 2, 3):
        ranks = [LatentLoader(dataset, global_batch_size=12, rank=r, world_size=world_size) for r in range(world_size)]
        for loader in ranks if state else ():
            loader.load_state_dict(state)
        steps += [flat(ids(next(iter(loader)) for loader in ranks)) for _ in range(4)]
        state = ranks[-1].state_dict()
    assert steps == [rows for _, rows in epochs(LatentLoader(dataset, batch_size=12))][:12]


def test_a_training_loader_owns_its_epoch(dataset):
    unstopped, loader = epochs(LatentLoader(dataset, batch_size=4), 4), LatentLoader(dataset, batch_size=4)
    next(iter(loader))
    loader.set_epoch(0)
    loader.sampler.set_epoch(3)
    assert [(loader.epoch, batch["id"].tolist()) for batch in loader] == [*unstopped[1:4], (1, unstopped[4][1])]
    for epoch in (3, 0):
        loader.set_epoch(epoch)
        assert epochs(loader, epoch + 1) == unstopped[5 * epoch : 5 * epoch + 5]


def test_a_state_loaded_while_iterating_takes_effect_at_the_next_batch(dataset):
    loader = LatentLoader(dataset, batch_size=4)
    start, batches = loader.state_dict(), iter(loader)
    first = ids([next(batches), next(batches)])
    loader.load_state_dict(start)
    assert ids(batches)[:2] == first


def test_an_evaluation_loader_always_starts_at_the_top(dataset):
    loader = LatentLoader(dataset, batch_size=10, mode="eval")
    next(iter(loader))
    assert flat(ids(loader)) == flat(ids(loader)) == list(range(23))
    assert loader.state_dict() == {}


@pytest.mark.parametrize("world_size", [1, 2, 4])
def test_21_validation_rows_give_one_mean_on_any_number_of_ranks(tmp_path, world_size):
    dataset = LatentDataset(numbered(tmp_path, 21))
    ranks = [LatentLoader(dataset, batch_size=5, mode="eval", rank=r, world_size=world_size) for r in range(world_size)]
    assert [len(ids(loader)) for loader in ranks] == [len(ranks[0])] * world_size
    assert sorted(flat(flat(ids(loader) for loader in ranks))) == list(range(21))


def test_with_fewer_rows_than_ranks_a_repeated_row_is_marked_and_warned_of(tmp_path):
    dataset = LatentDataset(numbered(tmp_path, 2))
    with pytest.warns(UserWarning, match=r"1 row\(s\) are repeated"):
        batches = flat(
            LatentLoader(dataset, batch_size=2, mode="eval", metadata=True, rank=r, world_size=3) for r in range(3)
        )
    assert [batch["id"][batch["_valid"]].tolist() for batch in batches] == [[0], [1], []]


def test_the_launchers_variables_are_looked_up_late(dataset, monkeypatch):
    loader = LatentLoader(dataset, batch_size=4)
    assert len(loader) == 5
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert ids(loader) == ids(LatentLoader(dataset, batch_size=4, rank=1, world_size=2))
    assert len(loader) == 2
    assert LatentLoader(dataset, global_batch_size=12, accumulate=2).batch_size == 3


def test_metadata_names_the_source_and_the_row_as_stored(tmp_path):
    sources = [Source(numbered(tmp_path / "a", 9), exclude=[0, 1]), numbered(tmp_path / "b", 5, first=100)]
    (batch,) = LatentLoader(LatentDataset(sources), batch_size=12, metadata=True)
    assert torch.equal(batch["id"], batch["_source"] * 100 + batch["_row"])
    assert [batch[name].dtype for name in ("_source", "_row", "_seed", "_valid")] == [torch.int64] * 3 + [torch.bool]
    assert len(set(batch["_seed"].tolist())) == 12 and batch["_valid"].all()


def draw(row, rng):
    return {"id": row["id"], "draw": rng.random()}


def test_a_transforms_rng_depends_on_the_row_and_the_pass_alone(dataset):
    def draws(loaders):
        pairs = (zip(b["id"].tolist(), b["draw"].tolist(), strict=True) for loader in loaders for b in loader)
        return dict(flat(pairs))

    options = {"transform": draw, "eval_transform": draw, "drop_last": False}
    alone = LatentLoader(dataset, batch_size=5, **options)
    first = draws([alone])
    assert (
        draws(LatentLoader(dataset, batch_size=4, rank=r, world_size=2, num_workers=r, **options) for r in (0, 1))
        == first
    )
    assert len({*first.values(), *draws([alone]).values()}) == 46
    evaluation = LatentLoader(dataset, batch_size=5, mode="eval", **options)
    assert draws([evaluation]) == draws([evaluation])


def test_collate_fn_gets_rows_and_as_tuple_picks_fields(dataset):
    options = {"batch_size": 2, "shuffle": False}
    rows = next(iter(LatentLoader(dataset, collate_fn=list, **options)))
    assert [(row["id"].item(), row["x"].tolist()) for row in rows] == [(0, [0, 0, 0]), (1, [1, 1, 1])]
    x, number = next(iter(LatentLoader(dataset, as_tuple=["x", "id"], **options)))
    assert (x.shape, number.tolist()) == ((2, 3), [0, 1])
    with pytest.raises(LatentsError, match="Did you mean 'id'"):
        next(iter(LatentLoader(dataset, as_tuple=["ids"], **options)))


def test_a_transform_may_return_tuples_arrays_and_text_but_not_uneven_shapes(dataset):
    def first_batch(transform):
        return next(iter(LatentLoader(dataset, batch_size=2, shuffle=False, transform=transform)))

    array, nested = first_batch(lambda row: (row["x"].numpy(), {"text": f"row {row['id']}", "half": 0.5}))
    assert (array.tolist(), nested["text"], nested["half"].tolist()) == (
        [[0] * 3, [1] * 3],
        ["row 0", "row 1"],
        [0.5] * 2,
    )
    with pytest.raises(LatentsError, match=r"'x' has shape \(1,\) in row 1 .* but \(0,\) in row 0"):
        first_batch(lambda row: {"x": row["x"][: row["id"]]})
    with pytest.raises(LatentsError, match="it returned None"):
        first_batch(lambda row: None)


def test_batch_functions_are_told_whether_this_is_training(dataset):
    def note(batch, training):
        return batch | {"told": [*batch.get("told", []), training]}

    for mode in ("train", "eval"):
        loader = LatentLoader(dataset, batch_size=2, mode=mode, batch_transforms=[note], device_transforms=[note])
        batch = next(iter(loader))
        assert (batch["told"], set(batch)) == ([mode == "train"] * 2, {"id", "x", "told"})


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("rows", [3, 20_000])
def test_a_batch_is_the_callers_to_keep_and_to_write(tmp_path, workers, rows):
    dataset = LatentDataset(numbered(tmp_path, 12 * rows))
    loader = LatentLoader(dataset, batch_size=rows, num_workers=workers, persistent_workers=True)
    kept = [(batch["id"].clone(), batch["x"][:, 1].neg_().numpy()) for _ in range(2) for batch in loader]
    loader.close()
    assert all(np.array_equal(view, -numbers.numpy()) for numbers, view in kept)
    assert dataset[5]["x"].tolist() == [5, 5, 5]


@pytest.mark.parametrize("workers", [0, 1])
def test_loading_leaves_the_global_generator_alone(dataset, workers):
    before = torch.get_rng_state()
    assert len(list(LatentLoader(dataset, batch_size=4, num_workers=workers))) == 5
    assert torch.equal(torch.get_rng_state(), before)


def test_a_copy_of_a_loader_goes_on_by_itself(dataset):
    loader = LatentLoader(dataset, batch_size=4)
    next(iter(loader))
    copies = copy.deepcopy(loader), pickle.loads(pickle.dumps(loader))
    assert epochs(copies[0]) == epochs(copies[1]) == epochs(loader)


def test_the_samplers_indices_are_those_of_the_batches(dataset):
    loader = LatentLoader(dataset, batch_size=4, rank=1, world_size=2, drop_last=False)
    assert len(loader.sampler) == 11
    assert list(loader.sampler) == flat(ids(loader))


def test_another_dataloader_built_from_its_parts_is_refused(dataset):
    with pytest.raises(LatentsError, match=r"Leave the loader out of `prepare`.* ignore_data_skip=True"):
        next(iter(DataLoader(dataset, batch_sampler=LatentLoader(dataset, batch_size=4).batch_sampler)))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"batch_size": 0}, "batch_size"),
        ({"batch_size": 24}, "leaves nothing"),
        ({"global_batch_size": 4, "rank": 0, "world_size": 3}, "does not divide among 3 ranks"),
        ({"batch_size": 1, "rank": 2, "world_size": 2}, "rank below it"),
        ({"batch_size": 1, "mode": "test"}, "mode"),
        ({"batch_size": 1, "mode": "eval", "transform": draw}, "Give it as eval_transform"),
        ({"batch_size": 1, "transform": dict}, "Give an instance"),
        ({"batch_size": 1, "sampler": range(3)}, "takes no sampler"),
        ({"batch_size": 1, "shuffle": "yes"}, "shuffle"),
    ],
)
def test_settings_that_cannot_work_are_refused(dataset, arguments, message):
    with pytest.raises(LatentsError, match=message):
        len(LatentLoader(dataset, **arguments))


def test_the_loader_needs_no_lightning():
    code = "import sys; from lightning_latents import LatentLoader; print('lightning' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True, timeout=120) == "False\n"


@pytest.mark.parametrize("mode", [torch.inference_mode, lambda: torch.device("meta")], ids=["inference", "device"])
def test_the_callers_modes_do_not_reach_a_batch(tmp_path, mode):
    """The caller copies some batches itself, when it is the quicker thread."""
    source = Source(numbered(tmp_path, 600), fields={"x": Field(pad=5)})
    with mode():
        batches = list(LatentLoader(LatentDataset(source), batch_size=2))
    tensors = [tensor for batch in batches for tensor in batch.values()]
    assert {(tensor.device.type, tensor.is_inference()) for tensor in tensors} == {("cpu", False)}


def test_a_module_that_evaluation_has_moved_to_the_device_can_still_be_trained_through(dataset):
    class Scale(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("factor", torch.ones(3))

        def forward(self, batch):
            return batch

    scale = Scale()
    with torch.inference_mode():
        list(LatentLoader(dataset, batch_size=8, mode="eval", device="meta", device_transforms=[scale]))
    assert scale.factor.is_meta and not scale.factor.is_inference()
