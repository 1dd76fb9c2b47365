"""Random generators that a function or a dataset holds, of which each worker gets a copy."""

import copy
import random
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import pytest
import torch
from helpers import run_script

import asyncpipe as ap

KINDS = {
    "Random": lambda: random.Random(0),
    "Generator": lambda: np.random.default_rng(0),
    "Philox": lambda: np.random.Generator(np.random.Philox(0)),
    "RandomState": lambda: np.random.RandomState(0),
}
IN_TWO = {"executor": "process", "concurrency": 2}


class Noise:
    def __init__(self, generator):
        self.generator, self.epoch = generator, 0

    def __len__(self):
        return 200

    def __getitem__(self, index):
        return self.generator.random()


def repeats(numbers):
    return len(numbers) - len(set(numbers))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("changes", [False, True])
def test_only_a_workers_first_call_repeats_another_workers_or_epochs(kind, changes):
    data, drawn = Noise(KINDS[kind]()), []
    with ap.source(data, concurrency=2).loader() as loader:
        for epoch in range(3):
            data.epoch = epoch * changes
            drawn += loader
    assert len(drawn) == 600
    assert set(drawn) - {KINDS[kind]().random()} == {n for n in drawn if drawn.count(n) == 1}
    assert repeats(drawn) < 2 * (3 if changes else 1)


def test_ranks_and_hosted_workers_draw_differently():
    pipe = ap.source(Noise(random.Random(0)), concurrency=1)
    ranks = [pipe.to_torch(rank=rank, world_size=2) for rank in range(2)]
    assert "in a host process" in ranks[0].graph()
    assert repeats([n for dataset in ranks for n in dataset]) == 1


@pytest.mark.slow
def test_torchs_generator_and_another_pool():
    generator = torch.Generator().manual_seed(0)

    def draw(_):
        return torch.rand(1, dtype=torch.float64, generator=generator).item()

    with ProcessPoolExecutor(2, get_context("spawn")) as pool:
        pipe = ap.source(range(100)).map(draw, executor=pool)
        assert repeats([*pipe, *pipe.loader(seed=1)]) < 4


def test_a_generator_that_a_module_seeds_at_its_import(tmp_path):
    module = "import random\nDICE = random.Random(0)\ndef draw(_): return DICE.random()"
    (tmp_path / "dice.py").write_text(module)
    source = """
        from dice import draw
        drawn = list(ap.source(range(200)).map(draw, executor="process", concurrency=2))
        print(len(set(drawn)) >= 199)
    """
    assert run_script(tmp_path, source) == "True\n"


def test_what_every_worker_must_draw_alike_is_drawn_alike():
    for_table, fixed, reseeded, left, right = (np.random.default_rng(n) for n in (0, 1, 2, 3, 3))
    table = []

    def look(n):
        table[:] = table or for_table.permutation(50).tolist()
        reseeded.bit_generator.state = np.random.PCG64(n).state
        in_step = left.random() == right.random()
        return table[n], copy.deepcopy(fixed).random(), reseeded.random(), in_step

    numbers = ap.source(range(50))
    assert list(numbers.map(look, **IN_TWO)) == list(numbers.map(look))


def test_a_generator_for_each_item_keeps_its_stream():
    dice = [random.Random(n) for n in range(100)]
    twice = ap.source([*range(100)] * 2).map
    in_a_worker = list(twice(lambda n: dice[n].random(), executor="process", concurrency=1))
    assert in_a_worker == list(twice(lambda n: dice[n].random()))


def test_functions_imported_from_a_global_generator_are_seeded_for_each_call():
    uniform, rand, default = random.uniform, np.random.rand, np.random.mtrand._rand

    def by_module(_):
        return random.uniform(0, 1), np.random.rand(), np.random.rand()

    def imported(_):
        return uniform(0, 1), rand(), default.rand()

    numbers = ap.source(range(20))
    expected = list(numbers.map(by_module, **IN_TWO))
    assert list(numbers.map(imported, **IN_TWO)) == expected
    assert list(numbers.map(imported).loader(host="process")) == expected


def test_a_host_draws_as_the_caller_would_and_refuses_to_start_again():
    generator, setting = random.Random(0), [0]
    pipe = ap.source(range(3)).map(lambda _: generator.random() + setting[0])
    with pipe.loader(host="process") as loader:
        same = random.Random(0)
        assert [*loader, *loader] == [same.random() for _ in range(6)]
        setting[0] = 1
        with pytest.raises(ap.WorkerError, match=r"would start again.*ap\.rng\(\)"):
            list(loader)
