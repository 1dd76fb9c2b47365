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
def test_workers_repeat_each_other_only_for_their_first_three_samples(kind, changes):
    data, drawn = Noise(KINDS[kind]()), []
    with ap.source(data, concurrency=2).loader() as loader:
        for epoch in range(3):
            data.epoch = epoch * changes
            drawn += loader
    assert len(drawn) == 600
    assert {n for n in drawn if drawn.count(n) > 1} <= {data[0] for _ in range(3)}


@pytest.mark.parametrize("kind", KINDS)
def test_one_worker_draws_as_the_caller_would_though_the_dataset_changes(kind):
    data, drawn = Noise(KINDS[kind]()), []
    with ap.source(data, concurrency=1).loader() as loader:
        for data.epoch in range(3):
            drawn += loader
        data.generator.random()  # A change to the generator itself is sent.
        drawn += loader
    same = KINDS[kind]()
    expected = [same.random() for _ in range(600)]
    assert drawn == expected + expected[1:201]


def test_a_copy_is_reseeded_also_if_its_third_sample_ends_an_epoch():
    generator, setting = random.Random(0), [0]
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        pipe = ap.source(range(3)).map(lambda _: setting and generator.random(), executor=pool)
        with pipe.loader() as loader:
            first, second = (list(loader) for setting[0] in range(2))
    assert sorted(first) == sorted(generator.random() for _ in range(3))
    assert not {*second} & {*first, *(generator.random() for _ in range(3))}


def test_spawned_generators_differ_between_workers_and_epochs():
    generator, setting = np.random.default_rng(0), [0]
    pipe = ap.source(range(100)).map(lambda _: setting and generator.spawn(1)[0].random(), **IN_TWO)
    with pipe.loader() as loader:
        epochs = [list(loader) for setting[0] in range(2)]
    assert repeats([*epochs[0], *epochs[1]]) <= 3 * 2


def test_one_generator_among_many_is_reseeded():
    dice = [random.Random(n) for n in range(100)]
    drawn = list(ap.source(range(1000)).map(lambda _: dice[70].random(), **IN_TWO))
    assert repeats(drawn) <= 3 * 7


def test_ranks_and_hosted_workers_draw_differently():
    pipe = ap.source(Noise(random.Random(0)), concurrency=2)
    ranks = [pipe.to_torch(rank=rank, world_size=2) for rank in range(2)]
    assert "in a host process" in ranks[0].graph()
    assert repeats([n for dataset in ranks for n in dataset]) <= 3 * 3


def test_a_flat_maps_samples_count_one_by_one():
    generator, setting = random.Random(0), [0]

    def yields(_):
        for _ in range(100):
            yield generator.random()

    def lists(_):
        return setting and [*yields(0)]

    assert repeats(list(ap.source(range(2)).flat_map(yields, **IN_TWO))) <= 3
    with ap.source([0]).flat_map(lists, executor="process", concurrency=1).loader() as loader:
        epochs = [list(loader) for setting[0] in range(3)]
    assert len({n for epoch in epochs for n in epoch}) == 300


def test_generators_with_methods_of_their_own(tmp_path):
    class Fixed(random.Random):
        def seed(self, *_):
            super().seed(0)

    assert repeats(list(ap.source(Noise(Fixed()), concurrency=2))) <= 3
    module = "import random\nDICE = random.SystemRandom()\ndef draw(_): return DICE.random()"
    (tmp_path / "entropy.py").write_text(module)
    source = """
        from entropy import draw
        print(len(set(ap.source(range(9)).map(draw, executor="process"))))
    """
    assert run_script(tmp_path, source) == "9\n"


@pytest.mark.slow
def test_torchs_generator_and_another_pool():
    generator = torch.Generator().manual_seed(0)

    def draw(_):
        return torch.rand(1, dtype=torch.float64, generator=generator).item()

    with ProcessPoolExecutor(2, get_context("spawn")) as pool:
        pipe = ap.source(range(100)).map(draw, executor=pool)
        assert repeats([*pipe, *pipe.loader(seed=1)]) <= 3 * 3


def test_a_generator_that_a_module_seeds_at_its_import(tmp_path):
    module = "import random\nDICE = random.Random(0)\ndef draw(_): return DICE.random()"
    (tmp_path / "dice.py").write_text(module)
    source = """
        from dice import draw
        drawn = list(ap.source(range(200)).map(draw, executor="process", concurrency=2))
        print(len(set(drawn)) >= 197)
    """
    assert run_script(tmp_path, source) == "True\n"


def test_what_every_worker_must_draw_alike_is_drawn_alike():
    for_table, fixed, reseeded, left, right = (np.random.default_rng(n) for n in (0, 1, 2, 3, 3))
    tables, setting = {}, [0]

    def look(n):
        for half in range(1 + (n >= 25)):
            tables[half] = tables.get(half) or for_table.permutation(50).tolist()
        reseeded.bit_generator.state = np.random.PCG64(n).state
        in_step = left.random() == right.random()
        return (
            tables[half][n] + setting[0],
            copy.deepcopy(fixed).random(),
            reseeded.random(),
            in_step,
        )

    numbers = ap.source(range(50))
    with numbers.map(look, **IN_TWO).loader() as loader:
        epochs = [list(loader) for setting[0] in range(2)]
    assert epochs == [list(numbers.map(look)) for setting[0] in range(2)]


@pytest.mark.parametrize("count", [50, 100])
def test_a_generator_for_each_item_keeps_its_stream(count):
    dice, items = [random.Random(n) for n in range(count)], ap.source(range(count))
    in_workers = list(items.map(lambda n: dice[n].random(), **IN_TWO))
    assert in_workers == list(items.map(lambda n: dice[n].random()))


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
        for _ in range(2):
            with pytest.raises(ap.WorkerError, match=r"would start again.*ap\.rng\(\)"):
                list(loader)
