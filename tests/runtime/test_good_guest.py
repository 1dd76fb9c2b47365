"""Promise 5: the caller's loop stays free, and everything that was started is ended."""

import asyncio
import gc
import itertools
import os
import random
import subprocess
import threading
import time

import numpy as np
import psutil
import pytest
import torch
from helpers import eventually, has_ended, run_script, script, shard_bytes

import asyncpipe as ap


def busy_pipeline(server):
    urls = [server.put(f"{n}.tar", shard_bytes(n, 300)) for n in range(3)]

    async def wait(sample):
        await asyncio.sleep(0)
        return sample

    pipe = ap.files(urls).shuffle().read_tar().map(wait).prefetch(4)
    return pipe.map(dict, executor="thread").map(len, executor="process")


async def only_this_task():
    async with asyncio.timeout(20):
        while len(asyncio.all_tasks()) > 1:
            await asyncio.sleep(0.01)
    return True


def our_threads():
    return {thread for thread in threading.enumerate() if thread.name == "asyncpipe"}


@pytest.mark.parametrize(
    "source", [ap.source(range(10**6)), ap.source(lambda: range(10**6), executor="inline")]
)
def test_stages_that_never_wait_still_give_the_loop_turns(source):
    turns = []

    def loop_has_turned(n):
        if n == 0:
            asyncio.get_running_loop().call_soon(turns.append, None)
        return bool(turns)

    assert len(asyncio.run(source.filter(loop_has_turned).take(1).to_list())) == 1


def test_blocking_work_happens_off_the_loop():
    released = threading.Event()

    def blocked_source():
        assert released.wait(20)
        yield 1

    async def main():
        asyncio.get_running_loop().call_later(0.05, released.set)
        pipe = ap.source(blocked_source).batch(1).collate(lambda batch: threading.get_ident())
        return await pipe.to_list()

    (collated_on,) = asyncio.run(main())
    assert collated_on != threading.get_ident()


def test_async_functions_run_on_the_callers_loop_and_sync_iteration_on_uvloop():
    async def loop_of(_):
        return asyncio.get_running_loop()

    pipe = ap.source([0]).map(loop_of)

    async def main():
        assert await pipe.to_list() == [asyncio.get_running_loop()]
        (background,) = pipe  # As in a notebook: sync iteration under a running loop.
        assert type(background).__module__ == "uvloop"
        assert type(ap.run(pipe.to_list())[0]).__module__ == "uvloop"

    asyncio.run(main())


def test_a_slow_inline_function_warns_once_and_only_on_a_callers_loop():
    pipe = ap.source(range(5)).map(lambda _: time.sleep(0.06), name="nap")
    with pytest.warns(RuntimeWarning, match="'nap' holds the event loop") as caught:
        asyncio.run(pipe.to_list())
    assert len(caught) == 1
    assert len(list(pipe)) == 5


def test_nothing_global_changes():
    def snapshot():
        generators = random.getstate(), str(np.random.get_state()), torch.get_rng_state().tolist()
        return (
            generators,
            asyncio.get_event_loop_policy(),
            dict(os.environ),
            torch.get_num_threads(),
        )

    before = snapshot()
    pipe = ap.source(range(9)).shuffle().shuffle(3).map(lambda _: ap.rng().random())
    list(pipe.map(abs, executor="process").batch(2).collate().to_torch())
    assert snapshot() == before


def test_importing_asyncpipe_imports_nothing_heavy(tmp_path):
    program = """
        import sys
        ap.files("s3://bucket/{0..9}.tar").read_tar().decode().batch(2).collate().loader()
        optional = {"s3fs", "obstore", "PIL", "pyarrow", "soundfile", "zstandard"}
        print({"torch", "aiohttp", "fsspec", "uvloop", "tqdm", *optional} & set(sys.modules))
    """
    assert run_script(tmp_path, program) == "set()\n"


@pytest.mark.parametrize("ending", ["end", "break", "error", "raise in the body", "cancel"])
def test_however_a_pass_ends_its_tasks_end(server, ending):
    started = asyncio.Event()

    async def consume(loader):
        async for _ in loader:
            started.set()
            if ending == "break":
                break
            if ending == "raise in the body":
                raise KeyError

    async def main():
        pipe = busy_pipeline(server).map(lambda n: n / (ending != "error"))
        async with pipe.loader() as loader:
            task = asyncio.create_task(consume(loader))
            if ending == "cancel":
                await started.wait()
                task.cancel()
            (outcome,) = await asyncio.gather(task, return_exceptions=True)
            assert await only_this_task()
            return type(outcome)

    assert asyncio.run(main()) is {
        "error": ap.StageError,
        "raise in the body": KeyError,
        "cancel": asyncio.CancelledError,
    }.get(ending, type(None))


def test_cancelling_one_anext_loses_nothing():
    async def slow(value):
        await asyncio.sleep(0.005)
        return value

    async def main():
        items, got, timeouts = aiter(ap.source(range(30)).map(slow, concurrency=1)), [], 0
        while len(got) < 30:
            try:
                async with asyncio.timeout(0.001):
                    got.append(await anext(items))
            except TimeoutError:
                timeouts += 1
        await items.aclose()
        return got, timeouts

    got, timeouts = asyncio.run(main())
    assert got == list(range(30))
    assert timeouts


