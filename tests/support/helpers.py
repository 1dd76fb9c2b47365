"""What the tests share. Workers import this module, so it must stay light."""

import asyncio
import io
import json
import os
import socket
import subprocess
import sys
import tarfile
import textwrap
import time
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parents[2]
EXECUTORS = ("inline", "async", "thread", "process")
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


class On:
    """Adds stages to a pipeline on one executor: `on.map(pipe, fn)`."""

    def __init__(self, executor):
        self.executor = executor

    def map(self, pipe, fn, **options):
        fn, placement = self._place(fn)
        return pipe.map(fn, **placement, **options)

    def filter(self, pipe, fn, **options):
        fn, placement = self._place(fn)
        return pipe.filter(fn, **placement, **options)

    def _place(self, fn):
        if self.executor != "async":
            concurrency = {"inline": None, "thread": 3, "process": 2}[self.executor]
            return fn, {"executor": self.executor, "concurrency": concurrency}
        calls = iter(range(10**9))

        async def out_of_step(value):
            await asyncio.sleep(0.001 if next(calls) % 3 == 0 else 0)
            return fn(value)

        return out_of_step, {"concurrency": 5}


def check_strictly(build, *, executors=EXECUTORS, seed=7, **place):
    """`ap.testing.check_pipeline` of `build(on)`, with stricter rules for our own operators.

    Every resume is read to its end, and must save the very states that the first run did. On each
    further executor the pipeline is built anew, must give the same states too, and resumes at
    every step. Ranks are left to the tests that are about them. Returns epoch 0.
    """
    from unittest import mock

    from asyncpipe import testing
    from asyncpipe.verify import resume

    def refuse_other_states(subject, loaders, scenario, epoch, rest, steps):
        raise AssertionError(f"other states at steps {steps}, {scenario.description}")

    strict = {"RESUMED_ITEMS": 10**9, "require_second_resume": refuse_other_states}
    with mock.patch.multiple(resume, **strict):
        pipe = build(On(executors[0]))
        items = testing.check_pipeline(pipe, executors=(), world_sizes=(), seed=seed, **place)

    if executors[1:]:
        with build(On(executors[0])).loader(seed=seed, **place) as loader:
            _, first, states = record(loader)
            second = plain(list(loader))
    for executor in executors[1:]:
        with build(On(executor)).loader(seed=seed, **place) as loader:
            assert record(loader)[1:] == (first, states), executor
            assert plain(list(loader)) == second, executor
            for step, state in enumerate(states):
                loader.load_state_dict(state)
                assert plain(list(loader)) == first[step:], f"{executor}, resumed at step {step}"
    return items


def record(loader):
    """One pass: its items, those as plain data, and the state before and after each."""
    items, states = [], [through_json(loader.state_dict())]
    for item in loader:
        items.append(item)
        states.append(through_json(loader.state_dict()))
    return items, plain(items), states


async def collect(loader):
    async with loader:
        return [item async for item in loader]


def through_json(state):
    return json.loads(json.dumps(state))


def plain(value):
    """Arrays and tensors as data that `==` compares, types and shapes included."""
    if hasattr(value, "dtype") and hasattr(value, "tolist"):
        return type(value).__name__, str(value.dtype), tuple(value.shape), value.tolist()
    if isinstance(value, dict):
        return type(value).__name__, {key: plain(member) for key, member in value.items()}
    if isinstance(value, tuple):
        return type(value).__name__, [plain(member) for member in value]
    return [plain(member) for member in value] if isinstance(value, list) else value


def tar_bytes(members, **options):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", **options) as tar:
        for name, data in members:
            info = tarfile.TarInfo(name)
            info.size = len(data)
            tar.addfile(info, io.BytesIO(data))
    return buffer.getvalue()


def shard_bytes(shard, count, size=100):
    """Samples keyed `<shard>-<n>`, each with `bin` and `cls` fields."""
    random = np.random.default_rng(shard)
    members = []
    for n in range(count):
        members += [(f"{shard}-{n}.bin", random.bytes(size)), (f"{shard}-{n}.cls", b"%d" % n)]
    return tar_bytes(members)


def noise(size, seed=0):
    return np.random.default_rng(seed).bytes(size)


def write_shards(folder, counts, size=100):
    """Writes `0.tar`, `1.tar` and so on, and returns all their keys in order."""
    for shard, count in enumerate(counts):
        (folder / f"{shard}.tar").write_bytes(shard_bytes(shard, count, size))
    return [f"{shard}-{n}" for shard, count in enumerate(counts) for n in range(count)]


def keys(samples):
    return [sample["__key__"] for sample in samples]


def eventually(condition, seconds=20):
    """Waits for something that must come. The limit only keeps a failure from hanging."""
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)


def has_ended(process):
    """An orphan stays a zombie where nothing reaps it, as in some containers."""
    import psutil

    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


async def settle(measure):
    """The value that `measure` stops at, once the pipeline has nothing more to do."""
    value = object()
    while value != (value := measure()):
        await asyncio.sleep(0.3)
    return value


def script(folder, source):
    """The command that runs `source` as a user's script, with warnings as errors."""
    path = folder / "script.py"
    path.write_text("import asyncpipe as ap\n" + textwrap.dedent(source))
    return [sys.executable, "-W", "error", str(path)]


def torchrun(folder, source, ranks, options=()):
    """The command that runs `source` on so many ranks, which meet on loopback."""
    path = script(folder, source)[-1]
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    address = ["--master-addr=127.0.0.1", f"--master-port={port}", *options]
    return [
        sys.executable,
        "-m",
        "torch.distributed.run",
        *address,
        f"--nproc-per-node={ranks}",
        path,
    ]


def run_ranks(folder, source, ranks, *args, options=(), timeout=110):
    """What each rank has written, as JSON, to a file that is named by its rank."""
    command = [*torchrun(folder, source, ranks, options), *map(str, args)]
    env = os.environ | LOOPBACK
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, cwd=folder, env=env) as job:
        try:
            _, errors = job.communicate(timeout=timeout)
        finally:
            job.terminate()  # Which, unlike a kill, has it end the ranks.
    assert job.returncode == 0, errors
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(ranks)]


def run_script(folder, source, *args):
    """Its output. It must succeed, and write nothing to stderr."""
    done = subprocess.run(
        [*script(folder, source), *args], capture_output=True, text=True, timeout=90, cwd=folder
    )
    assert (done.returncode, done.stderr) == (0, ""), f"exit {done.returncode}: {done.stderr}"
    return done.stdout
