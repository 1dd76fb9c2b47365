"""The end of a program whose loaders are still open."""

import subprocess
import sys

import pytest
from helpers import run_script, script, shard_bytes

starts_threads_late = pytest.mark.skipif(
    (3, 12) <= sys.version_info < (3, 12, 3),
    reason="this Python starts no thread once the main one has ended",
)


@pytest.mark.parametrize("left", ["open", "dropped by a thread"])
def test_a_loader_ends_before_the_finalizers_of_its_functions_clients(tmp_path, left):
    source = f"""
        import asyncio, threading, weakref

        class Client:
            def __init__(self):
                clients.append(self)
                loop = asyncio.get_running_loop()
                weakref.finalize(self, lambda: print("in use:", loop.is_running()))

        async def fetch(item):
            client()
            try:
                await asyncio.sleep(3600 if item else 0.01)
            finally:
                await asyncio.sleep(0.1)

        clients, client = [], ap.per_worker(Client)
        pipe = ap.source(range(10)).map(fetch)
        if {left == "open"}:
            next(items := iter(pipe))
        else:
            (thread := threading.Thread(target=lambda: next(iter(pipe)))).start()
            thread.join()
    """
    assert run_script(tmp_path, source) == "in use: False\n"


def test_exit_handlers_can_read_on():
    program = """
import atexit, weakref
weakref.finalize(atexit, int)  # As importing torch does.
atexit.register(lambda: print(next(items), sum(loader)))
import asyncpipe as ap
atexit.register(lambda: print(next(items)))
loader = ap.source(range(100)).loader()
print(next(items := iter(loader)))
"""
    command = [sys.executable, "-W", "error", "-c", program]
    done = subprocess.run(command, capture_output=True, text=True, timeout=90)
    assert (done.returncode, done.stderr, done.stdout) == (0, "", "0\n1\n2 4950\n")


@starts_threads_late
def test_a_finalizer_can_take_the_state_and_begin_a_new_pass(tmp_path):
    source = """
        import weakref

        def last():
            print(loader.state_dict() == state, sum(loader))

        loader = ap.source(range(100)).map(abs, executor="process").loader()
        next(items := iter(loader))
        state = loader.state_dict()
        weakref.finalize(last, last)
    """
    assert run_script(tmp_path, source) == "True 4950\n"


def test_ctrl_c_ends_the_wait_for_stuck_loaders(tmp_path):
    source = """
        import signal, threading, time
        signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
        stuck = threading.Semaphore(0)

        def stall(item):
            if item:
                stuck.release()
                time.sleep(3600)

        def join(thread, timeout=None):
            if timeout:
                print("waits")
                signal.raise_signal(signal.SIGINT)

        pipe = ap.source([0, 1]).map(stall, executor="thread")
        for items in (passes := [iter(pipe.loader()) for _ in range(4)]):
            next(items)
            stuck.acquire()
        threading.Thread.join = join
    """
    done = subprocess.run(script(tmp_path, source), capture_output=True, text=True, timeout=90)
    assert done.stdout == "waits\n"
    assert done.stderr.count("\nKeyboardInterrupt") == 1, done.stderr


@starts_threads_late
def test_a_thread_that_outlives_the_main_one_can_start_a_loader(tmp_path, server):
    (tmp_path / "1.tar").write_bytes(shard_bytes(1, 10))
    source = f"""
        import threading

        def train():
            threading.main_thread().join()
            shards = ap.files(["{server.put("0.tar", shard_bytes(0, 10))}", "1.tar"])
            print(len(list(shards.read_tar().map(len, executor="process"))))

        threading.Thread(target=train).start()
    """
    assert run_script(tmp_path, source) == "20\n"
