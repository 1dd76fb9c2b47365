"""graph, check, debug, types, and functions that are objects."""

import os
import pickle
import re
import subprocess
import sys
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context

import pytest
import torch
from helpers import ROOT, check_strictly, script

import asyncpipe as ap


def test_graph_shows_the_plan_as_it_will_run():
    shards = ap.files("s3://nowhere/{0..9}.tar").shuffle().read_tar().shuffle(9)
    images = ap.source([1]).map(abs, executor="thread", concurrency=3).shuffle()
    pipe = ap.concat(shards, images).decode().map(dict, executor="process").batch(2).collate()
    assert pipe.graph().splitlines() == [
        "+ files",
        "| shuffle",
        "| shard",
        "| read_tar",
        "| shuffle #2",
        "+ source",
        "| shuffle #3",
        "| shard",
        "| map(abs)  [thread, concurrency=3]",
        "concat",
        "batch",
        "decode + map(dict) + collate  [process, one task a batch]",
        "output  [to_torch() runs it here, since 'map(abs)' calls a function of yours outside the "
        "workers]",
    ]
    assert ap.source([1]).map(lambda n: n).graph("mermaid").splitlines()[:6] == [
        "flowchart TD",
        '    s0["source"]',
        '    s1["shard"]',
        "    s0 --> s1",
        '    s2["map(#lt;lambda>)  [inline]"]',
        "    s1 --> s2",
    ]


def test_the_shard_is_where_it_is_marked_or_is_asked_for():
    stream = ap.source(lambda: range(3))
    marked = stream.take(2).shard().batch(2)
    assert (marked.graph().split()[:5], list(marked)) == (
        ["source", "take", "shard", "batch", "output"],
        [[0, 1]],
    )
    assert "need a shard() of your own" in stream.take(2).graph()
    assert stream.batch(2).take(1).graph().split()[:2] == ["source", "shard"]


def test_check_names_the_stage_and_the_captured_object():
    class Client:
        def __init__(self):
            self.parts = {"guard": threading.Lock()}

    client = Client()
    found = ap.source([1]).map(abs).map(lambda n: client, name="call").shuffle(100).check()
    assert list(found.unpicklable) == ["call"]
    assert "its variable 'client' > .parts > ['guard'] is a lock" in str(found)
    assert found.resume == {"shuffle": "rereads at most about 300 inputs"}
    assert str(ap.source([1]).shuffle().check()) == "Every stage can be pickled.\nA resume is free."
    assert "ordered=False" in ap.source([1]).map(abs, ordered=False).shuffle(2).check().no_state


def test_debug_runs_in_place_one_item_at_a_time_with_the_same_output():
    calls = []

    def note(n):
        calls.append((n, os.getpid(), threading.get_ident()))
        return n

    async def later(n):
        return note(n)

    pipe = ap.source(lambda: range(4)).map(note, executor="process").prefetch().map(later)
    pipe = pipe.map(note, executor="thread").shuffle(2).batch(2).collate(sum)
    got = list(pipe.loader(debug=True))
    assert [n for n, *_ in calls] == sorted([0, 1, 2, 3] * 3)
    assert {(pid, thread) for _, pid, thread in calls} == {(os.getpid(), calls[0][2])}
    assert got == list(pipe)


def test_breakpoint_works_in_a_process_stage(tmp_path):
    source = """
        def stop(secret):
            breakpoint()
            return secret
        print(list(ap.source([41]).map(stop, executor="process", timeout=9).loader(debug=True)))
    """
    done = subprocess.run(script(tmp_path, source), input=b"p secret + 1\nc\n", capture_output=True)
    assert re.search(rb"\(Pdb\) 42.*\[41\]", done.stdout, re.DOTALL), done.stderr


@pytest.mark.slow
def test_a_module_is_a_plain_function_with_its_own_randomness_for_each_sample():
    model = torch.nn.Sequential(torch.nn.Linear(4, 50).requires_grad_(False), torch.nn.Dropout())
    pipe = ap.source([torch.ones(4)] * 3).map(model, executor="process", concurrency=1)
    with pipe.loader() as loader:
        first = [row.tolist() for row in loader]
    wider = ap.source([torch.ones(4)] * 3).map(model, executor="process", concurrency=2)
    assert [row.tolist() for row in wider] == first
    assert first[0] != first[1]


@pytest.mark.parametrize("kind", ["threads", "processes"])
def test_a_pool_of_ones_own(kind):
    spawn = {"mp_context": get_context("spawn")}
    with ThreadPoolExecutor(2) if kind == "threads" else ProcessPoolExecutor(1, **spawn) as pool:

        def build(on):
            executor = pool if on.executor == "thread" else "inline"
            return ap.source(range(3)).map(lambda n: ap.rng().random(), executor=executor)

        assert len(check_strictly(build, executors=["inline", "thread"])) == 3


def test_every_operator_pickles_with_its_lambdas(tmp_path):
    async def same(items):
        async for item in items:
            yield item

    one = ap.per_worker(lambda: 1)
    source = (
        ap.source(range(9)).map(lambda n: n + one()).materialize().cache(tmp_path).materialize()
    )
    parts = source.split({"a": 0.5, "b": 0.5}, key=lambda n: n)
    pipe = ap.mix([ap.concat(*parts.values()), source.sample([1]).skip(0)], size=lambda n: n)
    pipe = ap.zip(pipe, pipe).select(0).expect({0: lambda n: n > 0}).flat_map(lambda t: t)
    pipe = pipe.join(source.map(lambda n: (n, n)), key=lambda n: n, merge=lambda a, b: [a, b])
    pipe = pipe.route(lambda _: 0, 1)[0].pipe(same).repeat(2).bucket(lambda s: 1, size=2)
    pipe = pipe.map_each(lambda s: s).unbatch().pack(4).batch(2).collate(pad=0, to="numpy")
    assert repr(list(pickle.loads(pickle.dumps(pipe)))) == repr(list(pipe))
    assert len(list(pipe)) == 5
    assert pipe.check().unpicklable == {}


@pytest.mark.slow
def test_types_flow(tmp_path):
    cases = {
        "numbers.map(text).batch(8)": "list[str]",
        "numbers.map(later).batch(8)": "list[str]",
        "numbers.filter(bool).shuffle().take(1).repeat()": "int",
        "numbers.map(texts, batch_size=4)": "str",
        "numbers.batch(2).flat_map(texts)": "str",
        "numbers.batch(2).unbatch()": "int",
        "numbers.bucket(float, size=2).map_each(later)": "list[str]",
        "numbers.split({'a': 1.0})['a'].materialize()": "int",
        "ap.zip(numbers, numbers.map(text))": "tuple[int, str]",
        "ap.mix([numbers, ap.concat(numbers)])": "int",
        "ap.source(asyncio.Queue[str]())": "str",
        "ap.files('a').read_csv()": "dict[str, str]",
    }
    lines = [
        "import asyncio, asyncpipe as ap",
        "from typing import assert_type",
        "def text(n: int) -> str: return ''",
        "async def later(n: int) -> str: return ''",
        "def texts(ns: list[int]) -> list[str]: return []",
        "numbers = ap.source([1])",
        *(f"assert_type({code}, ap.Pipeline[{item}])" for code, item in cases.items()),
        "numbers.map(text).map(text)  # type: ignore[arg-type]",
    ]
    (tmp_path / "user.py").write_text("\n".join(lines))
    command = [sys.executable, "-m", "mypy", "--strict", tmp_path / "user.py"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 0, done.stdout
