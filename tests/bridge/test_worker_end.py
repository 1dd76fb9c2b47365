"""What workers wrote is on disk after a close, and a batch that a fork holds is left alone."""

import gzip
import multiprocessing
import os
import re
import sys
import threading
import time

import numpy as np
import pytest
from helpers import eventually, has_ended, run_script

import asyncpipe as ap


def lines_in(folder, pattern="*.log"):
    return sorted(int(n) for file in folder.glob(pattern) for n in file.read_text().split())


def log_in(folder):
    def open_log():
        return open(folder / f"{os.getpid()}-{threading.get_ident()}.log", "w")

    return ap.per_worker(open_log)


def test_files_finalizers_and_exit_handlers(tmp_path):
    class Writer:
        def __init__(self):
            import atexit

            self.itself, self.kept, pid = self, [], os.getpid()
            self.file = open(tmp_path / f"{pid}.log", "w")  # noqa: SIM115
            self.paths = tmp_path / f"{pid}.exit", tmp_path / f"{pid}.del"
            atexit.register(lambda: writer().save(0))

        def save(self, number):
            self.paths[number].write_text(" ".join(self.kept))

        def __del__(self):
            self.save(1)

    def write(n):
        writer().kept.append(str(n))
        print(n, file=writer().file)
        print(n, file=zipped())

    writer = ap.per_worker(Writer)
    zipped = ap.per_worker(lambda: gzip.open(tmp_path / f"{os.getpid()}.gz", "wt"))  # noqa: SIM115
    list(ap.source(range(50)).map(write, executor="process", concurrency=2))
    for pattern in ("*.log", "*.exit", "*.del"):
        assert lines_in(tmp_path, pattern) == list(range(50)), pattern
    unzipped = b"".join(gzip.decompress(file.read_bytes()) for file in tmp_path.glob("*.gz"))
    assert sorted(map(int, unzipped.split())) == list(range(50))


@pytest.mark.parametrize(
    "ending",
    [
        "list(loader := pipe.loader())",
        "items = iter(pipe.loader()); [next(items) for _ in range(20)]",
        "asyncio.run(break_off())",
    ],
)
def test_a_script_that_just_ends(tmp_path, ending):
    source = f"""
        import asyncio, atexit, time

        def open_log():
            atexit.register(lambda: time.sleep(0.2) or print("worker ends"))
            return open("0.log", "w")

        async def break_off():
            async for n in pipe:
                if n == 19:
                    break

        log = ap.per_worker(open_log)
        numbers = ap.source(range(20))
        pipe = numbers.map(lambda n: print(n, file=log()) or n, executor="process", concurrency=1)
        {ending}
    """
    assert run_script(tmp_path, source) == "worker ends\n"
    assert lines_in(tmp_path) == list(range(20))


@pytest.mark.parametrize("stuck", ["in a call", "in native code", "on a thread"])
def test_a_stuck_worker_is_ended(tmp_path, workers, stuck):
    log = log_in(tmp_path)

    def work(n):
        print(n, file=log())
        if n:
            (tmp_path / "stuck").touch()
            if stuck == "on a thread":
                threading.Thread(target=time.sleep, args=(3600,)).start()
            else:
                time.sleep(3600) if stuck == "in a call" else sum(range(10**15))

    with ap.source([0, 1]).map(work, executor="process", concurrency=1).loader() as loader:
        items = iter(loader)
        next(items)
        eventually((tmp_path / "stuck").exists)
        (worker,) = workers()
    eventually(lambda: has_ended(worker), seconds=5)
    assert stuck == "in native code" or lines_in(tmp_path) == [0, 1]


def test_what_a_module_or_a_thread_has_written(tmp_path):
    (tmp_path / "work.py").write_text(
        "import logging.handlers, os\n"
        "FILE = open(f'{os.getpid()}.module', 'w')\n"
        "log = logging.getLogger('work')\n"
        "file = logging.FileHandler(f'{os.getpid()}.logged')\n"
        "log.addHandler(logging.handlers.MemoryHandler(1000, target=file))\n"
        "def write(n): print(n, file=FILE); log.warning(n); return n\n"
    )
    source = """
        import threading, work
        log = ap.per_worker(lambda: open(f"{threading.get_ident()}.log", "w"))
        pipe = ap.source(range(20)).map(work.write, executor="process")
        import warnings; warnings.simplefilter("ignore", ResourceWarning)
        list(pipe.map(lambda n: print(n, file=log()), executor="thread"))
        import os; os._exit(0)
    """
    run_script(tmp_path, source)
    for pattern in ("*.module", "*.logged", "*.log"):
        assert lines_in(tmp_path, pattern) == list(range(20)), pattern


def test_a_worker_with_a_large_reply_that_nobody_reads(tmp_path):
    log = log_in(tmp_path)
    pipe = ap.source(range(1000)).map(
        lambda n: print(n, file=log()) or bytes(4 << 20), executor="process", concurrency=1
    )
    with pipe.loader() as loader:
        for _ in zip(range(3), loader, strict=False):
            pass
    assert lines_in(tmp_path)[:3] == [0, 1, 2]


def segments():
    with open("/proc/self/maps") as maps:
        return len(set(re.findall(r"(\d+) +/memfd:asyncpipe", maps.read())))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("as_on_macos", [False, True])
def test_a_fork_keeps_the_batch_that_it_was_given(as_on_macos, monkeypatch):
    if as_on_macos:
        monkeypatch.setattr("asyncpipe.bridge.transport.shared_memory._mremap", None)
    context = multiprocessing.get_context("fork")
    go, children, is_linux = context.Event(), [], sys.platform == "linux"

    def check(batch, n):
        go.wait(60)
        os._exit(int(not (batch == n).all()))

    pipe = ap.source(range(200)).map(
        lambda n: np.full(20_000, n), executor="process", concurrency=1
    )
    before = segments() if is_linux else 0
    with pipe.loader(memory=2 << 20) as loader:
        for n, batch in enumerate(loader):
            assert (batch == n).all()
            if n % 25 == 5:
                children.append(context.Process(target=check, args=(batch[100:], n)))
                children[-1].start()
                # As with ordinary memory, neither sees what the other writes.
                (writer := context.Process(target=batch.fill, args=(-1,))).start()
                writer.join()
                assert (batch == n).all()
                batch.fill(-2)
        assert not is_linux or segments() - before <= 24
    go.set()
    for child in children:
        child.join()
    assert [child.exitcode for child in children] == [0] * 8
