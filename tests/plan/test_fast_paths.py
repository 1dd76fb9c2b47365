"""What runs another way for the sake of speed must give the same results."""

import asyncio
import contextvars
import os
import subprocess
import sys

import anyio
import fsspec
import numpy as np
import psutil
import pytest
from helpers import eventually, has_ended, record, run_script, script

import asyncpipe as ap


def test_calls_overlap_from_the_first_that_waits():
    arrived, everyone = [], asyncio.Event()

    async def sometimes_waits(n):
        if 100 <= n < 140:
            arrived.append(n)
            if len(arrived) == 40:
                everyone.set()
            await everyone.wait()
        return n, ap.rng().random()

    expected = list(ap.source(range(200)).map(lambda n: (n, ap.rng().random())))
    assert list(ap.source(range(200)).map(sometimes_waits)) == expected


def test_a_call_that_began_in_place_keeps_its_task_and_its_timeout():
    async def times_out(n):
        task = asyncio.current_task()
        try:
            async with asyncio.timeout(0.01):
                await asyncio.Event().wait()
        except TimeoutError:
            return asyncio.current_task() is task

    assert list(ap.source(range(5)).map(times_out)) == [True] * 5


def test_a_call_that_began_in_place_is_cancelled_with_its_pass():
    async def main():
        waiting, cleaned = asyncio.Event(), []

        async def stuck(n):
            try:
                waiting.set()
                await asyncio.Event().wait()
            finally:
                await asyncio.sleep(0)
                cleaned.append(n)

        async with ap.source([7]).map(stuck).loader() as loader:
            first = asyncio.ensure_future(anext(aiter(loader)))
            await waiting.wait()
            first.cancel()
        return cleaned

    assert asyncio.run(main()) == [7]


@pytest.mark.parametrize("waiting", [False, True])
def test_a_call_in_place_fails_and_sees_variables_as_any_other(waiting):
    variable, errors = contextvars.ContextVar("variable"), []

    async def inverse(n):
        token = variable.set(n)
        if waiting:
            await asyncio.sleep(0)
        assert variable.get() == n
        variable.reset(token)
        return 2 // n

    assert list(ap.source([0, 1, 0, 2]).map(inverse, on_error=errors.append)) == [2, 1]
    assert [(e.origin.index, type(e.__cause__)) for e in errors] == [
        (n, ZeroDivisionError) for n in (0, 2)
    ]


async def waits(n):
    await asyncio.sleep(0.001)
    return n


def test_a_users_generator_stays_in_one_task():
    async def in_a_group(items=range(5)):
        async with anyio.create_task_group():
            for n in items:
                yield n

    assert list(ap.source(in_a_group).map(waits)) == list(range(5))
    assert list(ap.source([range(5)]).flat_map(in_a_group).map(waits)) == list(range(5))


def test_nothing_leaks_from_a_call_in_place():
    variable = contextvars.ContextVar("variable", default=None)

    async def sets(n):
        variable.set(n)
        return n if n < 2 else await waits(n)

    async def draws(items):
        async for _ in items:
            yield variable.get(), ap.rng().random()

    tuned, fixed = (ap.source(range(5)).map(sets, concurrency=n).pipe(draws) for n in (None, 4))
    assert list(tuned) == list(fixed)


def test_with_a_retry_tuning_loses_nothing_to_a_service_with_a_limit():
    running = 0

    async def call(n):
        nonlocal running
        if running >= 100:
            await asyncio.sleep(0.02)
            raise ConnectionRefusedError
        running += 1
        await asyncio.sleep(0.1)
        running -= 1
        return n

    assert list(ap.source(range(1000)).map(call, retries=1)) == list(range(1000))


def peak_calls(count, **options):
    running = peak = 0

    async def call(n):
        nonlocal running, peak
        peak = max(peak, running := running + 1)
        await asyncio.sleep(0.2)
        running -= 1
        return n

    assert list(ap.source(range(count)).map(call, **options)) == list(range(count))
    return peak


def test_concurrency_grows_only_where_it_was_left_open():
    assert peak_calls(1500) > 100
    assert peak_calls(400, timeout=30) == 64
    assert peak_calls(200, concurrency=70) == 70


def test_a_worker_reads_local_files_to_the_same_effect(tmp_path):
    for n in range(9):
        (tmp_path / str(n)).write_bytes(b"x" * n)

    def size_and_draws(data):
        return len(data), ap.rng().random(), np.random.rand()

    def pipe(urls, **options):
        contents = ap.files(urls).shuffle().read_bytes(**options)
        return contents.map(size_and_draws, executor="process").batch(2)

    if "read_bytes + " not in pipe(tmp_path).graph():
        pytest.skip("the temporary folder is not on a local disk")
    assert "read_bytes + " not in pipe(tmp_path, concurrency=9).graph()
    with pipe(tmp_path).loader() as fused, pipe(tmp_path, concurrency=9).loader() as apart:
        assert record(fused) == record(apart)
        assert fused.stats()["read_bytes"].items == 9
    messages = []
    for options in ({}, {"concurrency": 9}):
        with pytest.raises(ap.StorageError) as raised:
            list(pipe([tmp_path / "1", tmp_path / "gone"], **options))
        assert isinstance(raised.value.__cause__, FileNotFoundError)
        messages.append(str(raised.value))
    assert messages[0] == messages[1]


