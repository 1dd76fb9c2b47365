"""The end of a program whose loaders are still open."""

import json
import subprocess
import sys

import pytest
from helpers import run_script, script, shard_bytes

starts_threads_late = pytest.mark.skipif(
    (3, 12) <= sys.version_info < (3, 12, 3),
    reason="this Python starts no thread once the main one has ended",
)


@pytest.mark.parametrize("left", ["open", "closed part way", "dropped by a thread"])
def test_a_pass_ends_before_the_finalizers_of_its_functions_clients(tmp_path, left):
    source = f"""
        import asyncio, threading, weakref

        class Client:
            def __init__(self):
                clients.append(self)
                weakref.finalize(self, lambda: print("in use:", bool(calls)))

        async def fetch(item):
            client()
            calls.add(item)
            try:
                await asyncio.sleep(3600 if item else 0.01)
            finally:
                await asyncio.sleep(0.1)
                calls.remove(item)

        clients, calls, client = [], set(), ap.per_worker(Client)
        pipe = ap.source(range(10)).map(fetch)
        if {left == "open"}:
            next(items := iter(pipe))
        elif {left == "closed part way"}:
            next(items := iter(loader := pipe.loader()))
            items.close()
        else:
            (thread := threading.Thread(target=lambda: next(iter(pipe)))).start()
            thread.join()
    """
    assert run_script(tmp_path, source) == "in use: False\n"


def test_a_pass_ends_before_an_exit_handler_older_than_the_first_loader(tmp_path):
    source = """
        import asyncio, atexit

        async def fetch(item):
            calls.add(item)
            try:
                await asyncio.sleep(3600 if item else 0.01)
            finally:
                calls.remove(item)

        calls = set()
        atexit.register(lambda: print("in use:", bool(calls)))
        next(items := iter(ap.source(range(10)).map(fetch)))
    """
    assert run_script(tmp_path, source) == "in use: False\n"


USES_A_RESOURCE = """
    import asyncio, atexit, threading, time

    calls, late, freed = set(), [], threading.Event()

    def use(item):
        calls.add(item)
        time.sleep(0.05)
        late.extend([item] * freed.is_set())
        calls.remove(item)

    async def use_later(item):
        await asyncio.sleep(0.05 * item)
        late.extend([item] * freed.is_set())

    def free():
        freed.set()
        in_use = bool(calls)
        time.sleep(0.2)
        print(in_use, late)

    def on_a_thread(daemon):
        def read():
            global items
            if not daemon:
                threading.main_thread().join()
            next(items := iter(threaded))
            atexit.register(free)
            begun.set()
            while daemon:
                next(items)

        begun = threading.Event()
        threading.Thread(target=read, daemon=daemon).start()
        if daemon:
            begun.wait()

    async def first(pipe):
        return await anext(aiter(pipe))

    numbers = ap.source(range(10**6))
    threaded = numbers.map(use, executor="thread", concurrency=4)
"""


@pytest.mark.parametrize(
    "reading",
    [
        "next(items := iter(threaded)); atexit.register(free)",
        "next(items := iter(numbers.map(use))); atexit.register(free)",
        "next(items := iter(numbers.map(use_later))); atexit.register(free)",
        "next(items := iter(ap.source(map(use, range(10**6))))); atexit.register(free)",
        "asyncio.run(first(threaded)); atexit.register(free)",
        "on_a_thread(daemon=True)",
        pytest.param("on_a_thread(daemon=False)", marks=starts_threads_late),
    ],
)
@pytest.mark.slow
def test_no_call_runs_during_or_after_the_youngest_exit_handler(tmp_path, reading):
    assert run_script(tmp_path, f"{USES_A_RESOURCE}    {reading}") == "False []\n"


@pytest.mark.slow
@pytest.mark.parametrize("make", ["queue.Queue", "multiprocessing.Queue"])
def test_the_exit_does_not_wait_for_an_empty_queue(tmp_path, make):
    source = f"""
        import multiprocessing, queue

        ap.runtime.shutdown._IDLE_SECONDS = ap.runtime.shutdown._LONGEST_CALL_SECONDS = 3600
        (messages := {make}()).put("first")
        print(next(items := iter(ap.source(iter(messages.get, None)))))
    """
    assert run_script(tmp_path, source) == "first\n"


