"""A torch dataset inside torch's DataLoader and torchdata's StatefulDataLoader."""

import itertools
import multiprocessing
import os
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers import plain, run_ranks
from torch.utils.data import DataLoader, IterableDataset, get_worker_info
from torchdata.stateful_dataloader import StatefulDataLoader

import asyncpipe as ap

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*fork:DeprecationWarning",
    "ignore:This DataLoader will create",
    "ignore:'set_vital' is deprecated",
)

PIPE = ap.source(range(26)).shuffle().filter(lambda n: n % 9).shuffle(4)
SETTINGS = [
    {"num_workers": 0},
    {"num_workers": 1},
    {"num_workers": 3},
    {"num_workers": 2, "persistent_workers": True},
]


def epochs(count, pipe=PIPE, seed=3):
    with pipe.loader(seed=seed) as loader:
        return [list(loader) for _ in range(count)]


def numbers(batches):
    return [n for batch in batches for n in batch.tolist()]


@pytest.mark.parametrize(
    "settings",
    [*SETTINGS, {"num_workers": 1, "multiprocessing_context": "spawn", "persistent_workers": True}],
    ids=str,
)
def test_each_epoch_is_that_of_a_plain_loop(settings):
    dataset, expected = PIPE.to_torch(seed=3), epochs(8)
    loader = DataLoader(dataset, batch_size=4, **settings)
    assert [numbers(loader) for _ in range(2)] == expected[:2]
    assert next(iter(loader)).tolist() == expected[2][:4]
    assert dataset.epoch == 3
    assert numbers(loader) == expected[3]
    dataset.set_epoch(1)
    assert numbers(loader) == expected[1]
    assert list(dataset) == expected[2]
    assert numbers(loader) == expected[3]


def test_a_worker_may_have_workers_of_its_own():
    pipe = ap.source(range(20)).shuffle().map(abs, executor="process").batch(4).collate()
    loader = DataLoader(pipe.to_torch(seed=3), batch_size=None, num_workers=2)
    assert plain([list(loader), list(loader)]) == plain(epochs(2, pipe))


def test_a_dataset_that_is_made_in_a_worker_is_that_workers_own():
    class Parts(IterableDataset):
        def __iter__(self):
            return iter(ap.source(range(get_worker_info().id, 6, 2)).to_torch())

    assert list(DataLoader(Parts(), None, num_workers=2)) == list(range(6))


@pytest.mark.parametrize("workers", [0, 1])
def test_ranks_that_are_forked_with_the_dataset_have_epochs_of_their_own(workers):
    dataset, context = PIPE.to_torch(seed=3, uneven="allow"), multiprocessing.get_context("fork")
    results = context.SimpleQueue()

    def train(rank):
        os.environ.update(RANK=str(rank), WORLD_SIZE="2")
        loader = DataLoader(dataset, None, num_workers=workers)
        results.put([list(loader), list(loader)])

    for rank in range(2):
        process = context.Process(target=train, args=(rank,))
        process.start()
        process.join()
        assert process.exitcode == 0
        with PIPE.loader(seed=3, rank=rank, world_size=2) as expected:
            assert results.get() == [list(expected), list(expected)]


def test_a_pool_from_outside_a_worker_is_refused():
    with ThreadPoolExecutor(1) as pool, pytest.raises(ap.Error, match="num_workers=0"):
        list(DataLoader(PIPE.map(abs, executor=pool).to_torch(), None, num_workers=1))


def test_a_position_that_only_a_worker_knows_is_not_guessed():
    dataset = PIPE.to_torch(seed=3)
    items = iter(dataset)
    next(items)
    state = dataset.state_dict()
    dataset.load_state_dict(state)
    loader = DataLoader(dataset, batch_size=None, num_workers=1, persistent_workers=True)
    assert [list(loader), list(loader)] == [epochs(1)[0][1:], epochs(2)[1]]
    with pytest.raises(ap.StateError, match="StatefulDataLoader"):
        dataset.state_dict()
    dataset.set_epoch(dataset.epoch)
    assert dataset.state_dict()["epoch"] == 2
    dataset.load_state_dict(state)
    with pytest.raises(ap.StateError, match="persistent workers"):
        list(loader)


@pytest.mark.slow
@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_a_stateful_dataloader_resumes_exactly(settings):
    def make(seed):
        return StatefulDataLoader(PIPE.to_torch(seed=seed), batch_size=4, **settings)

    loader, expected, states = make(3), epochs(4), []
    assert numbers(loader) == expected[0]
    for step, _ in enumerate(loader, 1):
        states.append((pickle.dumps(loader.state_dict()), [expected[1][4 * step :], expected[2]]))
    states.append((pickle.dumps(loader.state_dict()), expected[2:]))
    for state, following in states:
        resumed = make(0)
        resumed.load_state_dict(pickle.loads(state))
        assert [numbers(resumed), numbers(resumed)] == following


def test_a_stateful_dataloader_resumes_from_before_its_first_batch():
    first, second = (StatefulDataLoader(PIPE.to_torch(seed=s), None, num_workers=1) for s in (3, 0))
    second.load_state_dict(first.state_dict())
    assert list(itertools.islice(first, 5)) == epochs(1)[0][:5]
    assert [list(second), list(second)] == epochs(2)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_of_several_ranks_keep_in_step(tmp_path, method):
    source = """
        import json, sys, warnings, torch, torch.distributed as dist
        warnings.simplefilter("ignore")

        def is_kept(n):
            return n % 2 == 0 or n < 4

        if __name__ == "__main__":
            dist.init_process_group("gloo")
            pipe, out = ap.source(range(8)).filter(is_kept), []
            for method in ("fork", sys.argv[1]):
                loader = torch.utils.data.DataLoader(
                    pipe.to_torch(), None, num_workers=1, multiprocessing_context=method
                )
                out += [[dist.barrier() or n for n in loader] for _ in range(2)]
            with open(f"{dist.get_rank()}.json", "w") as file:
                json.dump(out, file)
            dist.destroy_process_group()
    """
    assert run_ranks(tmp_path, source, 2, method) == [[[0, 2, 4, 6]] * 4, [[1, 3, 1, 3]] * 4]
