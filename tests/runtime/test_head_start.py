"""`head_start=True`: the next epoch is begun before it is asked for, and nothing else differs."""

import asyncio
import gc
import itertools
import json
import threading

import numpy as np
import pytest
from helpers import (
    EXECUTORS,
    On,
    eventually,
    record,
    run_ranks,
    run_script,
    settle,
    write_shards,
)

import asyncpipe as ap


def jitter(value):
    return value, int(ap.rng().integers(1000))


def not_sevens(number):
    if number % 7 == 0:
        raise ValueError(number)
    return number


def numbers(count=23):
    return ap.source(range(count)).shuffle()


def torchs_sampler(count):
    from torch.utils.data import RandomSampler  # Here, or each worker would import torch.

    return RandomSampler(range(count))


def shards(folder):
    write_shards(folder, [9, 4, 11])
    samples = ap.files(folder / "*.tar").shuffle().read_tar().shuffle(6)
    return samples.map(lambda sample: sample["__key__"])


PIPES = {
    "indexed": lambda on, _: on.map(numbers(), jitter).batch(4).collate(),
    "shards": lambda on, folder: on.map(shards(folder), jitter).batch(4),
    "skips": lambda on, _: on.map(numbers(), not_sevens, on_error="skip").shuffle(5),
    "sampler": lambda on, _: on.map(numbers().sample(torchs_sampler(23)), jitter),
    "function": lambda on, _: on.map(ap.source(lambda: iter(range(23))), jitter).prefetch(3),
    "concat": lambda on, folder: on.map(ap.concat(numbers(), shards(folder)), jitter),
    "steps": lambda on, _: on.map(numbers(7).repeat(), jitter).batch(3).take(6),
    "cache": lambda on, folder: on.map(ap.source(range(23)), jitter).cache(folder).shuffle(5),
    "pack": lambda on, _: on.map(numbers(), jitter).map(list).pack(8).batch(2).collate(),
    "empty": lambda on, _: on.filter(numbers(), lambda _: False),
}


@pytest.mark.slow
@pytest.mark.parametrize("executor", EXECUTORS)
@pytest.mark.parametrize("name", PIPES)
def test_items_and_states_are_the_same(tmp_path, name, executor):
    pipe = PIPES[name](On(executor), tmp_path)
    with pipe.loader(seed=3, head_start=True) as early, pipe.loader(seed=3) as usual:
        for _ in range(3):
            assert record(early)[1:] == record(usual)[1:]
            assert early.state_dict() == usual.state_dict()


@pytest.mark.parametrize("uneven", ["pad", "drop", "allow"])
@pytest.mark.parametrize("rank", [0, 2])
def test_a_rank_gets_the_same(rank, uneven):
    pipe = numbers(25).map(jitter, executor="thread").batch(4)
    options = {"rank": rank, "world_size": 3, "uneven": uneven, "device": "cpu"}
    with pipe.to_torch(head_start=True, **options) as early, pipe.to_torch(**options) as usual:
        for _ in range(3):
            assert record(early)[1:] == record(usual)[1:]
        assert early.stats()["shuffle"].items >= usual.stats()["shuffle"].items


@pytest.mark.slow
def test_ranks_that_must_talk_get_the_same(tmp_path):
    write_shards(tmp_path, [40, 9, 31, 22, 5])
    source = """
        import json, torch.distributed as dist

        dist.init_process_group("gloo")
        samples = ap.files("*.tar").shuffle().read_tar().shuffle(8)
        pipe, out = samples.map(lambda s: s["__key__"]).batch(4), []
        for head_start in (False, True):
            out.append([])
            for uneven in ("pad", "drop"):
                with pipe.to_torch(head_start=head_start, uneven=uneven) as dataset:
                    for epoch in (0, 1, 5, 6):
                        dataset.set_epoch(epoch)
                        out[-1].append([[b, dataset.state_dict()] for b in dataset])
        with open(f"{dist.get_rank()}.json", "w") as file:
            json.dump(out, file)
        dist.barrier()
        dist.destroy_process_group()
    """
    for usual, early in run_ranks(tmp_path, source, 2):
        assert early == usual
        assert all(usual)


