"""What a long run meets: signals at bad moments, tight limits, many passes, and notebooks."""

import os
import signal
import subprocess
import sys
import tempfile
import textwrap
import time

import numpy as np
import psutil
import pytest
from helpers import eventually, has_ended, run_script, script, shard_bytes
from soak import soak

import asyncpipe as ap


@pytest.mark.slow
def test_a_short_soak():
    counts = soak(seconds=10, seed=1)
    assert all(counts[kind] for kind in ("epochs", "kills", "resumes", "faults")), counts


@pytest.mark.parametrize("shared", [False, True])
def test_a_worker_that_is_killed_half_way_through_a_reply(tmp_path, shared):
    def reply(n):
        import socket

        def half(sock, parts, fds):
            whole = b"".join(parts)
            usual(sock, [whole[: len(whole) // 2]], fds)
            os.kill(os.getpid(), signal.SIGKILL)

        if n == 7 and not (tmp_path / "killed").exists():
            (tmp_path / "killed").touch()
            usual, socket.socket.sendmsg = socket.socket.sendmsg, half
        return np.full(1 << 20, n, np.uint8) if shared else bytes([n]) * (1 << 20)

    results = list(ap.source(range(20)).map(reply, executor="process", concurrency=2))
    assert [bytes(each) for each in results] == [bytes([n]) * (1 << 20) for n in range(20)]
    assert (tmp_path / "killed").exists()


@pytest.mark.parametrize("native", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_sample_that_outruns_its_timeout_is_named_and_can_be_skipped(native):
    def work(n):
        if n == 2:
            sum(range(10**15)) if native else time.sleep(3600)
        return n

    errors = []
    options = {"executor": "process", "concurrency": 1, "timeout": 0.5, "on_error": errors.append}
    assert list(ap.source(range(5)).map(work, **options)) == [0, 1, 3, 4]
    assert [(error.stage, error.origin.index) for error in errors] == [("map(work)", 2)]
    assert ("outruns timeout=0.5" if native else "took over 0.5 s") in str(errors[0])


def test_a_workers_stop_iteration_is_an_error_with_its_traceback():
    def spent(_):
        return next(iter(()))

    with pytest.raises(ap.StageError, match="item 0: StopIteration") as caught:
        list(ap.source([0]).map(spent, executor="process"))
    assert "in spent" in caught.value.__cause__.__notes__[0]


def interrupt(tmp_path, program):
    """Sends Ctrl-C just after its first line, and returns the rest of what it prints."""
    # A background job ignores the signal.
    heeding = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
    command = script(tmp_path, heeding + textwrap.dedent(program))
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes, process_group=0) as trainer:
        try:
            os.read(trainer.stdout.fileno(), 1)
            time.sleep(0.1)
            started = psutil.Process(trainer.pid).children(recursive=True)
            os.killpg(trainer.pid, signal.SIGINT)
            output, errors = trainer.communicate(timeout=10)
        finally:
            trainer.kill()
    assert errors.count("\nKeyboardInterrupt") == 1, errors
    assert errors.endswith("KeyboardInterrupt\n"), errors
    assert errors.count("Traceback") == 1 + errors.count("CancelledError\n"), errors  # asyncio's.
    eventually(lambda: all(map(has_ended, started)), seconds=5)
    return output


@pytest.mark.slow
@pytest.mark.parametrize("loop", ["for", "async for"])
@pytest.mark.parametrize("moment", ["start", "middle", "close"])
def test_ctrl_c_at_any_moment(tmp_path, loop, moment):
    wait = "stalled.wait()" if loop == "for" else "await asyncio.to_thread(stalled.wait)"
    program = f"""
        import asyncio, threading, time
        stalled = threading.Event()

        def reach(moment):
            if moment == {moment!r}:
                print(flush=True)

        def stall_at_the_end(n):
            if n == 50:
                stalled.set()
                time.sleep(3600)  # So that closing has a thread to wait for.
            return n

        numbers = ap.source(range(51)).map(abs, executor="process", concurrency=2)
        pipe = numbers.map(stall_at_the_end, executor="thread")
        {"async " * (loop != "for")}def main():
            {loop.replace("for", "with")} pipe.loader() as loader:
                reach("start")
                {loop} n in loader:
                    if n == 0:
                        reach("middle")
                    if {moment == "close"}:
                        {wait}
                        break
                reach("close")
            print("closed")

        {"main()" if loop == "for" else "asyncio.run(main())"}
    """
    assert interrupt(tmp_path, program) == ""


@pytest.mark.parametrize(
    "run",
    [
        "list(ap.source([0]).map(stall, executor='process'))",
        pytest.param(
            "list(ap.source([0]).map(stall, executor='process').to_torch())", marks=pytest.mark.slow
        ),
        pytest.param(
            "list(ap.DataLoader([0], num_workers=1, collate_fn=stall))", marks=pytest.mark.slow
        ),
        "ap.run(ap.source([0]).map(stall, executor='process').to_list())",
    ],
)
def test_ctrl_c_while_a_worker_is_stuck(tmp_path, run):
    program = f"""
        import time

        def stall(_):
            print(flush=True)
            time.sleep(3600)

        {run}
    """
    assert interrupt(tmp_path, program) == ""


def test_ctrl_c_is_not_lost_while_a_dropped_loader_ends(tmp_path):
    program = """
        import time
        items = iter(ap.source([0, 3600]).map(time.sleep, executor="thread").loader())
        next(items)
        time.sleep(0.1)
        print(flush=True)
        del items
        time.sleep(3600)
    """
    assert interrupt(tmp_path, program) == ""


KEEPS_BATCHES = """
    import resource, numpy as np
    resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
    numbers = ap.source(range(10_000))
    pipe = numbers.map(lambda n: np.full(4160, n), executor="process", concurrency=4)
    kept = list(pipe.batch(2).collate(to="numpy"))
    assert all((batch.T == [2 * n, 2 * n + 1]).all() for n, batch in enumerate(kept))
    print(len(kept), sum(batch.nbytes for batch in kept) >> 20)
"""


@pytest.mark.slow
def test_5000_kept_batches_under_a_limit_of_128_open_files(tmp_path):
    assert run_script(tmp_path, KEEPS_BATCHES) == "5000 317\n"


def test_many_cores_under_a_limit_of_128_open_files(tmp_path):
    program = """
        import os, resource
        from asyncpipe.engine import machine
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
        machine.cores = lambda: 96
        print(sum(ap.source(range(1000)).map(abs, executor="process")))
    """
    assert run_script(tmp_path, program) == "499500\n"


@pytest.mark.skipif(sys.platform != "linux", reason="it needs a mount namespace")
@pytest.mark.slow
def test_a_64_mb_dev_shm(tmp_path):
    mount = 'mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$@"'
    confined = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, "sh"]
    if subprocess.run([*confined, "true"], capture_output=True).returncode:
        pytest.skip("this machine gives no mount namespace")
    assert subprocess.check_output([*confined, *script(tmp_path, KEEPS_BATCHES)]) == b"5000 317\n"


@pytest.mark.slow
def test_1000_broken_off_passes_of_two_loaders_leave_nothing_behind(tmp_path, server):
    urls = [server.put(f"{n}.tar", shard_bytes(n, 20)) for n in range(2)]
    program = f"""
        import asyncio, gc, psutil, threading
        pipe = ap.files({urls}).read_tar().map(len, executor="process", concurrency=1).batch(2)

        async def broken_off(loader, number):
            got_one = asyncio.Event()

            async def read():
                async for _ in loader:
                    got_one.set()
                    if number % 2:
                        return
                    await asyncio.sleep(3600)

            reading = asyncio.create_task(read())
            if number % 4:
                await got_one.wait()
            else:
                await asyncio.sleep(number % 10 / 1000)
            reading.cancel()
            await asyncio.wait([reading])

        async def main():
            me = psutil.Process()
            async with pipe.loader() as first, pipe.loader() as second:
                for _ in range(2):
                    for number in range(250):
                        await asyncio.gather(broken_off(first, number), broken_off(second, number))
                    assert len([batch async for batch in first]) == 20
                    assert len([batch async for batch in second]) == 20
                    gc.collect()
                    counts = asyncio.all_tasks(), threading.enumerate(), me.children(recursive=True)
                    memory = len(gc.get_objects()), me.memory_info().rss
                    print(*map(len, counts), me.num_fds(), *memory)

        asyncio.run(main())
    """
    half, whole = (
        list(map(int, line.split())) for line in run_script(tmp_path, program).splitlines()
    )
    assert (whole[0], whole[2]) == (1, 4)
    # Threads, descriptors, objects and bytes, after 500 more passes.
    growth = [whole[n] - half[n] for n in (1, 3, 4, 5)]
    assert all(map(int.__lt__, growth, [5, 10, 500, 5 << 20])), growth


CELL = """
import asyncpipe as ap
offset = 10

def add(n):
    return n + offset

pipe = ap.source(range(5)).map(add, executor="process")
"""


def test_a_jupyter_kernel(monkeypatch):
    monkeypatch.setenv("JUPYTER_PLATFORM_DIRS", "1")
    from jupyter_client import KernelManager

    def run(code):
        messages = []
        reply = client.execute_interactive(code, output_hook=messages.append, timeout=60)
        assert reply["content"]["status"] == "ok", reply["content"]
        return "".join(message["content"].get("text", "") for message in messages)

    with tempfile.TemporaryDirectory() as folder:  # A socket's path must be short.
        monkeypatch.setenv("IPYTHONDIR", folder)
        kernel = KernelManager(
            transport="ipc", ip=f"{folder}/k", connection_file=f"{folder}/k.json"
        )
        kernel.start_kernel()
        client = kernel.blocking_client()
        try:
            client.start_channels()
            client.wait_for_ready(60)
            run(CELL)
            for loop in ("list(pipe)", "[n async for n in pipe]", "ap.run(pipe.to_list())"):
                assert run(f"print({loop})") == "[10, 11, 12, 13, 14]\n"
            assert "5/5" in run("for _ in pipe.loader(progress=True): pass")
            run("items = iter(pipe.loader()); next(items)")
            started = psutil.Process(kernel.provisioner.pid).children(recursive=True)
        finally:
            client.stop_channels()
            kernel.shutdown_kernel(now=True)
    assert started
    eventually(lambda: all(map(has_ended, started)))
