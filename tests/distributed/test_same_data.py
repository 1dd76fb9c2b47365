"""Ranks that don't divide the same data raise, and those that all repeat it are warned."""

import asyncio
import re

import pytest
from helpers import run_ranks
from torch.utils.data import DataLoader, DistributedSampler

import asyncpipe as ap

JOB = """
import json, os
import torch, torch.distributed as dist
dist.init_process_group("gloo")
rank = dist.get_rank()

class OwnShare(torch.utils.data.IterableDataset):
    def __iter__(self):
        return ({"x": torch.tensor([n // 2 * n]), "y": 0} for n in range(rank, 16, 2))

def epochs(source, fn=lambda item: item, verify=True, **options):
    pipe = ap.source(source, verify=verify).map(fn).batch(4)
    try:
        with pipe.to_torch(**options) as dataset:
            return [sum(map(len, dataset)) for _ in range(2)]
    except ap.RankError as error:
        return str(error)

paths, rows = [f"{n}.jpg" for n in range(16)], [{"n": n} for n in range(16)]
out = {
    "order": epochs(paths[:: 1 - 2 * rank]),
    "unverified": epochs([f"{rank}/{path}" for path in paths], verify=False),
    "iterable": epochs(OwnShare()),
    "own": epochs(OwnShare(), shard=False),
    "list in place": epochs(rows, lambda row: row.update(a=1)),
}
rows = [{"n": n} for n in range(16)]
out["iterable in place"] = epochs(lambda: iter(rows), lambda row: row.update(a=1))
def late(pipe):
    try:
        with pipe.to_torch() as dataset:
            return [len(list(dataset)) for _ in range(2)]
    except ap.RankError as error:
        return str(error)

many, own = ap.source(range(600)), lambda: ap.source(OwnShare())
out["late"] = [
    late(ap.concat(many, own())),
    late(ap.mix([many, own()], [100, 1])),
    late(ap.source(lambda: iter([0, 0, 0, *range(rank, 40, 2)]), executor="inline")),
]
out["late and alike"] = late(ap.concat(ap.source(range(6)), ap.source(lambda: iter(range(10)))))

class Photos(torch.utils.data.Dataset):
    def __init__(self, paths):
        self.paths = paths
    def __len__(self):
        return len(self.paths)
    def __getitem__(self, index):
        return index

def of(dataset):
    return ap.source(dataset, executor="inline")

out["dataset"] = late(of(Photos(paths[:: 1 - 2 * rank])))
out["dataset on each node"] = late(of(Photos([f"{rank}/{path}" for path in paths])))
out["subset"] = late(of(torch.utils.data.Subset(Photos(paths), range(rank, 8 + rank))))

def plain(pipe, seed=0):
    # One rank after the other, since it is the later one that notices.
    try:
        if rank:
            dist.barrier()
        with pipe.loader(rank=rank, world_size=2, seed=seed) as loader:
            return len(list(loader))
    except ap.RankError as error:
        return str(error)
    finally:
        if not rank:
            dist.barrier()

if not rank:
    next(iter(ap.source(range(4)).shard()))
out["plain"] = [
    plain(ap.source(paths[:: 1 - 2 * rank])),
    plain(own()),
    plain(ap.source(paths).shuffle(), seed=rank),
    plain(ap.source(paths).shard().shuffle(), seed=rank),
]
with open(f"{rank}.json", "w") as file:
    json.dump(out, file)
dist.barrier()
dist.destroy_process_group()
"""


@pytest.mark.slow
def test_ranks_compare_their_lists_and_iterables(tmp_path):
    outs = run_ranks(tmp_path, JOB, 2)
    first, second = (out.pop("plain") for out in outs)
    assert (first, second.pop()) == ([8, 4, 8, 8], 8)
    for message, cause in zip(second, ["in order", "its first", "seed"], strict=True):
        assert cause in message
    for out in outs:
        assert ".paths in the order" in out.pop("dataset")
        assert "random_split" in out.pop("subset")
        assert "its items, in order" in out.pop("order")
        assert re.search("its first.*shard=False", out.pop("iterable"))
        for message in out.pop("late"):
            assert re.search("its first.*shard=False", message)
        assert out == {name: [8, 8] for name in out}


def test_a_dataloader_with_a_distributed_sampler_is_not_divided_again():
    loader = DataLoader(range(8), 2, sampler=DistributedSampler(range(8), 2, 0))
    with pytest.raises(ap.RankError, match="divided among ranks already"):
        list(ap.source(loader).loader(rank=0, world_size=2))


@pytest.fixture
def two_ranks(monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")


@pytest.mark.parametrize("start", [lambda pipe: pipe.loader(), lambda pipe: pipe])
def test_a_plain_loader_among_several_ranks_warns_once(two_ranks, start):
    loader = start(ap.source(range(4)))
    with pytest.warns(UserWarning, match="2 ranks.*world_size=1") as caught:
        assert [-item for item in loader] == [0, -1, -2, -3]
    assert [each.filename for each in caught] == [__file__]
    if isinstance(loader, ap.Loader):
        list(loader)


def test_what_is_meant_for_every_rank_does_not_warn(two_ranks):
    pipe = ap.source(range(4))
    assert list(pipe.loader(world_size=1)) == list(pipe.to_torch(shard=False)) == [0, 1, 2, 3]
    assert (pipe[2], sum(pipe), asyncio.run(pipe.to_list())) == (2, 6, [0, 1, 2, 3])
    assert list(pipe.shard().map(lambda n: sum(pipe.take(n)))) == [0, 3]
    assert list(pipe.shard().flat_map(pipe.take)) == [0, 0, 1, 2]


@pytest.mark.parametrize("same", [True, False])
def test_loops_that_repeat_a_shuffled_epoch_warn_once(same):
    data = ap.source(range(9))
    pipe = data.shuffle().batch(3)

    def train():
        for _ in range(4):
            for _ in pipe if same else data.shuffle().batch(3):
                pass

    with pytest.warns(UserWarning, match="same order") as caught:
        train()
    assert [each.filename for each in caught] == [__file__]


def test_other_loops_do_not_warn():
    data = ap.source(range(9))
    loader = data.shuffle().loader()
    for size in (1, 2):
        for pipe in (data, loader, data.shuffle().batch(size), ap.source([size]).shuffle()):
            for _ in pipe:
                pass


def test_a_loop_through_enumerate_is_a_loop(two_ranks):
    data = ap.source(range(9))

    def train():
        for _ in range(20):
            for _ in enumerate(data.shuffle(), start=1):
                pass

    with pytest.warns(UserWarning, match="same order") as caught:
        train()
    messages = [str(each.message) for each in caught]
    assert sum("Each loop" in message for message in messages) == 1
    assert "2 ranks" in messages[0]


def test_a_peek_is_no_loop():
    pipe = ap.source(range(9)).shuffle()
    first = next(iter(pipe))
    assert list(pipe)[:1] == [first]
    assert next(iter(pipe)) == first
