import itertools
import math

import numpy as np
import pytest
import torch
from scipy import stats

from lightning_latents import LatentsError
from lightning_latents.order.hashing import hash_int, hash_text
from lightning_latents.transforms import keyed_rand, keyed_randint, keyed_randn

SEEDS = torch.tensor([0, 1, -1, 2**63 - 1, 1234567890123456789])
DRAWS = [keyed_randn, keyed_rand, lambda *args, **kwargs: keyed_randint(*args, high=1000, **kwargs)]


def word(kind, stream, seed, place):
    """The documented formula, in Python's own integers."""
    state = hash_text(f"{kind}/{stream}") + sum(i * (hash_int(axis) | 1) for axis, i in enumerate([seed, *place]))
    state %= 2**64
    state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    state = (state ^ state >> 27) * 0x94D049BB133111EB % 2**64
    return state ^ state >> 31


def test_draws_follow_the_formula():
    shape = (len(SEEDS), 2, 3, 5)
    normal, uniform = keyed_randn(SEEDS, shape, stream="s"), keyed_rand(SEEDS, shape, stream="s")
    integers = keyed_randint(SEEDS, shape, stream="s", low=-3, high=1000)
    for index in itertools.product(*map(range, shape)):
        seed, place = int(SEEDS[index[0]]), index[1:]
        assert uniform[index] == (word("uniform", "s", seed, place) >> 40) / 2**24
        assert integers[index] == (word("integer", "s", seed, place) >> 1) % 1003 - 3
        pair = word("normal", "s", seed, (*place[:-1], place[-1] // 2))
        radius, angle = math.sqrt(-2 * math.log(((pair >> 33) + 0.5) / 2**31)), 2 * math.pi * (pair % 2**32) / 2**32
        wave = math.sin if place[-1] % 2 else math.cos
        assert float(normal[index]) == pytest.approx(radius * wave(angle), abs=1e-5)


@pytest.mark.parametrize("draw", DRAWS)
def test_a_row_draws_the_same_in_any_batch(draw):
    seeds = torch.arange(70) * 977
    whole = draw(seeds, (70, 3, 33, 31), stream="s")  # more than one block
    for places in ([69], [5, 3, 5], list(range(69, 0, -3))):
        assert torch.equal(draw(seeds[places], (len(places), 3, 33, 31), stream="s"), whole[places])


@pytest.mark.parametrize("draw", DRAWS)
def test_padding_any_axis_at_its_end_keeps_the_draws(draw):
    assert torch.equal(draw(SEEDS, (5, 4, 9, 8), stream="s")[:, :2, :7, :3], draw(SEEDS, (5, 2, 7, 3), stream="s"))


@pytest.mark.parametrize("draw", DRAWS)
def test_shapes(draw):
    assert draw(SEEDS, stream="s").shape == (5,)
    assert draw(SEEDS[:0], (0, 3), stream="s").shape == (0, 3)
    for shape in [(5, 0), (5, 0, 2), (5, 1, 1), torch.Size([5, 3])]:
        assert draw(SEEDS, shape, stream="s").shape == shape


def test_the_global_generator_is_neither_read_nor_moved():
    first, state = keyed_randn(SEEDS, stream="s"), torch.get_rng_state()
    keyed_randn(SEEDS, stream="s")
    assert torch.equal(state, torch.get_rng_state())
    torch.rand(1)
    assert torch.equal(first, keyed_randn(SEEDS, stream="s"))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_another_dtype_or_autocast_only_rounds(dtype):
    with torch.autocast("cpu", torch.bfloat16):
        noise = keyed_randn(SEEDS, (5, 9), stream="s", dtype=dtype)
    assert torch.equal(noise, keyed_randn(SEEDS, (5, 9), stream="s").to(dtype))


@pytest.mark.parametrize("shape", [(200_000,), (1, 200_000), (500, 4, 10, 10)])
def test_distributions_hold_even_for_consecutive_seeds(shape):
    seeds = torch.arange(shape[0])
    normal, uniform = keyed_randn(seeds, shape, stream="s").flatten(), keyed_rand(seeds, shape, stream="s").flatten()
    assert stats.kstest(normal.numpy(), "norm").pvalue > 1e-3
    assert stats.binomtest(int((normal.abs() > 3).sum()), len(normal), 2 * stats.norm.sf(3)).pvalue > 1e-3
    assert stats.kstest(uniform.numpy(), "uniform").pvalue > 1e-3
    assert 0 <= uniform.min() < uniform.max() < 1
    counts = keyed_randint(seeds, shape, stream="s", high=37).flatten().bincount()
    assert len(counts) == 37
    assert stats.chisquare(counts.numpy()).pvalue > 1e-3


@pytest.mark.parametrize("power", [1, 2])
def test_places_rows_streams_and_kinds_are_uncorrelated(power):
    seeds, shape = torch.arange(20_000), (20_000, 2, 3, 4)
    noise = keyed_randn(seeds, shape, stream="a")
    others = [noise.roll(1, 0), keyed_randn(seeds, shape, stream="b"), keyed_rand(seeds, shape, stream="a")]
    correlations = np.corrcoef(torch.cat([noise, *others], 1).flatten(1).pow(power).numpy().T)
    assert np.abs(correlations - np.eye(96)).max() < 5 / math.sqrt(20_000)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: keyed_randn(SEEDS, (4, 8), stream="s"), r"\(4, 8\) for 5 seeds"),
        (lambda: keyed_randn(SEEDS, 5, stream="s"), "must start with the number of rows"),
        (lambda: keyed_randn(SEEDS, (5, -1), stream="s"), "at least 0, not -1"),
        (lambda: keyed_randn(SEEDS.float(), stream="s"), "not torch.float32"),
        (lambda: keyed_rand(7, stream="s"), "not int"),
        (lambda: keyed_rand(SEEDS, stream=None), "stream must be a name"),
        (lambda: keyed_randn(SEEDS, stream="s", dtype=torch.int32), "floating-point"),
        (lambda: keyed_randint(SEEDS, stream="s", low=3, high=3), "low is 3 and high is 3"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(LatentsError, match=message):
        call()


@pytest.mark.parametrize("draw", DRAWS, ids=["randn", "rand", "randint"])
def test_a_draw_compiles_as_one_graph_and_keeps_its_values(draw):
    def noise(latents, seeds):
        return draw(seeds, latents.shape, stream="noise") * 2, draw(seeds, stream="time")

    compiled = torch.compile(noise, fullgraph=True, backend="aot_eager")
    for rows, width in ((5, 3), (4, 7)):  # the second shape makes the sizes symbolic
        arguments = torch.zeros(rows, 2, width), SEEDS[:rows]
        assert all(map(torch.equal, compiled(*arguments), noise(*arguments)))
