"""Forks of a program whose loaders have run, or are running."""

import pytest
from helpers import run_script, shard_bytes

FORKS = """
    import gc, os, signal, sys, threading, time, warnings
    warnings.simplefilter("ignore", DeprecationWarning)  # Forking with threads.

    def fork(child=sys.exit):
        sys.stdout.flush()
        if (pid := os.fork()) == 0:
            signal.alarm(60)
            sys.exit(child())
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
"""


def test_a_fork_and_its_fork_exit_as_usual_after_a_host_was_looked_up(tmp_path, server):
    url = server.put("0.jsonl", b"1\n2\n").replace("127.0.0.1", "localhost")
    source = f"""
    pipe = ap.files("{url}").read_jsonl()
    print(sum(pipe), fork(), fork(fork), fork(lambda: sum(pipe)))
    """
    assert run_script(tmp_path, FORKS + source) == "3 0 0 3\n"


def test_a_fork_runs_no_clean_up_of_its_parents_calls(tmp_path):
    source = """
    import asyncio

    async def fetch(item):
        try:
            await asyncio.sleep(3600 if item else 0.01)
        finally:
            if os.getpid() != parent:
                os.write(1, b"cleaned up in the fork ")

    async def main():
        await anext(held[0])

    def drop():
        held.clear()
        gc.collect()

    parent, pipe = os.getpid(), ap.source(range(3)).map(fetch)
    held = [aiter(pipe), iter(pipe)]
    next(held[1])
    with asyncio.Runner() as runner:
        runner.run(main())
        if (pid := os.fork()) == 0:
            drop()
            os._exit(0)
        os.waitpid(pid, 0)
    print(fork(drop))
    """
    assert run_script(tmp_path, FORKS + source) == "0\n"


@pytest.mark.slow
def test_a_fork_that_drops_the_loader_leaves_the_parents_connections_alone(tmp_path, server):
    urls = [server.put(f"{n}.tar", shard_bytes(n, 50)) for n in range(4)]
    source = f"""
    def child():
        global loader
        count = len(list(loader))
        del loader
        gc.collect()
        return count

    loader = ap.files({urls}).read_tar().map(len, executor="process", concurrency=1).loader()
    print(len(list(loader)), fork(child), len(list(loader)))
    print(sum(stage.retries for stage in loader.stats().values()))
    """
    assert run_script(tmp_path, FORKS + source) == "200 200 200\n0\n"


@pytest.mark.slow
def test_a_fork_made_while_a_worker_starts_does_not_hide_that_workers_death(tmp_path):
    source = """
    import socket

    def sendmsg(self, parts, fds, send=socket.socket.sendmsg):
        '''The worker's sockets are on their way to it.'''
        if fds and not starting.is_set():
            starting.set()
            forked.wait()
        return send(self, parts, fds)

    def die_once(item):
        if not os.path.exists("died"):
            open("died", "w").close()
            os._exit(1)
        return item

    starting, forked, seen = threading.Event(), threading.Event(), []
    socket.socket.sendmsg = sendmsg
    pipe = ap.source([7]).map(die_once, executor="process", concurrency=1)
    (reader := threading.Thread(target=lambda: seen.extend(pipe), daemon=True)).start()
    starting.wait()
    if (pid := os.fork()) == 0:
        time.sleep(80)
        os._exit(0)
    forked.set()
    reader.join(60)
    print(seen)
    os.kill(pid, signal.SIGKILL)
    """
    assert run_script(tmp_path, FORKS + source) == "[7]\n"


def test_a_fork_can_import_what_a_pass_was_importing(tmp_path):
    slow = "import __main__, time\n__main__.begun.set()\ntime.sleep(0.3)\nCODE = 3"
    (tmp_path / "slow.py").write_text(slow)
    source = """
    def code(item=1):
        return item and __import__("slow").CODE

    begun = threading.Event()
    next(items := iter(ap.source([0, 1]).map(code, executor="thread")))
    begun.wait()
    print(fork(code))
    """
    assert run_script(tmp_path, FORKS + source) == "3\n"
