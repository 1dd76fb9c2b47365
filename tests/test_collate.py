from collections import OrderedDict, namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from helpers import plain
from torch.utils.data import default_collate

import asyncpipe as ap

Pair = namedtuple("Pair", "image label")


def samples_of_every_kind(n):
    image = np.arange(40_000, dtype=np.float32).reshape(200, 200) + n
    return {
        "scalars": [n, n / 2, n > 0, np.float32(n), np.uint8(n)],
        "strings": (str(n), bytes(n)),
        "name": str(n),
        "large": image,
        "strided": image.T[::2],
        "empty": np.zeros((0, 3)),
        "zero-dimensional": np.array(n),
        "tensors": (torch.full((2,), n), torch.tensor(n / 2), torch.ones(40_000).bfloat16() * n),
        "mixed types": torch.ones(2, dtype=torch.float32 if n else torch.int64),
        "nested": OrderedDict(pair=Pair(np.ones(2, np.int16) * n, n)),
    }


@pytest.mark.parametrize("executor", ["inline", "process"])
def test_collate_matches_torch(executor):
    expected = default_collate([samples_of_every_kind(n) for n in range(3)])
    (batch,) = ap.source(range(3)).map(samples_of_every_kind, executor=executor).batch(3).collate()
    assert list(batch) == list(expected)
    for key in expected:
        assert plain(batch[key]) == plain(expected[key]), key


@pytest.mark.parametrize("executor", ["inline", "process"])
def test_dataclasses_and_numpy(executor):
    @dataclass(frozen=True)
    class Sample:
        pixels: object
        word: object

        def __post_init__(self):
            assert self.pixels.ndim == 1

    pipe = ap.source(range(2)).map(
        lambda n: Sample(np.full(2, n, ">i2"), np.array("a" * (n + 1))), executor=executor
    )
    (batch,) = pipe.batch(2).collate(to="numpy")
    assert type(batch) is Sample
    assert plain(batch.pixels) == plain(np.array([[0, 0], [1, 1]], np.int16))
    assert batch.word.tolist() == ["a", "aa"]


@pytest.mark.parametrize("executor", ["inline", "process"])
def test_a_users_own_function(executor):
    assert list(ap.source(range(5)).map(abs, executor=executor).batch(2).collate(sum)) == [1, 5, 4]


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        (
            [{"x": np.zeros(2)}, {"x": np.zeros(3)}],
            r"sample\['x'\] has shape \(2,\) in .* sample 0 .*, but \(3,\) in its sample 1",
        ),
        ([{"x": 1}, {"x": 1, "y": 2}], "has fields"),
        ([[1], [1, 2]], "has length 1"),
        ([(1, None), (1, None)], r"sample\[1\] is a NoneType"),
        ([2**63 + 1, 5], "does not fit in 64 bits"),
        ([1, None], "holds object values"),
        ([1, "a"], "in some sample"),
    ],
)
def test_what_cannot_be_collated_is_named(samples, message):
    with pytest.raises(ap.StageError, match=message) as caught:
        list(ap.source(samples).batch(2).collate())
    assert [origin.index for origin in caught.value.origin.samples] == [0, 1]


def test_collate_without_batch_says_so():
    with pytest.raises(ap.StageError, match=r"put batch\(\) before it"):
        list(ap.source([{"x": 1}]).collate())