def test_a_users_async_clean_up_completes():
    cleaned = []

    async def source():
        try:
            for n in itertools.count():
                yield n
        finally:
            await asyncio.sleep(0.01)
            cleaned.append("source")

    async def stuck_after_first(n):
        try:
            await asyncio.sleep(3600 * n)
        finally:
            await asyncio.sleep(0.01)
            cleaned.append(n)

    async def main():
        async with ap.source(source).map(stuck_after_first, concurrency=2).loader() as loader:
            async for _ in loader:
                break

    asyncio.run(main())
    assert {"source", 0, 1} <= set(cleaned)


def test_a_function_that_swallows_cancellation_does_not_hang_the_close():
    async def stubborn(n):
        try:
            await asyncio.sleep(3600 * n)
        except asyncio.CancelledError:
            await asyncio.sleep(3600)

    async def main():
        async with ap.source(range(9)).map(stubborn).loader() as loader:
            await anext(aiter(loader))
        assert len(asyncio.all_tasks()) == 1

    asyncio.run(main())


@pytest.mark.parametrize("how", ["close", "aclose", "collect", "bare for", "bare async for"])
def test_closing_or_collection_frees_workers_threads_and_descriptors(server, workers, how):
    pipe = busy_pipeline(server)

    async def use_async():
        if how == "aclose":
            async with pipe.loader() as loader:
                items = aiter(loader)
                await anext(items)
                assert workers()
            assert not workers()
        else:
            async for _ in pipe:
                assert workers()
                break

    def use():
        if how in ("aclose", "bare async for"):
            return asyncio.run(use_async())
        loader = pipe if how == "bare for" else pipe.loader()
        items = iter(loader)
        next(items)
        assert workers()
        if how == "close":
            loader.close()
            assert not workers()
        return None

    threads = our_threads()
    list(ap.source([0]))  # libuv keeps a pipe of its own from its first use on.
    descriptors = psutil.Process().num_fds()
    gc.disable()
    try:
        use()
        eventually(lambda: not workers() and our_threads() <= threads)
        eventually(lambda: psutil.Process().num_fds() <= descriptors)
    finally:
        gc.enable()


def test_a_loader_that_its_own_function_refers_to_is_collected(workers):
    class Trainer:
        def __init__(self):
            pipe = ap.source(range(4)).map(abs, executor="process")
            self.loader = pipe.map(self.halve, executor="thread").loader()

        def halve(self, value):
            return value / 2

    assert list(Trainer().loader) == [0, 0.5, 1, 1.5]
    eventually(lambda: gc.collect() >= 0 and not workers())


@pytest.mark.parametrize(
    "ending",
    [
        "items = iter(pipe.loader()); next(items)",
        "asyncio.run(first(pipe.loader()))",
        "items = iter(ap.source([0, 3600]).map(time.sleep, executor='thread')); next(items)",
    ],
)
def test_a_script_that_ends_mid_pass_exits_in_silence(tmp_path, server, ending):
    program = f"""
        import asyncio, time
        pipe = ap.files("{server.put("0.tar", shard_bytes(0, 2000))}").read_tar()
        pipe = pipe.map(len, executor="process").batch(2).collate(to="numpy")

        async def first(loader):
            async for item in loader:
                return item

        {ending}
        print(time.time())
    """
    assert float(run_script(tmp_path, program)) > time.time() - 5


def test_killing_the_trainer_kills_workers_that_hold_the_gil(tmp_path):
    program = """
        import os, re

        def spin(_):
            os.write(1, b"%d\\n" % os.getpid())  # One write, so that two can't interleave.
            re.match("(a*)*b", "a" * 99)

        list(ap.source(range(4)).map(spin, executor="process", concurrency=2))
    """
    with subprocess.Popen(script(tmp_path, program), stdout=subprocess.PIPE) as trainer:
        spinning = {int(trainer.stdout.readline()) for _ in range(2)}
        children = psutil.Process(trainer.pid).children(recursive=True)
        trainer.kill()

    try:
        assert spinning < {child.pid for child in children}
        eventually(lambda: all(map(has_ended, children)), seconds=5)
    finally:
        for child in children:
            if not has_ended(child):
                child.kill()


def test_a_fork_can_use_the_loader_and_leaves_its_parent_alone(tmp_path):
    program = """
        import os, sys, warnings
        warnings.simplefilter("ignore", DeprecationWarning)  # Forking with threads.
        loader = ap.source(range(2000)).map(abs, executor="process").loader()
        items = iter(loader)
        next(items)
        if (child := os.fork()) == 0:
            print(sum(loader), flush=True)
            loader.close()
            os._exit(0)
        os.waitpid(child, 0)
        print(sum(items))
    """
    assert run_script(tmp_path, program).split() == ["1999000"] * 2


def test_a_fork_that_exits_as_usual_does_not_disturb_a_download(tmp_path, server):
    server.bytes_per_second = 2_000_000
    program = f"""
        import os, sys, warnings
        warnings.simplefilter("ignore", DeprecationWarning)  # Forking with threads.
        pipe = ap.files("{server.put("0.tar", shard_bytes(0, 1000))}").read_tar()
        with pipe.map(len, executor="process").loader() as loader:
            for number, _ in enumerate(loader):
                if number == 0:
                    if (child := os.fork()) == 0:
                        sys.exit()
                    assert os.waitpid(child, 0)[1] == 0
            print(number + 1, sum(stage.retries for stage in loader.stats().values()))
    """
    assert run_script(tmp_path, program) == "1000 0\n"
