"""`ap.DataLoader` beside torch's, on datasets, samplers and arguments that are drawn at random."""

import itertools
import os
import random
import signal

import numpy as np
import pytest
import torch
from helpers import plain, through_json
from torch.utils import data

import asyncpipe as ap

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*fork:DeprecationWarning", "ignore:This DataLoader will create"
)


def noise():
    """Every other normal number is one that its generator had kept, and moves nothing else."""
    return random.gauss(), np.random.randn(), torch.randn(()).item()


def worker():
    info = data.get_worker_info()
    return (-1, 0) if info is None else (info.id, info.seed)


class TwoPartError(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} {second}")


class Rows(data.Dataset):
    def __init__(self, size, error):
        self.size, self.error = size, error

    def __len__(self):
        return self.size

    def __getitem__(self, n):
        if self.error and n == 3:
            raise self.error("bad", "row")
        return {"n": int(n), "x": np.full(3, n, "f4"), "noise": noise(), "worker": worker()}


class ManyRows(Rows):
    def __getitems__(self, indices):
        return [(int(n), len(indices), noise()) for n in indices]


class OwnNoise(Rows):
    """`seed_own` gives each worker's copy a generator."""

    def __init__(self, *args):
        super().__init__(*args)
        self.rng = np.random.default_rng(0)

    def __getitem__(self, n):
        return super().__getitem__(n), self.rng.random()


class Stream(data.IterableDataset):
    def __init__(self, size, error):
        self.size, self.error = size, error

    def __iter__(self):
        order = random.sample(range(self.size), self.size)[4 * max(0, worker()[0]) :]
        for n in order:
            if self.error and n == 3:
                raise self.error("bad", "row")
            yield n, noise(), worker()


class Global(data.Sampler):
    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __iter__(self):
        return iter(np.random.permutation(self.size).tolist())


class Stepwise(Global):
    def __iter__(self):
        for _ in range(self.size):
            yield random.randrange(self.size)


class InPlace(Global):
    def __init__(self, size):
        self.size, self.order, self.rng = size, list(range(size)), random.Random(1)

    def __iter__(self):
        self.rng.shuffle(self.order)
        return iter(self.order)


class Counting(Global):
    def __init__(self, size):
        self.size, self.epoch = size, 0

    def __iter__(self):
        yield from np.random.default_rng(self.epoch).permutation(self.size)
        self.epoch += 1


class Buckets:
    def __init__(self, size):
        self.batches = [list(range(n, size, 4)) for n in range(min(4, size))]
        self.rng = np.random.RandomState(2)

    def __len__(self):
        return len(self.batches)

    def __iter__(self):
        self.rng.shuffle(self.batches)
        for batch in self.batches:
            self.rng.shuffle(batch)
            yield list(batch)


def seed_own(_):
    info = data.get_worker_info()
    info.dataset.rng = np.random.default_rng(info.seed)


def seed_globals(number):
    np.random.seed(number)
    random.seed(torch.initial_seed() + 1)


def noisy_collate(samples):
    return samples, torch.rand(2)


def draw(seed, *, exact=False):
    """A dataset and arguments. With `exact`, only those whose state covers all that is random."""
    dice = random.Random(seed)
    size, workers = dice.randint(5, 14), dice.choice([0, 0, 1, 2, 3])
    kind = dice.choice(
        [Rows, Rows, ManyRows, Stream, Stream, Rows if exact and workers else OwnNoise]
    )
    error = None if exact else dice.choice([None] * 5 + [KeyError, OSError, TwoPartError])
    generator = torch.Generator().manual_seed(seed) if dice.random() < 0.4 else None
    options = {"num_workers": workers, "generator": generator}
    options["collate_fn"] = dice.choice([None, None, noisy_collate])
    if workers:
        options["persistent_workers"] = dice.random() < 0.4
        options["prefetch_factor"] = dice.choice([None, 1, 3])
        options["worker_init_fn"] = dice.choice([None, seed_own, seed_globals])
    own = dice.choice([None, generator, torch.Generator().manual_seed(7)])
    orders = [
        {},
        {"shuffle": True},
        {"shuffle": True},
        {"sampler": data.RandomSampler(range(size), True, 40, own)},
        {"sampler": data.SubsetRandomSampler(range(1, size), own)},
        {"sampler": data.WeightedRandomSampler(range(size), 9, generator=own)},
        {"sampler": data.DistributedSampler(range(size), 2, 1)},
        *({"sampler": each(size)} for each in (Global, Stepwise, InPlace, Counting)),
        {"batch_sampler": Buckets(size)},
    ]
    options |= {} if kind is Stream else dice.choice(orders)
    if "batch_sampler" not in options:
        options["batch_size"] = dice.choice([None, 1, 2, 3, 4])
        options["drop_last"] = bool(options["batch_size"]) and dice.random() < 0.3
    return kind(size, error), options