@pytest.mark.slow
def test_the_exit_waits_for_a_stuck_call_only_once(tmp_path):
    source = """
        import threading, time

        def stall(item):
            if item:
                stuck.set()
                time.sleep(3600)

        stuck = threading.Event()
        ap.runtime.shutdown._IDLE_SECONDS = 0.1
        ap.engine.concurrency.resources._JOIN_SECONDS = 3600
        next(items := iter(ap.source([0, 1]).map(stall, executor="thread")))
        print(stuck.wait())
    """
    assert run_script(tmp_path, source) == "True\n"


def test_a_handler_can_close_the_database_that_a_half_read_pass_queries(tmp_path):
    source = """
        import atexit, sqlite3

        def query(_):
            count = "with recursive n(x) as (select 1 union all select x + 1 from n limit 100000)"
            return db.execute(f"{count} select sum(x) from n").fetchone()[0]

        db = sqlite3.connect(":memory:", check_same_thread=False)
        print(next(items := iter(ap.source(range(1000)).map(query, executor="thread"))))
        atexit.register(db.close)
    """
    assert run_script(tmp_path, source) == "5000050000\n"


@starts_threads_late
@pytest.mark.slow
def test_a_handler_can_join_a_daemon_thread_that_finishes_its_loop(tmp_path):
    source = """
        import atexit, threading

        def read():
            for item in ap.source(range(5000)).shuffle(100).map(abs, executor="thread"):
                seen.append(item)
                begun.set()
                exiting.wait()

        seen, begun, exiting = [], threading.Event(), threading.Event()
        (thread := threading.Thread(target=read, daemon=True)).start()
        begun.wait()
        atexit.register(lambda: (exiting.set(), thread.join(), print(len(seen), len(set(seen)))))
    """
    assert run_script(tmp_path, source) == "5000 5000\n"


@starts_threads_late
def test_a_handler_is_told_if_a_pass_cannot_resume(tmp_path):
    source = """
        import atexit, itertools

        def read_on():
            try:
                print(next(items))
            except ap.Error as error:
                print(error)

        next(items := iter(ap.source(itertools.repeat(0))))
        atexit.register(read_on)
    """
    assert "stopped as the program began to exit" in run_script(tmp_path, source)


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
        import signal, threading, time, weakref
        weakref.finalize(ap, print, "a finalizer")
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
    assert done.stdout == "waits\na finalizer\n"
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


def test_a_finalizer_made_during_a_pass_can_read_on(tmp_path):
    source = """
        import weakref

        pipe = ap.source(range(10_000)).map(abs, executor="thread")
        next(items := iter(pipe))
        weakref.finalize(ap, lambda: print(sum(items)))
        next(later := iter(pipe))
    """
    assert run_script(tmp_path, source) == f"{sum(range(10_000))}\n"


@starts_threads_late
@pytest.mark.parametrize("on_error", ["raise", "pass"])
def test_a_reading_daemon_thread_neither_prints_nor_holds_the_exit(tmp_path, on_error):
    source = f"""
        import threading, time, weakref

        def feed():
            while True:
                try:
                    for _ in loader:
                        started.set()
                except ap.Error:
                    {on_error}

        weakref.finalize(ap, lambda: (time.sleep(0.3), print("the last finalizer")))
        loader = ap.source(range(10**9)).map(abs, executor="thread").loader()
        started = threading.Event()
        threading.Thread(target=feed, daemon=True).start()
        started.wait()
    """
    assert run_script(tmp_path, source) == "the last finalizer\n"


@starts_threads_late
@pytest.mark.slow
def test_a_daemon_thread_ends_quietly_when_it_resumes_another_threads_pass_too_late(tmp_path):
    source = """
        import threading, weakref

        def read():
            loader_has_ended.wait()
            try:
                sum(items)
            finally:
                print("ended")

        loader_has_ended = threading.Event()
        (thread := threading.Thread(target=read, daemon=True)).start()
        weakref.finalize(ap, lambda: (loader_has_ended.set(), thread.join()))
        next(items := iter(ap.source(range(10**9)).loader()))
    """
    assert run_script(tmp_path, source) == "ended\n"


@pytest.mark.parametrize("closed", ["loader", "items"])
@pytest.mark.parametrize("read", ["read", "lambda: asyncio.run(read_async())"])
def test_a_daemon_thread_ends_quietly_when_a_handler_closes_what_it_reads(tmp_path, closed, read):
    source = f"""
        import asyncio, atexit, threading

        def read():
            for _ in items:
                begun.set()
                was_closed.wait()

        async def read_async():
            async for _ in items:
                begun.set()
                while not was_closed.is_set():
                    await asyncio.sleep(0.01)

        def close():
            {closed}.close()
            was_closed.set()
            thread.join()
            print("joined")

        begun, was_closed = threading.Event(), threading.Event()
        items = iter(loader := ap.source(range(10**9)).loader())
        (thread := threading.Thread(target={read}, daemon=True)).start()
        begun.wait()
        atexit.register(close)
    """
    assert run_script(tmp_path, source) == "joined\n"