def watched(count=10, **options):
    """A pipeline, and the list of what its function has been called on."""
    calls = []
    return numbers(count).map(lambda n: calls.append(n) or n, **options), calls


def test_the_next_epoch_is_begun_unasked_and_its_work_is_used():
    pipe, calls = watched()
    with pipe.loader(head_start=True) as loader:
        given = []
        for epoch in range(1, 4):
            loader.set_epoch(epoch - 1)
            given += list(loader)
            eventually(lambda epoch=epoch: len(calls) == 10 * (epoch + 1))
        assert calls[:30] == given


def test_it_is_begun_while_this_epoch_still_has_batches_to_give(tmp_path):
    write_shards(tmp_path, [50])
    reads = []
    files = ap.files(tmp_path / "0.tar").map(lambda file: reads.append(file) or file)
    with files.read_tar().shuffle(100).batch(1).loader(head_start=True) as loader:
        items = iter(loader)
        next(items)
        eventually(lambda: len(reads) == 2)
        assert loader.epoch == 0


def test_a_function_is_given_all_of_one_epoch_before_any_of_the_next():
    calls = []
    pipe = numbers(200).shuffle(150).map(lambda n: calls.append(n) or n).batch(2)
    with pipe.loader(head_start=True) as loader:
        given = [n for _ in range(3) for batch in loader for n in batch]
    assert calls[:600] == given


def test_by_default_and_in_debug_nothing_is_begun():
    async def main():
        for options in ({}, {"debug": True, "head_start": True}):
            pipe, calls = watched()
            async with pipe.loader(**options) as loader:
                assert len([n async for n in loader]) == await settle(calls.__len__) == 10

    asyncio.run(main())


def test_it_goes_only_so_far_and_closing_ends_it():
    async def main():
        pipe, calls = watched(5000)
        async with pipe.loader(head_start=True) as loader:
            assert len([n async for n in loader]) == 5000
            assert 5000 < await settle(calls.__len__) < 5100
        assert asyncio.all_tasks() == {asyncio.current_task()}

    asyncio.run(main())


def test_memory_bounds_both_epochs_together():
    async def main():
        made = []
        pipe = ap.source(range(300)).map(lambda n: made.append(n) or np.zeros(1000, np.uint8))
        async with pipe.prefetch(1000).loader(head_start=True, memory=60_000) as loader:
            taken = 0
            for _ in range(2):
                async for _ in loader:
                    taken += 1
                    for _ in range(5):
                        await asyncio.sleep(0)
                    assert len(made) - taken <= 60

    asyncio.run(main())


def test_a_limit_on_async_calls_holds_across_epochs():
    async def main():
        running, most = set(), []

        async def call(number):
            running.add(token := object())
            most.append(len(running))
            await asyncio.sleep(0.002)
            running.remove(token)
            return number

        pipe = numbers(40).map(call, concurrency=3).shuffle(20).batch(2)
        async with pipe.loader(head_start=True) as loader:
            for _ in range(3):
                assert len([batch async for batch in loader]) == 20
        assert max(most) == 3

    asyncio.run(main())


@pytest.mark.parametrize("taken", [1, 60, 99, 100])
def test_a_break_is_followed_by_the_whole_next_epoch(taken):
    pipe = numbers(200).shuffle(150).map(jitter, executor="thread").batch(2)
    with pipe.loader(head_start=True) as early, pipe.loader() as usual:
        for _ in range(3):
            assert list(itertools.islice(early, taken)) == list(itertools.islice(usual, taken))
        assert list(early) == list(usual)


def test_another_epoch_or_a_loaded_state_takes_its_place():
    pipe = numbers().map(jitter).batch(4)
    with pipe.loader(seed=9) as other:
        list(other)
        states = record(other)[2]
    with pipe.loader(head_start=True) as early, pipe.loader() as usual:
        for move in (None, 0, states[0], states[2], 7, 0, None):
            for loader in (early, usual):
                if move is not None:
                    (loader.set_epoch if type(move) is int else loader.load_state_dict)(move)
            assert record(early)[1:] == record(usual)[1:]


def test_a_loaded_state_is_still_checked_against_the_input():
    with numbers(24).loader() as other:
        list(other)
        state = other.state_dict()
    with numbers(23).loader(head_start=True) as loader:
        list(loader)
        loader.load_state_dict(state)
        with pytest.raises(ap.StateError, match="24 items"):
            list(loader)