@pytest.mark.parametrize("field", [None, "path", 0])
def test_a_worker_reads_a_list_of_paths_too(tmp_path, monkeypatch, field):
    for folder, content in ("a", b"x"), ("b", b"yy"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "[0]").write_bytes(content)
    monkeypatch.chdir(tmp_path / "a")
    monkeypatch.setenv("HOME", str(tmp_path))

    def sample(path):
        return path if field is None else {"path": path} if field == "path" else (path, 1)

    def lengths(loader):
        return [each if field is None else each[field] for each in loader]

    samples = list(map(sample, ["[0]", tmp_path / "b" / "[0]", "~/a/[0]"]))
    pipe = ap.source(samples).read_bytes(field=field).map(len, field=field, executor="process")
    if "read_bytes + " not in ap.files(tmp_path).read_bytes().decode().graph():
        pytest.skip("the temporary folder is not on a local disk")
    assert "read_bytes + " in pipe.graph()
    with pipe.loader() as loader:
        assert lengths(loader) == [1, 2, 1]
        monkeypatch.chdir(tmp_path / "b")
        assert lengths(loader) == [2, 2, 1]
        fsspec.filesystem("memory").pipe(url := "memory://fast-paths", b"zzz")
        samples[1] = sample(url)
        assert lengths(loader) == [2, 3, 1]
        fsspec.filesystem("memory").rm(url)


def test_a_worker_imports_only_what_its_function_needs(tmp_path):
    source = """
        def modules(_):
            import sys
            before = [name in sys.modules for name in ("asyncio", "random", "asyncpipe.pipeline")]
            import random, numpy
            return before, random.random(), numpy.random.rand(), ap.File("a").url

        pipe = ap.source(range(2)).map(modules, executor="process", concurrency=1)
        first, second = pipe
        assert pipe[1][1:] == second[1:] != first[1:]
        print(first[0])
    """
    assert run_script(tmp_path, source) == "[False, False, False]\n"


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere each worker imports for itself")
@pytest.mark.parametrize("uses_torch", [True, False])
def test_torch_is_imported_once_for_all_workers_that_need_it(tmp_path, uses_torch):
    (tmp_path / "helper.py").write_text("from torch import zeros" * uses_torch)
    (tmp_path / "work.py").write_text(
        "import os, sys\n"
        "HAD_TORCH, IMPORTER = 'torch' in sys.modules, os.getpid()\n"
        "import helper\n"
        "def look(_): return HAD_TORCH, 'torch' in sys.modules, IMPORTER == os.getpid()\n"
    )
    source = """
        import torch, work
        print(*set(ap.source(range(20)).map(work.look, executor="process", concurrency=3)))
    """
    assert run_script(tmp_path, source) == f"({uses_torch}, {uses_torch}, True)\n"


@pytest.mark.slow
def test_a_module_is_imported_in_a_worker_as_in_a_fresh_process(tmp_path):
    (tmp_path / "work.py").write_text(
        "import os, random, sys\n"
        "os.environ.update(dict.fromkeys(sys.argv[1:], '2'))\n"
        "import numpy, torch\n"
        "DRAWN = random.random(), numpy.random.rand(), torch.rand(1).item()\n"
        "def look(_): return DRAWN, torch.get_num_threads()\n"
    )
    source = """
        import work
        print(*set(ap.source(range(9)).map(work.look, executor="process", concurrency=2)))
    """
    shared = run_script(tmp_path, source)
    apart = run_script(tmp_path, source, "OMP_NUM_THREADS", "MKL_NUM_THREADS")
    assert (shared[-3:], apart[-3:], shared[:-3]) == ("1)\n", "2)\n", apart[:-3])


def test_a_later_worker_has_the_programs_later_surroundings(tmp_path, monkeypatch, workers):
    def look(_):
        return os.getcwd(), os.environ.get("LATER"), sys.path[0]

    with ap.source([0]).map(look, executor="process", concurrency=1).loader() as loader:
        list(loader)
        monkeypatch.chdir(tmp_path)
        monkeypatch.setenv("LATER", "yes")
        monkeypatch.syspath_prepend(tmp_path)
        (worker,) = workers()
        worker.kill()
        assert list(loader) == [look(0)]


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere each worker imports for itself")
def test_a_template_that_is_still_importing_dies_with_the_trainer(tmp_path):
    (tmp_path / "torch.py").write_text(
        "import os, sys, time\n"
        "if 'asyncpipe_worker' in sys._xoptions:\n"
        "    print(os.getpid(), flush=True)\n"
        "    time.sleep(100)\n"
        "def work(_): pass\n"
    )
    source = 'import torch; list(ap.source([0]).map(torch.work, executor="process"))'
    with subprocess.Popen(script(tmp_path, source), stdout=subprocess.PIPE) as trainer:
        template = psutil.Process(int(trainer.stdout.readline()))
        trainer.kill()
    eventually(lambda: has_ended(template))


def test_workers_go_on_and_are_replaced_when_their_template_is_killed(workers):
    pipe = ap.source(range(300)).map(lambda n: n, executor="process", concurrency=2)
    with pipe.loader() as loader:
        assert list(loader) == list(range(300))
        first, second = workers()
        first.parent().kill()
        first.kill()
        assert list(loader) == list(range(300))
        eventually(lambda: list(loader) and workers())
        everyone = [second, *workers()]
    eventually(lambda: all(map(has_ended, everyone)))
    assert not workers()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_fork_that_drops_a_batch_does_not_free_it():
    pipe = ap.source(range(60)).map(
        lambda n: np.full(1 << 18, n), executor="process", concurrency=1
    )
    with pipe.loader(memory=8 << 20) as loader:
        items = iter(loader)
        kept = next(items)
        if (child := os.fork()) == 0:
            del kept
            os._exit(0)
        os.waitpid(child, 0)
        assert sum(1 for _ in items) == 59
        assert not kept.any()
