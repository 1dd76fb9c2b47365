import asyncio
import json
import os
import random
from collections import OrderedDict, namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from helpers import ROOT, check_strictly, plain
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


@pytest.mark.parametrize("options", [{}, {"pad": 0}, {"to": "numpy"}])
@pytest.mark.parametrize("value", [1, "text", [1], np.ones(2), torch.ones(2), {"a": 1}], ids=str)
@pytest.mark.parametrize("place", [0, 1])
def test_the_sample_whose_field_is_none_is_named(options, value, place):
    samples = [{"x": None if n == 2 + place else value} for n in range(4)]
    with pytest.raises(ap.StageError, match=rf"\['x'\] is None in .* \(item {2 + place}\)"):
        list(ap.source(samples).batch(2).collate(**options))


def test_a_random_function_gives_the_same_whether_it_is_fused_or_not():
    def draws(_):
        return random.random(), np.random.rand(), ap.rng().random()

    def work(**options):
        return ap.source(range(4)).map(abs, executor="process", concurrency=1, **options)

    before = random.getstate(), np.random.get_state()[1].tolist()
    with work().batch(2).collate(draws).loader() as loader:
        fused, next_epoch = list(loader), list(loader)
    assert len({number for batch in fused + next_epoch for number in batch}) == 12
    assert list(work(retries=1).batch(2).collate(draws, concurrency=1)) == fused
    assert (random.getstate(), np.random.get_state()[1].tolist()) == before
    here = ap.source(range(4)).map(abs).batch(2).collate(lambda _: ap.rng().random())
    assert list(here) == [batch[2] for batch in fused]


@pytest.mark.parametrize(
    "batches",
    [
        lambda pipe: pipe.filter(bool).batch(2),
        lambda pipe: pipe.shuffle(3).prefetch().batch(2).prefetch(),
        lambda pipe: pipe.bucket(abs, size=2),
        lambda pipe: pipe.map(abs, executor="process", on_error="skip").batch(2, max_wait=1),
        lambda pipe: ap.concat(pipe, pipe).map(abs).batch(2),
    ],
)
def test_only_a_users_function_follows_a_process_map_into_workers(batches):
    def place(pipe):
        return pipe.graph().splitlines()[-2].split("[")[1].split(",")[0].strip("]")

    after = batches(ap.source(range(4)).map(abs, executor="process"))
    assert place(after.collate(sum)) == "process"
    assert place(after.collate()) == place(after.collate(sum, executor="thread")) == "thread"
    assert place(ap.source(range(4)).batch(2).collate(sum)) == "thread"


def test_each_batch_has_its_own_generator_on_every_rank_and_after_a_resume():
    def draw(_):
        return ap.rng().random()

    async def draw_later(batch):
        await asyncio.sleep(0)
        return draw(batch)

    def draws(fn, rank):
        pipe = ap.source(range(8)).shuffle().batch(2).collate(fn)
        return check_strictly(lambda _: pipe, executors=["inline"], rank=rank, world_size=2)

    assert len({*draws(draw, 0), *draws(draw, 1)}) == 4
    assert draws(draw_later, 1) == draws(draw, 1)


@pytest.mark.parametrize(
    ("case", "on_error", "draw"),
    [
        ("fused", "raise", lambda: random.random()),
        ("unfused", "skip", lambda: ap.rng().random()),
    ],
)
def test_a_stored_state_of_format_2_resumes_with_the_same_draws(case, on_error, draw):
    stored = json.loads((ROOT / "tests/fixtures/collate-2.json").read_text())[case]
    numbers = ap.source(range(20)).shuffle()
    batches = numbers.map(abs, executor="process", concurrency=1, on_error=on_error).batch(3)
    with batches.collate(lambda batch: [batch, draw()]).loader(rank=1, world_size=2) as loader:
        loader.load_state_dict(stored["state"])
        assert list(loader) == stored["rest"]


def test_an_async_generator_is_no_collate_function():
    async def yields(batch):
        yield batch

    with pytest.raises(TypeError, match="flat_map"):
        ap.source([1]).batch(1).collate(yields)


def test_a_named_executor_is_obeyed():
    batches = ap.source(range(2)).map(abs, executor="process", concurrency=1).batch(2)
    assert list(batches.collate(lambda _: os.getpid(), executor="inline")) == [os.getpid()]
    built_in = ap.source(range(2)).batch(2).collate(to="numpy", executor="process", concurrency=1)
    assert list(built_in.map(np.ndarray.tolist, executor="process", concurrency=1)) == [[0, 1]]


def test_on_error_skips_a_batch_but_not_the_failure_of_an_earlier_map():
    with ap.source([1, 2, 3, None, 5]).batch(2).collate(on_error="skip").loader() as loader:
        assert [batch.tolist() for batch in loader] == [[1, 2], [5]]
        assert loader.stats()["collate"].skipped == 1
    numbers = ap.source(["1", "x"]).map(int, executor="process", concurrency=1)
    with pytest.raises(ap.StageError, match=r"'map\(int\)' failed on item 1"):
        list(numbers.batch(2).collate(to="numpy", on_error="skip"))


def test_collate_without_batch_says_so():
    with pytest.raises(ap.StageError, match=r"put batch\(\) before it"):
        list(ap.source([{"x": 1}]).collate())
