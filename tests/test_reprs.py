"""A config class or a transform shows what was set, and nothing else."""

import numpy as np
import pytest
import torch

from lightning_latents import BlockShuffle, Choice, Field, Join, Pad, Source
from lightning_latents.transforms import DropCondition, Normalize, RandomCrop, SamplePosterior


@pytest.mark.parametrize(
    ("config", "text"),
    [
        (Source("data"), "Source('data')"),
        (Source("data", weight=0, flatten=True), "Source('data', weight=0.0, flatten=True)"),
        (Source("data", fields={"z": Field("x", pad=7)}), "Source('data', fields={'z': Field('x', pad=Pad(7))})"),
        (Source("data", rows=np.arange(2)), "Source('data', rows=array([0, 1]))"),
        (Source("data", rows=list(range(5000))), "Source('data', rows=[0, 1, 2, 3, 4, 5, ... 5,000 in all])"),
        (Source("s3://b/x", storage_options={"region": "private"}), "Source('s3://b/x', storage_options=...)"),
        (Join("y.csv", key="name"), "Join('y.csv', key='name')"),
        (Field(cast="int64"), "Field(cast='int64')"),
        (Choice(["a", "b"], group="flip"), "Choice((Field('a'), Field('b')), group='flip')"),
        (Pad("longest", value=-100), "Pad('longest', value=-100)"),
        (BlockShuffle(stripes=2), "BlockShuffle(stripes=2)"),
        (SamplePosterior("z", spread="std"), "SamplePosterior('z', spread='std')"),
        (Normalize("z", scale=0.5), "Normalize('z', scale=0.5)"),
        (Normalize("z", std=[2] * 768), "Normalize('z', std=[2.0, 2.0, 2.0, 2.0, 2.0, 2.0, ... 768 in all])"),
        (RandomCrop("a", length=4, stream="b"), "RandomCrop('a', length=4, stream='b')"),
        (
            DropCondition(["t", "y"], p=0.1, value={"t": torch.ones(77, 64), "y": 3}),
            "DropCondition(['t', 'y'], p=0.1, value={'t': <Tensor of shape (77, 64)>, 'y': 3})",
        ),
    ],
)
def test_a_repr_has_only_what_differs_from_the_defaults(config, text):
    assert repr(config) == text
