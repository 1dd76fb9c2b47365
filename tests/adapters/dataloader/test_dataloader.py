"""`ap.DataLoader` beside torch's, argument by argument."""

import asyncio
import inspect
import itertools
import os
import pickle
import random
import sqlite3
import time

import numpy as np
import pytest
import torch
from helpers import plain, record, run_script, through_json
from torch.utils import data

import asyncpipe as ap

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*fork:DeprecationWarning", "ignore:This DataLoader will create"
)


class Squares(data.Dataset):
    offset = 0

    def __len__(self):
        return 23

    def __getitem__(self, n):
        return {"n": n + self.offset, "x": np.full(2, n * n, np.float32), "pair": (str(n), 0.5)}


class Many(Squares):
    def __getitems__(self, indices):
        return [(n, len(indices)) for n in indices]


class ByName(data.Dataset):
    def __getitem__(self, key):
        return len(key)


class Noisy(data.Dataset):
    def __len__(self):
        return 23

    def __getitem__(self, n):
        return n, random.random(), np.random.rand(), torch.rand(()).item()


class Stream(data.IterableDataset):
    """Its workers' parts differ in length."""

    def __init__(self, count=23):
        self.numbers = range(count)

    def __len__(self):
        return len(self.numbers)

    def __iter__(self):
        info = data.get_worker_info()
        return iter(
            self.numbers if info is None else self.numbers[: 9 + 14 * info.id : 1 + info.id]
        )


class Whole(Stream):
    def __iter__(self):
        return iter(self.numbers)


def take_a_part(worker):
    info = data.get_worker_info()
    info.dataset.numbers = info.dataset.numbers[worker :: info.num_workers]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def both(dataset, *args, epochs=2, **options):
    theirs = data.DataLoader(dataset, *args, **options)
    with ap.DataLoader(dataset, *args, **options) as ours:
        expected = [plain(list(iter(theirs))) for _ in range(epochs)]
        assert [plain(list(iter(ours))) for _ in range(epochs)] == expected
        assert len(ours) == len(theirs)
    assert expected[0]


@pytest.mark.parametrize(
    ("dataset", "options"),
    [
        (Squares(), {}),
        (Squares(), {"batch_size": 5}),
        (Squares(), {"batch_size": 5, "drop_last": True}),
        (Squares(), {"batch_size": None}),
        (Squares(), {"batch_size": None, "collate_fn": repr}),
        (Squares(), {"batch_size": 2, "sampler": [4, 4, 1]}),
        (Squares(), {"batch_size": 3, "sampler": data.DistributedSampler(Squares(), 2, 1)}),
        (Squares(), {"batch_sampler": [[1], [5, 2, 0], [7, 7]]}),
        (Squares(), {"batch_size": 4, "collate_fn": lambda batch: [s["n"] for s in batch]}),
        (Squares(), {"batch_size": 4, "num_workers": 2, "prefetch_factor": 1, "timeout": 60}),
        (Many(), {"batch_size": 5}),
        (Many(), {"batch_size": 5, "num_workers": 1, "multiprocessing_context": "fork"}),
        (ByName(), {"batch_size": 2, "sampler": ["a", ("b", "c"), "def"]}),
        (torch.arange(9), {"batch_size": None, "sampler": [[0, 3], [2]]}),
        (data.TensorDataset(torch.eye(5), torch.arange(5)), {"batch_size": 2}),
        (Stream(), {"batch_size": 5}),
        (Stream(), {"batch_size": None}),
        (Stream(), {"batch_size": 2, "num_workers": 2}),
        (Stream(), {"batch_size": 2, "num_workers": 2, "drop_last": True}),
        (Whole(), {"batch_size": None, "num_workers": 2, "worker_init_fn": take_a_part}),
        (Whole(), {"num_workers": 2, "worker_init_fn": take_a_part, "persistent_workers": True}),
    ],
    ids=lambda value: ",".join(value) if isinstance(value, dict) else type(value).__name__,
)
def test_it_gives_what_torch_gives(dataset, options):
    both(dataset, **options)


