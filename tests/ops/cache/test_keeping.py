"""materialize and cache."""

import asyncio
import collections
import dataclasses
import shutil
import subprocess
import threading

import numpy as np
import pytest
import torch
from helpers import ROOT, check_strictly, collect, eventually, plain, record, script

import asyncpipe as ap
from asyncpipe.engine.replay import Replay


def counted(calls, count=200):
    def noisy(n):
        calls.append(n)
        return [n, int(ap.rng().integers(10**9))]

    return ap.source(lambda: range(count)).map(noisy)


@pytest.fixture(params=["materialize", "cache"])
def keep(request, tmp_path):
    return lambda pipe: pipe.cache(tmp_path) if request.param == "cache" else pipe.materialize()


def test_what_is_above_runs_once_as_epoch_0(keep):
    calls = []
    with keep(counted(calls)).loader(seed=3) as loader:
        loader.set_epoch(5)
        assert list(loader) == list(loader) == list(counted([]).loader(seed=3))
    assert calls == list(range(200))


def test_replaying_a_cache_lets_the_loop_run(tmp_path, monkeypatch):
    pipe = ap.source(range(60_000)).batch(2000).cache(tmp_path)  # All in one frame.
    state = record(pipe.loader())[2][-2]
    add, loop_passes = Replay.add, []

    async def resumed():
        passes = 0

        def counting(replay, origin):
            loop_passes.append(passes)
            return add(replay, origin)

        monkeypatch.setattr(Replay, "add", counting)
        async with pipe.loader() as loader:
            loader.load_state_dict(state)
            rest = asyncio.create_task(collect(loader))
            while not rest.done():
                passes += 1
                await asyncio.sleep(0)

    asyncio.run(resumed())
    assert len(set(loop_passes)) > 10


def test_resume_at_every_step(keep):
    assert len(check_strictly(lambda on: keep(on.map(counted([], 5), tuple)).repeat(2))) == 10


def test_a_shuffle_above_or_no_end_is_refused(keep):
    source = ap.source(range(3))
    for pipe in (source.shuffle(), source.shuffle(2).map(abs), source.sample(count=2)):
        with pytest.raises(ValueError, match=r"Move '(shuffle|sample)' after it"):
            keep(pipe)
    with pytest.raises(ValueError, match="needs an end"):
        keep(source.repeat().map(abs))
    assert list(keep(source.repeat().take(4))) == [0, 1, 2, 0]


def test_a_pass_that_fails_keeps_nothing(keep):
    failures = [KeyError()]

    def once(n):
        if n == 100 and failures:
            raise failures.pop()
        return n

    pipe = keep(ap.source(range(200)).map(once))
    with pytest.raises(ap.StageError):
        list(pipe)
    assert list(pipe) == list(range(200))


def test_materialize_shares_nothing_with_its_source():
    rows = ap.source([{"n": 0}])
    kept = rows.materialize()
    list(kept)
    list(rows.map(lambda row: row.update(n=1)))
    assert list(kept) == [{"n": 0}]


def test_materialize_makes_a_stream_indexed():
    calls = []
    pipe = counted(calls).materialize()
    assert (len(pipe.loader()), pipe[-1][0]) == (200, 199)
    assert sorted(pipe.shuffle()) == list(pipe)
    assert len(calls) == 200


@dataclasses.dataclass
class Box:
    rows: list
    lock: object = dataclasses.field(default_factory=threading.Lock)


@pytest.mark.parametrize(
    ("make", "inside"),
    [
        (lambda: [0], lambda item: item),
        (lambda: {"a": ([0],)}, lambda item: item["a"][0]),
        (lambda: np.zeros(1), lambda item: item),
        (lambda: torch.zeros(9, 1)[3], lambda item: item),
        (lambda: collections.OrderedDict(a=torch.zeros(1)), lambda item: item["a"]),
        (lambda: collections.UserDict(a=bytearray(1)), lambda item: item["a"]),
        (lambda: Box([0]), lambda item: item.rows),
    ],
)
def test_nothing_after_materialize_can_change_what_it_keeps(make, inside):
    def bump(item):
        inside(item)[0] += 1
        return item

    kept = ap.source(range(2)).map(lambda _: make()).materialize()
    for _ in range(2):
        assert [inside(item)[0] for item in kept.map(bump).repeat(2)] == [1] * 4
        assert [inside(bump(item))[0] for item in kept] == [1, 1]


def test_what_was_skipped_is_counted_before_the_first_kept_item(keep):
    pipe = keep(ap.source([1] * 300 + [0]).map(lambda n: 1 / n, on_error=str))
    list(pipe)
    with pipe.loader() as loader:
        next(iter(loader))
        assert sum(stage.skipped for stage in loader.stats().values()) == 1


