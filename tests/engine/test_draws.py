"""The warning about a function that draws from a global generator in the caller's process."""

import io
import random
import sys
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from random import gauss as noise

import numpy as np
import pytest
import torch

import asyncpipe as ap

NUMBERS = ap.source(range(1, 41))


class Jitter:
    def __init__(self, generator):
        self.generator = generator

    def __call__(self, n):
        return n + self.generator.uniform(0, 1)


def imports_late(n):
    import random as chance

    return chance.random() if n > 3 else n


DRAWS = [
    ("random", lambda n: random.random()),
    ("random", lambda n: noise(0, 1)),
    ("random", random.randrange),
    ("random", imports_late),
    ("random", lambda n: random.random() if n == 39 else n),
    ("numpy.random", lambda n: [np.random.rand() for _ in range(2)]),
    ("numpy.random", np.random.permutation),
    ("numpy.random", lambda n, source=np.random: source.bytes(n)),
    ("numpy.random", Jitter(np.random)),
    ("torch", lambda n: torch.rand(1)),
    ("torch", lambda n: torch.empty(1).uniform_()),
    ("torch", torch.randperm),
]


def seed_all():
    random.seed(1)
    np.random.seed(1)
    torch.manual_seed(1)


@pytest.mark.parametrize(("generator", "fn"), DRAWS)
def test_one_warning_and_the_draws_are_left_alone(generator, fn):
    with ThreadPoolExecutor(2) as pool:
        for executor in ("thread", pool, "inline"):
            loader = NUMBERS.map(fn, executor=executor, name="noisy").loader()
            with loader, pytest.warns(UserWarning, match=f"'noisy'.* of {generator},") as caught:
                assert len([*loader, *loader]) == 80
            assert len(caught) == 1
    seed_all()
    with pytest.warns(UserWarning, match=r"ap\.rng\(\)"):
        got = list(NUMBERS.map(fn))
    seed_all()
    assert str(got) == str([fn(n) for n in range(1, 41)])


def test_a_generator_function():
    def views(n):
        yield n + random.random()

    with pytest.warns(UserWarning, match=r"flat_map\(views\).* of random,"):
        list(NUMBERS.flat_map(views))


def test_a_torchvision_transform():
    from torchvision.transforms import v2

    with pytest.warns(UserWarning, match="generator of torch"):
        list(ap.source([torch.zeros(3, 4, 4)]).map(v2.Compose([v2.RandomHorizontalFlip()])))


@pytest.mark.parametrize("executor", ["inline", "thread"])
def test_no_warning_for_the_draws_of_another_thread(executor):
    own = (
        Jitter(random.Random(1)),
        Jitter(np.random.RandomState(1)),
        Jitter(np.random.default_rng()),
    )

    def trainer():
        return random.random(), np.random.rand(), torch.rand(1)

    def seeded(n):
        return torch.rand(1, generator=torch.Generator().manual_seed(n))

    def work(n, training=False):
        if training:
            n += np.random.rand() + random.random()
        results = [fn(n) for fn in (*own, seeded)], ap.rng().random(), np.random.default_rng(n)
        (thread := threading.Thread(target=trainer)).start()
        thread.join()
        return results

    assert len(list(NUMBERS.map(work, executor=executor))) == 40


def test_no_warning_where_it_is_meant():
    assert len(list(NUMBERS.map(DRAWS[0][1]).loader(debug=True))) == 40

    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(range(3))

    async def read(dataset):
        async with ap.DataLoader(dataset, collate_fn=DRAWS[0][1]) as loader:
            return [batch async for batch in loader]

    assert len(ap.run(read(Stream()))) == len(ap.run(read([0, 1, 2]))) == 3


def test_only_the_first_calls_are_traced():
    traced = list(ap.source(range(1000)).map(lambda _: sys.gettrace()))
    assert set(traced[16:]) == {traced[-1]}


def test_code_that_names_only_the_builtin_bytes_is_not_traced_line_by_line():
    class Sink(io.BytesIO):
        def write(self, data):
            traced.append(sys._getframe(1).f_trace is not None)  # That frame is zipfile's.
            return super().write(data)

    def archive(n):
        with zipfile.ZipFile(Sink(), "w") as file:
            file.writestr("n", bytes(n))

    traced = []
    list(NUMBERS.map(archive, executor="thread"))
    assert traced
    assert not any(traced)


def test_a_dict_that_the_function_took_from_locals_stays_as_it_was():
    def settings_of(n, scale=2):
        settings = locals()
        scale *= random.random()
        return settings

    with pytest.warns(UserWarning, match="global generator"):
        assert list(ap.source([7]).map(settings_of)) == [{"n": 7, "scale": 2}]