def test_it_has_torchs_arguments_and_attributes():
    assert inspect.signature(ap.DataLoader.__init__) == inspect.signature(data.DataLoader.__init__)
    loader = ap.DataLoader(Squares(), 4, True)
    assert isinstance(loader, data.DataLoader)
    assert (loader.batch_size, type(loader.sampler)) == (4, data.RandomSampler)


@pytest.mark.parametrize(
    ("dataset", "options"),
    [
        (Squares(), {"shuffle": True, "sampler": [1]}),
        (Squares(), {"batch_size": 2, "batch_sampler": [[1]]}),
        (Squares(), {"batch_size": 0}),
        (Squares(), {"num_workers": -1}),
        (Squares(), {"persistent_workers": True}),
        (Stream(), {"shuffle": True}),
    ],
)
def test_it_refuses_what_torch_refuses(dataset, options):
    with pytest.raises(ValueError, match=r".") as theirs:
        data.DataLoader(dataset, **options)
    with pytest.raises(ValueError, match=r".") as ours:
        ap.DataLoader(dataset, **options)
    assert str(ours.value) == str(theirs.value)


def two_epochs(loader):
    return [torch.cat(list(loader)).tolist() for _ in range(2)]


def test_a_shuffle_follows_the_generator_or_else_the_global_seed():
    def shuffled(seed, own):
        generator = torch.Generator().manual_seed(seed) if own else None
        loader = ap.DataLoader(range(30), 4, shuffle=True, generator=generator)
        torch.manual_seed(random.getrandbits(32) if own else seed)
        return two_epochs(loader)

    for own in (True, False):
        first, second = shuffled(1, own)
        assert sorted(first) == sorted(second) == list(range(30))
        assert first != second
        assert shuffled(1, own) == [first, second] != shuffled(2, own)


def test_a_samplers_epoch_is_the_users_to_set():
    sampler = data.DistributedSampler(range(20), 2, 0)
    loader = ap.DataLoader(range(20), None, sampler=sampler)
    for epoch in (5, 5, 2):
        sampler.set_epoch(epoch)
        assert list(loader) == list(sampler)
    loader.set_epoch(7)
    assert sampler.epoch == 7


class Counting(data.Sampler):
    epoch = 0

    def __iter__(self):
        self.epoch += 1
        return iter(range(self.epoch))


class Globally(data.Sampler):
    def __iter__(self):
        order = np.random.permutation(23).tolist()
        random.shuffle(order)
        yield from order


class OwnGenerator(data.Sampler):
    def __init__(self):
        self.dice = random.Random(0)

    def __iter__(self):
        return iter(self.dice.sample(range(23), 23))


def test_a_sampler_may_keep_count_or_never_end():
    assert two_epochs(ap.DataLoader(range(9), sampler=Counting())) == [[0], [0, 1]]
    endless = ap.DataLoader(range(3), 2, sampler=itertools.cycle(range(3)))
    assert torch.cat(list(itertools.islice(endless, 3))).tolist() == [0, 1, 2] * 2


@pytest.mark.parametrize(
    "options",
    [
        lambda: {"shuffle": True},
        lambda: {
            "shuffle": True,
            "generator": torch.Generator().manual_seed(random.getrandbits(9)),
        },
        lambda: {"sampler": data.WeightedRandomSampler(range(23), 20)},
        lambda: {"sampler": OwnGenerator()},
    ],
)
def test_it_resumes_at_every_step_and_goes_on_alike(options):
    loader = ap.DataLoader(Squares(), 4, **options())
    first = plain(list(loader))
    _, items, states = record(loader)
    following = plain(list(loader))
    assert first != items != following
    for step, state in enumerate(states):
        resumed = ap.DataLoader(Squares(), 4, **options())
        resumed.load_state_dict(state)
        assert [plain(list(resumed)), plain(list(resumed))] == [items[step:], following]