def test_a_daemon_thread_that_reads_a_closed_loader_before_the_exit_is_reported(tmp_path):
    source = """
        import threading

        threading.excepthook = lambda args: print(args.exc_type is ap.Error)
        (loader := ap.source(range(9)).loader()).close()
        (thread := threading.Thread(target=sum, args=(loader,), daemon=True)).start()
        thread.join()
    """
    assert run_script(tmp_path, source) == "True\n"


@pytest.mark.parametrize("where", ["the program", "a fork"])
def test_the_exit_leaves_other_peoples_hooks_and_finalizers_alone(tmp_path, where):
    source = f"""
        import atexit, os, sys, threading, warnings, weakref

        def hooks():
            return threading.excepthook, sys.excepthook, sys.unraisablehook

        def check():
            print(hooks() == before, finalizer.alive, finalizer.atexit)

        threading.excepthook = lambda args: None
        before, finalizer = hooks(), weakref.finalize(ap, print, "finalized")
        atexit.register(check)
        next(items := iter(ap.source(range(10**6)).map(abs, executor="thread")))
        if {where == "a fork"}:
            warnings.simplefilter("ignore", DeprecationWarning)  # Forking with threads.
            if pid := os.fork():
                os._exit(os.waitpid(pid, 0)[1])
    """
    assert run_script(tmp_path, source) == "True True True\nfinalized\n"


@starts_threads_late
def test_a_pass_is_refused_while_the_exit_winds_down_its_loaders_loop(tmp_path):
    source = """
        import asyncio, threading, weakref

        async def linger():
            try:
                await asyncio.sleep(3600)
            finally:
                winding_down.set()
                while not tried.is_set():
                    await asyncio.sleep(0.01)

        async def leave_a_task(item):
            tasks.append(asyncio.create_task(linger()))
            return item

        def read():
            winding_down.wait()
            try:
                print(list(loader))
            except ap.Error as error:
                print(error)
            tried.set()

        tasks, winding_down, tried = [], threading.Event(), threading.Event()
        weakref.finalize(ap, tried.wait, 30)
        list(loader := ap.source([1]).map(leave_a_task).loader())
        threading.Thread(target=read, daemon=True).start()
    """
    assert run_script(tmp_path, source).startswith("The loader is closed.")


@starts_threads_late
def test_a_finalizer_can_be_the_first_to_read_a_loader(tmp_path):
    source = """
        import weakref

        weakref.finalize(ap, lambda: print(sum(loader)))
        loader = ap.source(range(100)).map(abs, executor="thread").loader()
    """
    assert run_script(tmp_path, source) == "4950\n"


def test_a_pass_in_a_finalizer_adds_to_the_trace(tmp_path):
    source = """
        import time, weakref

        def same(item):
            time.sleep(0.005)
            return item

        loader = ap.source(range(10)).map(same).loader(trace="trace.json")
        sum(loader)
        weakref.finalize(ap, sum, loader)
    """
    run_script(tmp_path, source)
    events = json.loads((tmp_path / "trace.json").read_text())
    assert sum(event["ph"] == "X" and "same" in event["name"] for event in events) == 20


@starts_threads_late
def test_a_finalizer_can_read_a_loader_through_another(tmp_path):
    source = """
        import weakref

        inner = ap.source(range(10)).loader()
        outer = ap.source(inner).loader()
        print(sum(outer))
        weakref.finalize(ap, lambda: print(sum(outer)))
    """
    assert run_script(tmp_path, source) == "45\n45\n"


@pytest.mark.parametrize("read", ["next", "list"])
def test_a_filesystem_keeps_its_own_finalizers(tmp_path, read):
    source = f"""
        import weakref
        import fsspec.asyn

        class Tidy(fsspec.asyn.AsyncFileSystem):
            def __init__(self, **options):
                super().__init__(**options)
                kept.append(self)
                weakref.finalize(self, print, "tidied")

            async def _cat_file(self, path, start=None, end=None):
                return b"abc"[start:end]

        kept = []
        fsspec.register_implementation("tidy", Tidy)
        {read}(items := iter(ap.source(["tidy://a"] * 1000).read_bytes()))
    """
    assert run_script(tmp_path, source) == "tidied\n"