def test_a_cache_is_keyed_by_plan_data_version_and_seed(tmp_path):
    def runs(count=3, version=None, seed=0, then=lambda pipe: pipe):
        calls = []
        pipe = then(ap.source(range(count)).map(lambda n: calls.append(n)))
        list(pipe.cache(tmp_path, version=version).loader(seed=seed))
        return bool(calls)

    changes = [{}, {"count": 4}, {"version": 2}, {"seed": 1}, {"then": lambda p: p.map(str)}]
    assert [runs(**change) for change in changes] == [True] * 5
    assert [runs(**change) for change in changes] == [False] * 5
    assert not runs(then=lambda pipe: pipe.prefetch())


def test_other_sources_and_options_never_share_a_cache(tmp_path):
    def train():
        yield [1]

    def val():
        yield [2]

    one = ap.source([[1]])
    pipes = [ap.source(train), ap.source(val), one, ap.source([[3]]), ap.source([["a"]])]
    pipes += [one.pack(2, pad=pad).map(lambda row: row["input_ids"].tolist()) for pad in (0, 9)]
    pipes += [one.join(ap.source([(1, value)]), key=0) for value in "xy"]
    assert [list(pipe.cache(tmp_path)) for pipe in pipes] == list(map(list, pipes))


def test_what_was_skipped_is_reported_by_every_later_pass(tmp_path, caplog):
    pipe = ap.source([1, 0, 0]).map(lambda n: 1 / n, on_error=str).cache(tmp_path)
    assert list(pipe) == list(loader := pipe.loader()) == [1]
    assert loader.stats()["cache"].skipped == 2
    assert "2 samples were skipped when" in caplog.text


def test_a_partial_or_killed_pass_is_no_cache(tmp_path):
    folder, calls = tmp_path / "cache", []
    source = f"""
        import os, time
        def work(n):
            time.sleep(1000 * (n == 900 and "STALL" in os.environ))
            return n
        print(sum(ap.source(range(1000)).map(work).cache("{folder}")))
    """
    with subprocess.Popen(["env", "STALL=1", *script(tmp_path, source)]) as process:
        eventually(lambda: any(path.stat().st_size > 999 for path in folder.glob("*/*")))
        process.kill()
    assert subprocess.check_output(script(tmp_path, source)) == b"499500\n"
    assert [path.suffix for path in folder.iterdir()] == [".items"]

    pipe = counted(calls, 5000).cache(tmp_path / "other")
    assert len(list(pipe.take(70))) == 70
    assert list((tmp_path / "other").iterdir()) == []
    assert len(list(pipe)) == 5000


def test_a_state_fits_a_cold_cache_as_it_does_a_warm_one(tmp_path):
    loader = counted([]).cache(tmp_path / "c").loader()
    items, _, states = record(loader)
    shutil.rmtree(tmp_path / "c")
    for _ in ("cold", "warm"):
        loader.load_state_dict(states[130])
        assert list(loader) == items[130:]


def test_two_loaders_may_fill_one_cache_and_later_stages_may_change_items(tmp_path):
    pipe = ap.source(range(500)).map(lambda n: torch.tensor([n])).cache(tmp_path)
    pipe = pipe.map(lambda tensor: tensor.add_(1))
    together = plain(list(zip(pipe, pipe, strict=True)))
    assert together == plain([(tensor, tensor) for tensor in pipe])
    assert pipe.take(1).map(int).materialize()[0] == 1


@pytest.mark.parametrize("keep_bytes", [5, 30, -26, -25, -1])
def test_a_cut_cache_is_an_error(tmp_path, keep_bytes):
    list(pipe := counted([]).cache(tmp_path))
    (path,) = tmp_path.iterdir()
    path.write_bytes(path.read_bytes()[:keep_bytes])
    with pytest.raises(ap.FormatError, match="Delete that file"):
        list(pipe)


def test_what_cannot_be_kept(tmp_path):
    with pytest.raises(ap.StageError, match=r"'cache' failed on item 1: .*pickle"):
        list(ap.source([1, threading.Lock()]).cache(tmp_path))
    (tmp_path / "file").touch()
    with pytest.warns(RuntimeWarning, match="this pass is not cached"):
        assert list(ap.source([1]).cache(tmp_path / "file")) == [1]


def test_a_cache_in_format_1_still_opens(tmp_path):
    shutil.copytree(ROOT / "tests/fixtures/items-1", tmp_path, dirs_exist_ok=True)
    pipe = ap.source(range(2)).map(lambda n: "made anew").cache(tmp_path, version="fixture")
    assert list(pipe) == ["kept 0", "kept 1"]


def test_an_endless_input_is_found_among_several():
    short = ap.source([1])
    endless = short.repeat()
    for pipe in ap.concat(short, endless), ap.mix([short, endless]), ap.zip(endless, endless):
        with pytest.raises(ValueError, match="never reaches"):
            pipe.materialize()
    for pipe in (
        ap.mix([short, endless], [1, 0]),
        ap.mix([short, endless], stop="first"),
        ap.zip(short, endless, strict=False),
    ):
        assert list(pipe.materialize())


def test_a_cache_of_several_inputs_may_be_ended_below_it(tmp_path):
    endless = ap.concat(ap.source([1]), ap.source([2]).repeat())
    assert list(endless.cache(tmp_path).take(3)) == [1, 2, 2]