def test_a_sampler_that_draws_from_the_global_generators_resumes_and_leaves_them_alone():
    _, items, states = record(ap.DataLoader(Squares(), 4, sampler=Globally()))
    resumed = ap.DataLoader(Squares(), 4, sampler=Globally())
    resumed.load_state_dict(states[2])
    before = random.getstate()
    assert plain(list(resumed)) == items[2:]
    assert random.getstate() == before


def test_another_order_or_world_size_is_refused_and_another_rank_is_taken_to_the_step():
    def resumed(sampler):
        loader = ap.DataLoader(range(20), None, sampler=sampler)
        loader.load_state_dict(state)
        return list(loader)

    state = record(
        ap.DataLoader(range(20), None, sampler=data.DistributedSampler(range(20), 2, 0))
    )[2][3]
    other = data.DistributedSampler(range(20), 2, 1)
    assert resumed(other) == list(other)[3:]
    with pytest.raises(ap.StateError, match=r"set_epoch\(\)"):
        resumed(data.DistributedSampler(range(20), 2, 0, seed=1))
    with pytest.raises(ap.StateError, match="2 ranks"):
        resumed(data.DistributedSampler(range(20), 4, 0))


def test_a_state_resumes_on_another_number_of_workers_with_new_random_numbers():
    with ap.DataLoader(Noisy(), 4, True, num_workers=2) as loader:
        items, _, states = record(loader)
    for workers in (0, 1, 3):
        with ap.DataLoader(Noisy(), 4, True, num_workers=workers) as loader:
            loader.load_state_dict(states[2])
            rest = list(loader)
        assert plain([batch[0] for batch in rest]) == plain([batch[0] for batch in items[2:]])
        assert len({x for batch in items[:2] + rest for x in batch[3].tolist()}) == 23


class NoisyStream(data.IterableDataset):
    def __init__(self, crash=None):
        self.crash = crash

    def __iter__(self):
        for n in range(7 + 4 * data.get_worker_info().id):
            if n == 9 and self.crash and not self.crash.exists():
                self.crash.touch()
                os._exit(1)
            yield random.random()


def test_an_iterable_in_workers_resumes_and_outlives_a_crash(tmp_path):
    def make(crash=None):
        seeded = torch.Generator().manual_seed(0)
        return ap.DataLoader(NoisyStream(crash), 2, num_workers=2, generator=seeded)

    with make() as loader, make(tmp_path / "crashed") as crashing:
        _, items, states = record(loader)
        assert plain(list(crashing)) == items
        assert (tmp_path / "crashed").exists()
        for step, state in enumerate(states):
            crashing.load_state_dict(state)
            assert plain(list(crashing)) == items[step:]


class Whoami(Squares):
    def __getitem__(self, n):
        time.sleep(0.01)
        info = data.get_worker_info()
        return info.id, info.num_workers, info.dataset is self, self.started, self.offset


def start(worker):
    dataset = data.get_worker_info().dataset
    dataset.started = getattr(dataset, "started", "") + str(worker)


@pytest.mark.parametrize("persistent", [False, True])
def test_workers_know_who_they_are_and_only_persistent_ones_are_kept(persistent, workers):
    dataset = Whoami()
    options = {"worker_init_fn": start, "persistent_workers": persistent, "collate_fn": tuple}
    with ap.DataLoader(dataset, None, num_workers=2, **options) as loader:
        assert set(loader) == {(n, 2, True, str(n), 0) for n in (0, 1)}
        first, dataset.offset = workers(), 1
        assert set(loader) == {(n, 2, True, str(n), 1 - persistent) for n in (0, 1)}
        assert workers() == first
        assert len(first) == 2 * persistent


class Faulty(Squares):
    def __init__(self, fault):
        self.fault = fault

    def __getitem__(self, n):
        return self.fault() if n == 6 else n


def test_a_map_style_worker_that_dies_is_replaced(tmp_path):
    def crash_once():
        if not (tmp_path / "crashed").exists():
            (tmp_path / "crashed").touch()
            os._exit(1)
        return 6

    with ap.DataLoader(Faulty(crash_once), 4, num_workers=1, in_order=False) as loader:
        assert sorted(torch.cat(list(loader)).tolist()) == list(range(23))
        assert loader.stats()["dataset"].items == 6