def test_it_moves_between_loops():
    async def epoch(loader):
        return [n async for n in loader]

    with numbers(300).loader(head_start=True) as early, numbers(300).loader() as usual:
        for sync in (True, False, False, True, True):
            assert (list(early) if sync else asyncio.run(epoch(early))) == list(usual)


def test_a_fault_in_it_is_left_for_its_own_epoch_to_meet():
    calls, healed = itertools.count(), threading.Event()

    def fail_later(number):
        if next(calls) >= 10 and not healed.is_set():
            raise OSError("down")
        return number

    with numbers(10).map(fail_later).loader(head_start=True) as loader:
        assert len(list(loader)) == 10
        with pytest.raises(ap.StageError, match="down"):
            list(loader)
        healed.set()
        assert len(list(loader)) == 10


def test_a_fault_in_its_look_ahead_is_skipped_in_its_own_epoch():
    calls = itertools.count()
    pipe = numbers(10).map(
        lambda n: 1 / (next(calls) != 12), executor="thread", concurrency=1, on_error="skip"
    )
    with pipe.loader(head_start=True) as loader:
        assert [len(list(loader)) for _ in range(3)] == [10, 9, 10]


def test_a_run_that_a_fault_has_ended_is_begun_again():
    async def main():
        calls = itertools.count()
        pipe = numbers(10).map(lambda n: 1 / (next(calls) != 12))
        async with pipe.loader(head_start=True) as loader:
            for _ in range(2):
                assert len([n async for n in loader]) == 10
                await settle(lambda: loader.stats()["shuffle"].items)

    asyncio.run(main())


def test_a_drain_ends_an_epoch_that_was_begun_early():
    async def main():
        async with numbers(5000).loader(head_start=True) as loader:
            assert len([n async for n in loader]) == 5000
            given = []
            async for number in loader:
                given.append(number)
                await loader.drain()
            assert 0 < len(given) < 200
            assert asyncio.all_tasks() == {asyncio.current_task()}
            state = json.loads(json.dumps(loader.state_dict()))
        async with numbers(5000).loader() as loader:
            loader.load_state_dict(state)
            assert sorted(given + [n async for n in loader]) == list(range(5000))

    asyncio.run(main())


@pytest.mark.parametrize("taken", [4990, 5000])
def test_a_drain_gives_up_the_epoch_that_is_to_come(taken):
    async def main():
        async with numbers(5000).shuffle(500).loader(head_start=True) as loader:
            count = 0
            async for _ in loader:
                count += 1
                if count == taken < 5000:
                    await loader.drain()
            if taken == 5000:
                await loader.drain()
                assert [n async for n in loader] == []
            assert await settle(lambda: len(asyncio.all_tasks())) == 1

    asyncio.run(main())


def test_collection_ends_the_workers(workers):
    loader = numbers(500).map(jitter, executor="process").loader(head_start=True)
    assert len(list(loader)) == 500
    assert workers()
    del loader
    gc.collect()
    eventually(lambda: not workers())


def test_at_exit_it_ends_before_the_finalizers_of_its_clients(tmp_path):
    source = """
        import asyncio, itertools, time, weakref

        class Client:
            def __init__(self):
                clients.append(self)
                weakref.finalize(self, lambda: print("in use:", bool(calls)))

        async def fetch(item):
            client()
            calls.add(item)
            try:
                await asyncio.sleep(3600 if next(count) >= 10 else 0.01)
            finally:
                await asyncio.sleep(0.1)
                calls.remove(item)

        clients, calls, client, count = [], set(), ap.per_worker(Client), itertools.count()
        list(loader := ap.source(range(10)).map(fetch).loader(head_start=True))
        while not calls:
            time.sleep(0.01)
    """
    assert run_script(tmp_path, source) == "in use: False\n"


@pytest.mark.parametrize("source", [iter(range(3)), asyncio.Queue()])
def test_a_source_that_would_lose_items_is_refused(source):
    with pytest.raises(ValueError, match=r"head_start=True would take items from 'source'"):
        ap.source(source).batch(2).loader(head_start=True)