def seed_all(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def steps(iterator):
    """Each batch, or the type of its error, with what the trainer draws after it."""
    while True:
        try:
            outcome = plain(next(iterator))
        except StopIteration:
            return
        except Exception as error:
            outcome = type(error)
        yield outcome, noise()


def story(kind, seed):
    dataset, options = draw(seed)
    seed_all(seed)
    dice, loader, seen = random.Random(seed), kind(dataset, **options), []
    # How far torch's persistent workers read ahead in a stream is a matter of timing.
    may_leave = not (loader.persistent_workers and isinstance(dataset, Stream))
    for epoch in range(3):
        if hasattr(loader.sampler, "set_epoch"):
            loader.sampler.set_epoch(epoch)
        length = dice.choice([None, None, 0, 2]) if may_leave else None
        if not loader.persistent_workers and dice.random() < 0.2:
            seen.append(list(zip(steps(iter(loader)), steps(iter(loader)), strict=False)))
        else:
            seen.append(list(itertools.islice(steps(iter(loader)), length)))
    if loader.persistent_workers:
        loader._iterator._shutdown_workers()
    return seen, noise(), list(kind(range(9), None, True, generator=options["generator"]))


def seeds(quick, total):
    return [n if n < quick else pytest.param(n, marks=pytest.mark.slow) for n in range(total)]


# For a longer search: ASYNCPIPE_SEEDS=250 pytest -k like_torch
MORE = int(os.environ.get("ASYNCPIPE_SEEDS", "0"))


@pytest.mark.parametrize("seed", seeds(12, MORE or 70))
def test_one_seed_gives_torchs_batches_and_errors(seed):
    assert story(ap.DataLoader, seed) == story(data.DataLoader, seed)


def train(loader, epochs=3, after_step=lambda: None):
    """The batches, and before each the state, as a training loop that draws numbers sees them."""
    batches, states = [], []
    for epoch in range(loader.epoch, epochs):
        loader.set_epoch(epoch)
        states.append((len(batches), through_json(loader.state_dict())))
        for batch in loader:
            batches.append((plain(batch), noise()))
            states.append((len(batches), through_json(loader.state_dict())))
            after_step()
    return batches, states


def drawn_loader(seed, global_seed):
    dataset, options = draw(seed, exact=True)
    seed_all(global_seed)
    return ap.DataLoader(dataset, **options)


@pytest.mark.parametrize("seed", [123, 195, *seeds(8, MORE or 50)])
def test_a_resume_gives_the_rest_of_the_run(seed):
    with drawn_loader(seed, 0) as loader:
        batches, states = train(loader)
    # With workers, the trainer's own numbers are its own to restore.
    part = (lambda steps: [step[0] for step in steps]) if loader.num_workers else list
    for step, state in random.Random(seed).sample(states, 3):
        with drawn_loader(seed, 1) as loader:
            loader.load_state_dict(state)
            rest, later = train(loader)
            assert part(rest) == part(batches[step:])
            more, state = random.Random(step).choice(later)
            loader.load_state_dict(state)
            assert part(train(loader)[0]) == part(batches[step + more :])


@pytest.mark.parametrize("seed", seeds(5, MORE or 25))
def test_killed_workers_change_nothing(seed, workers):
    def kill_one():
        if dice.random() < 0.2 and (alive := workers()):
            dice.choice(alive).send_signal(dice.choice([signal.SIGKILL, signal.SIGINT]))

    dice = random.Random(seed)
    with drawn_loader(seed, 0) as loader:
        expected = train(loader, 2)[0]
    with drawn_loader(seed, 0) as loader:
        assert train(loader, 2, kill_one)[0] == expected
    assert not workers()