@pytest.mark.parametrize("workers", [0, 1])
def test_an_error_keeps_its_type_and_names_the_index_and_a_resume_tries_it_again(workers):
    with ap.DataLoader(Faulty(lambda: 1 / 0), 4, num_workers=workers) as loader:
        with pytest.raises(ZeroDivisionError, match="for the index 6"):
            list(loader)
        loader.load_state_dict(loader.state_dict())
        loader.dataset.fault = lambda: 6
        assert torch.cat(list(loader)).tolist() == list(range(4, 23))


class Local:
    def __call__(self):
        class HiddenError(Exception):
            pass

        raise HiddenError("its text")


@pytest.mark.parametrize(
    ("fault", "options", "kind", "words"),
    [
        (lambda: next(iter(())), {}, RuntimeError, "cut the epoch short"),
        (lambda: next(iter(())), {"num_workers": 1}, RuntimeError, "cut the epoch short"),
        (Local(), {"num_workers": 1}, RuntimeError, "its text"),
        (lambda: (n for n in ()), {"num_workers": 1}, TypeError, "pickle 'generator'"),
        (lambda: os._exit(7), {"num_workers": 2}, RuntimeError, r"unexpectedly.*7.*\[4, 5, 6, 7"),
        slow(lambda: time.sleep(60), {"num_workers": 1, "timeout": 2}, RuntimeError, "timed out"),
    ],
)
def test_no_fault_is_silent_or_hangs(fault, options, kind, words):
    with ap.DataLoader(Faulty(fault), 4, collate_fn=list, **options) as loader:
        batches = iter(loader)
        assert next(batches) == [0, 1, 2, 3]
        with pytest.raises(kind, match=words):
            next(batches)


def test_without_workers_the_dataset_runs_on_the_callers_thread_as_in_torch():
    class Rows(Squares):
        def __getitem__(self, n):
            return connection.execute("select ?", [n]).fetchone()[0] + torch.rand(())

    connection = sqlite3.connect(":memory:")
    found = []
    for kind in (data.DataLoader, ap.DataLoader):
        torch.manual_seed(0)
        found.append([batch.tolist() + torch.rand(1).tolist() for batch in kind(Rows(), 4)])
    connection.close()
    assert found[0] == found[1]


def test_async_for():
    async def main():
        async with ap.DataLoader(Squares(), 4) as loader:
            return [batch async for batch in loader], through_json(loader.state_dict())

    batches, state = asyncio.run(main())
    assert plain(batches) == plain(list(data.DataLoader(Squares(), 4)))
    assert state["epoch"] == 1


def test_pin_memory_is_as_in_torch():
    loader = ap.DataLoader(range(4), 2, pin_memory=True)
    if torch.cuda.is_available():
        assert all(batch.is_pinned() for batch in loader)
    else:
        with pytest.warns(UserWarning, match="pin_memory"):
            assert two_epochs(loader)[0] == [0, 1, 2, 3]


def test_it_pickles_with_its_epoch():
    loader = ap.DataLoader(range(30), 4, sampler=OwnGenerator())
    list(loader)
    copy = pickle.loads(pickle.dumps(loader))
    assert (copy.epoch, two_epochs(copy)) == (1, two_epochs(loader))


@pytest.mark.slow
def test_a_torch_dataset_of_ours_keeps_its_own_epochs_inside_it():
    pipe = ap.source(range(20)).shuffle()
    expected = two_epochs(pipe.batch(4).collate().loader())
    assert two_epochs(ap.DataLoader(pipe.to_torch(), 4)) == expected
    assert two_epochs(ap.DataLoader(pipe.to_torch(), 4, num_workers=2)) == expected


@pytest.mark.parametrize(("workers", "persistent"), [(0, False), (2, False), (2, True)])
def test_datapipes_are_shuffled_and_sharded_as_in_torch(workers, persistent):
    def make(kind, seed):
        torch.manual_seed(seed)
        pipe = data.datapipes.iter.IterableWrapper(range(12)).shuffle().sharding_filter()
        return kind(pipe, 2, True, num_workers=workers, persistent_workers=persistent)

    theirs = make(data.DataLoader, 0)
    expected = [plain(list(iter(theirs))) for _ in range(3)]
    with make(ap.DataLoader, 0) as ours:
        epochs = [record(ours) for _ in range(3)]
    assert [epoch[1] for epoch in epochs] == expected
    for step in (0, 3):
        with make(ap.DataLoader, 1) as ours:
            ours.load_state_dict(epochs[1][2][step])
            assert [record(ours)[1], record(ours)[1]] == [expected[1][step:], expected[2]]


class Shuffled(data.IterableDataset):
    def __init__(self, seeded):
        self.seeded = seeded

    def __iter__(self):
        return iter((random if self.seeded else random.SystemRandom()).sample(range(999), 20))


@pytest.mark.parametrize("workers", [0, 1])
def test_an_iterable_is_replayed_exactly_or_not_at_all(workers):
    with ap.DataLoader(Shuffled(True), 4, num_workers=workers) as loader:
        _, items, states = record(loader)
        loader.load_state_dict(states[2])
        assert plain(list(loader)) == items[2:]
        loader.dataset.seeded = False
        loader.load_state_dict(states[2])
        with pytest.raises(ap.StateError, match="batches"):
            list(loader)


class Reusing:
    def __len__(self):
        return 6

    def __iter__(self):
        batch = []
        for n in range(6):
            batch[:] = n, n + 9
            yield batch


class Stepping(data.Sampler):
    def __init__(self):
        self.dice, self.at = random.Random(0), 0

    def __iter__(self):
        self.at += 2
        return iter(range(self.at - 2, self.at))


def test_samplers_with_habits():
    with ap.DataLoader(range(20), batch_sampler=Reusing(), num_workers=1) as loader:
        assert [batch.tolist() for batch in loader] == [[n, n + 9] for n in range(6)]
    assert two_epochs(ap.DataLoader(range(9), sampler=Stepping())) == [[0, 1], [2, 3]]
    sampler = data.RandomSampler(range(30), generator=torch.Generator())
    assert len({tuple(ap.DataLoader(range(30), None, sampler=sampler)) for _ in range(2)}) == 2


def test_without_workers_nothing_is_read_ahead_and_a_loop_outlives_an_error():
    loader = ap.DataLoader(range(99), None, sampler=iter(range(99)))
    assert [next(iter(loader)) for _ in range(3)] == [0, 1, 2]
    batches = iter(ap.DataLoader(Faulty(lambda: 1 / 0), 7))
    with pytest.raises(ZeroDivisionError):
        next(batches)
    assert (next(batches)[0], len(batches)) == (7, 4)


def test_a_shared_tensor_reaches_persistent_workers():
    dataset = Squares()
    dataset.offset = torch.zeros((), dtype=torch.int64).share_memory_()
    with ap.DataLoader(dataset, 23, num_workers=1, persistent_workers=True) as loader:
        for epoch in range(2):
            dataset.offset.fill_(epoch)
            assert next(iter(loader))["n"][0] == epoch


@pytest.mark.slow
def test_a_script_needs_only_another_import(tmp_path):
    source = """
        import sys
        assert "torch" not in sys.modules
        from asyncpipe import DataLoader

        class Doubles:
            __len__ = lambda self: 4
            __getitem__ = lambda self, n: 2 * n

        print([batch.tolist() for batch in DataLoader(Doubles(), batch_size=3, num_workers=1)])
    """
    assert run_script(tmp_path, source) == "[[0, 2, 4], [6]]\n"


def test_a_samplers_own_rank_of_0_is_not_taken_for_none(monkeypatch):
    def loader(rank):
        return ap.DataLoader(range(12), 2, sampler=data.DistributedSampler(range(12), 2, rank))

    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "4")
    first, other = loader(0), loader(1)
    next(iter(first))
    other.load_state_dict(first.state_dict())
    assert plain(list(other)) == plain(list(loader(1)))[1:]
