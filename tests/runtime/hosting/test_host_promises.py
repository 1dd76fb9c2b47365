"""A pipeline gives the same in a host as it does here."""

import asyncio
import itertools
import json
import logging
import os
import random
import time
import traceback
import warnings
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from helpers import (
    collect,
    eventually,
    keys,
    plain,
    record,
    run_ranks,
    run_script,
    settle,
    write_shards,
)

import asyncpipe as ap

SCALE = 1


def scaled(n):
    return n * SCALE


def fails_on_sevens(n):
    if n % 7 == 3:
        raise KeyError(n)
    return n


def draws(n):
    return n, random.random(), np.random.rand(), ap.rng().random()


def wide_mix(_):
    inputs = [ap.source(range(n, n + 4)).shuffle(2) for n in range(0, 400, 4)]
    return ap.mix(inputs).batch(16)


PIPELINES = {
    "shards": lambda folder: ap.files(folder).shuffle().read_tar().shuffle(8).batch(4).collate(),
    "samples": lambda _: ap.source(range(150)).shuffle().map(draws, executor="process"),
    "skips in a buffer": lambda _: (
        ap.source(range(60)).map(fails_on_sevens, on_error="skip").shuffle(9).batch(2)
    ),
    "a generator": lambda _: (
        ap.source(lambda: iter(range(20))).flat_map(lambda n: [n] * 2).batch(3)
    ),
    "unbatched tensors": lambda _: (
        ap.source(range(12)).map(np.float32, executor="process").batch(4).collate().unbatch()
    ),
    "zipped batches": lambda _: ap.zip(
        images(12), ap.source(range(100, 112)).shuffle().batch(2).collate()
    ),
    "a wide mix": wide_mix,
}


@pytest.mark.parametrize("name", PIPELINES)
def test_items_and_states_are_the_same_and_a_state_moves_between_hosts(name, tmp_path):
    write_shards(tmp_path, [9, 14, 5])
    pipe = PIPELINES[name](tmp_path)
    with pipe.loader(seed=3) as here, pipe.loader(seed=3, host="process") as hosted:
        for _ in range(2):
            _, items, states = record(here)
            assert record(hosted)[1:] == (items, states)
        for step in range(0, len(states), 1 + len(states) // 6):
            hosted.load_state_dict(states[step])
            assert record(hosted)[1:] == (items[step:], states[step:])
        for loader in (here, hosted):
            loader.set_epoch(9)
        assert record(hosted)[1:] == record(here)[1:]


def test_async_for_gets_the_same():
    pipe = ap.source(range(300)).shuffle().batch(7)
    assert asyncio.run(collect(pipe.loader(host="process"))) == list(pipe)


def test_everything_runs_in_one_child_that_owns_the_workers():
    def parents(n):
        return n, [each.pid for each in psutil.Process().parents()[1:3]]

    pipe = ap.source(range(4)).map(lambda _: os.getpid()).map(parents, executor="process")
    with pipe.loader(host="process") as loader:
        (host, above), *rest = [*loader, *loader]
    assert above == [host, os.getpid()]
    assert rest == [(host, above)] * 7
    assert not psutil.pid_exists(host)


def test_a_host_imports_none_of_the_workers_code_and_needs_no_main_guard(tmp_path):
    source = """
        import psutil, torch
        print("once")

        class Batch:
            def __init__(self, samples):
                self.x = torch.stack(samples)

        pipe = ap.source(range(8)).map(lambda n: torch.full((200, 200), n), executor="process")
        numbers = ap.source(range(8)).batch(4).collate()
        for last in (pipe.batch(4).collate(Batch), numbers, ap.zip(numbers, pipe.take(2))):
            with last.to_torch() as dataset:
                kinds = [type(batch) for batch in dataset]
                print([kind.__name__ for kind in kinds], Batch in kinds)
                (host,) = psutil.Process().children()
                print(any("libtorch" in each.path for each in host.memory_maps()))
    """
    assert run_script(tmp_path, source).split("\n") == [
        *("once", "['Batch', 'Batch'] True", "False", "['Tensor', 'Tensor'] False", "False"),
        *("['tuple', 'tuple'] False", "False", ""),
    ]


def file_behind(address):
    rows = (line.split() for line in Path("/proc/self/maps").read_text().splitlines())
    return next(int(row[4]) for row in rows if address < int(row[0].split("-")[1], 16))


def images(count, **options):
    pipe = ap.source(range(count)).map(lambda n: np.full(50_000, n), executor="process", **options)
    return pipe.batch(2).collate()


def inodes_in(process):
    with open(f"/proc/{process.pid}/maps") as maps:
        return {int(line.split()[4]) for line in maps if "memfd:asyncpipe" in line}


@pytest.mark.skipif(not os.path.exists("/proc/self/maps"), reason="needs Linux")
def test_batches_lie_in_the_workers_own_memory_which_is_reused():
    before = set(psutil.Process().children())
    with images(600, concurrency=1).to_torch() as dataset:
        used = set()
        for epoch in range(6):  # Passes that are left early leave nothing on loan.
            for n, batch in enumerate(itertools.islice(dataset, None if epoch == 5 else 3)):
                assert batch[:, -1].tolist() == [2 * n, 2 * n + 1]
                used.add(file_behind(batch.data_ptr()))
        (host,) = set(psutil.Process().children()) - before
        (worker,) = host.children()[0].children()
        assert file_behind(batch.data_ptr()) in inodes_in(worker)
        assert len(used) <= 24


def test_batches_that_are_kept_stay_right_and_can_be_written_to():
    with images(200).to_torch() as dataset:
        kept = [batch.add_(1000) for _ in range(2) for batch in dataset]
    assert torch.cat(kept)[:, ::9999].tolist() == [[n + 1000] * 6 for n in range(200)] * 2


def test_a_fork_keeps_the_batch_that_it_inherited(tmp_path):
    source = """
        import os, warnings, numpy as np
        warnings.simplefilter("ignore", DeprecationWarning)
        pipe = ap.source(range(400)).map(lambda n: np.full(50_000, n), executor="process")
        batches = iter(pipe.batch(2).collate(to="numpy").loader(host="process"))
        first, (go, done) = next(batches), os.pipe()
        if not os.fork():
            os.read(go, 1)
            print(first[:, -1], flush=True)
            os._exit(0)
        first += 5
        del first
        assert [batch[0, -1] for batch in batches] == list(range(2, 400, 2))
        os.write(done, b"!")
        os.wait()
    """
    assert run_script(tmp_path, source) == "[0 1]\n"


@pytest.mark.parametrize(("size", "stretch"), [(10, 4), (5 << 20, 1)])
def test_a_stalled_consumer_stops_the_host(size, stretch):
    pipe = ap.source(range(10**6)).map(lambda _: bytes(size)).batch(1)
    with pipe.to_torch(host="process") as dataset:
        batches = iter(dataset)
        next(batches)
        eventually(lambda: dataset.stats()["output"].queued >= 3)
        made = asyncio.run(settle(lambda: dataset.stats()["batch"].items))
        # The one in hand, the queue's four, and two each being read, on their way and in the host.
        assert 1 + 3 * stretch <= made <= 1 + 10 * stretch


def test_a_last_prefetch_keeps_its_length():
    with ap.source(range(10**6)).batch(10).prefetch(3).to_torch() as dataset:
        batches = iter(dataset)
        next(batches)
        asyncio.run(settle(lambda: dataset.stats()["batch"].items))
        assert 2 <= dataset.stats()["prefetch"].queued <= 3


def test_each_epoch_sees_the_data_and_variables_as_they_are_then(monkeypatch):
    rows = [1, 2]
    pipe = ap.source(rows).map(scaled, executor="process").map(scaled)
    with pipe.loader(host="process") as loader:
        assert list(loader) == [1, 2]
        rows.append(3)
        monkeypatch.setitem(globals(), "SCALE", 10)
        assert (len(loader), list(loader)) == (3, [100, 200, 300])


def test_a_host_keeps_what_materialize_made_and_knows_a_used_iterator(tmp_path):
    offset = [0]

    def made(n):
        with (tmp_path / "calls").open("a") as file:
            file.write("x")
        return n

    pipe = ap.source(range(5)).map(made).materialize().map(lambda n: n + offset[0])
    with pipe.loader(host="process") as loader:
        assert (len(loader), list(loader)) == (5, [0, 1, 2, 3, 4])
        offset[0] = 10
        assert list(loader) == [10, 11, 12, 13, 14]
    assert (tmp_path / "calls").read_text() == "xxxxx"
    with ap.source(iter([1, 2])).loader(host="process") as loader:
        assert list(loader) == [1, 2]
        with pytest.raises(ap.Error, match="used up"):
            list(loader)


def test_a_cache_is_shared_between_hosts_and_notices_a_changed_function(tmp_path):
    source = """
        import logging, sys
        logging.disable()
        FACTOR = int(sys.argv[2])
        def helper(n):
            return n * FACTOR
        def made(n):
            print("made", end=" ")
            return helper(n)
        print(list(ap.source([1]).map(made).cache("cache").loader(host=sys.argv[1])))
    """
    runs = [("here", "2"), ("process", "2"), ("process", "3"), ("here", "3")]
    outputs = [run_script(tmp_path, source, *each) for each in runs]
    assert outputs == ["made [2]\n", "[2]\n", "made [3]\n", "[3]\n"]


def test_files_are_listed_once_whoever_lists_them(tmp_path):
    (tmp_path / "a").write_bytes(b"a")
    for asks_length in (False, True):
        with ap.files(tmp_path).read_bytes().to_torch() as dataset:
            assert (len(dataset) if asks_length else len(list(iter(dataset)))) == 1
            (tmp_path / "b").write_bytes(b"b")
            assert (list(dataset), len(dataset)) == ([b"a"], 1)
        (tmp_path / "b").unlink()


def test_a_state_over_other_files_is_refused(tmp_path):
    write_shards(tmp_path, [3, 3])
    pipe = ap.files(tmp_path).read_tar()
    with pipe.to_torch() as dataset:
        state = record(dataset)[2][2]
    write_shards(tmp_path, [3, 3, 3])
    with pipe.to_torch() as dataset:
        dataset.load_state_dict(state)
        with pytest.raises(ap.StateError, match="saved over a list of 2 files"):
            next(iter(dataset))


def test_the_global_generators_are_seeded_for_inline_functions_as_in_workers():
    def both(n):
        return *draws(n), torch.rand(1).item()

    def several(sample):
        for _ in range(3):
            yield sample, random.random(), np.random.rand()

    def build(**where):
        return ap.source(range(6)).map(both, **where).flat_map(several, **where).map(draws, **where)

    with build().loader(host="process") as loader:
        assert list(loader) == list(build(executor="process"))
        _, items, states = record(loader)
        loader.load_state_dict(states[4])
        assert plain(list(loader)) == items[4:]


def test_an_async_functions_global_draws_follow_the_seed_the_epoch_and_the_rank():
    async def both(_):
        return random.random(), np.random.rand()

    def epochs(**options):
        with ap.source(range(2)).map(both).loader(host="process", **options) as loader:
            return [next(iter(loader)) for _ in range(2)]

    first, *others = (epochs(seed=s, rank=r, world_size=2) for s, r in [(0, 0), (0, 1), (1, 0)])
    assert epochs(seed=0, rank=0, world_size=2) == first
    assert len({n for run in (first, *others) for pair in run for n in pair}) == 12


class Refusal(Exception):
    def __init__(self, code, reason):
        super().__init__(f"{code}: {reason}")
        self.code = code


def refuses_two(n):
    try:
        return {0: 0, 1: 1}[n]
    except KeyError as error:
        raise Refusal(403, "no") from error


@pytest.mark.parametrize("executor", ["inline", "thread", "process"])
def test_an_error_comes_in_its_turn_with_its_type_origin_cause_and_traceback(executor):
    got = []
    with ap.source(range(5)).map(refuses_two, executor=executor).loader(host="process") as loader:
        with pytest.raises(ap.StageError, match=r"'map\(refuses_two\)' failed on item 2") as caught:
            got.extend(loader)
        assert loader.state_dict()["delivered"] == 2
    error, cause = caught.value, caught.value.__cause__
    assert (got, error.stage, error.origin, error.item) == (
        [0, 1],
        "map(refuses_two)",
        ap.Origin(0, 2),
        2,
    )
    assert (type(cause), cause.code, type(cause.__cause__)) == (Refusal, 403, KeyError)
    assert 'raise Refusal(403, "no") from error' in "".join(traceback.format_exception(error))


@pytest.mark.parametrize(("executor", "host"), [("inline", "process"), ("process", "here")])
def test_a_group_keeps_its_members_and_their_tracebacks(executor, host):
    def gathers(n):
        try:
            refuses_two(n)
        except Refusal as error:
            inner = ExceptionGroup("inner", [error])
        raise ExceptionGroup("outer", [inner, OSError(5, "plain")])

    with pytest.raises(ap.StageError) as caught:
        list(ap.source([2]).map(gathers, executor=executor).loader(host=host))
    group = caught.value.__cause__
    inner, other = group.exceptions
    assert (type(group), group.message, other.errno) == (ExceptionGroup, "outer", 5)
    assert [(type(each), each.code) for each in inner.exceptions] == [(Refusal, 403)]
    text = "".join(traceback.format_exception(caught.value))
    assert 'raise Refusal(403, "no") from error' in text
    assert 'raise ExceptionGroup("outer"' in text  # Its function was pickled by value.


def test_a_subclass_of_a_group_keeps_its_arguments():
    class Coded(ExceptionGroup):
        def __new__(cls, errors, code):
            return super().__new__(cls, f"code {code}", errors)

    def fails(n):
        raise Coded([Refusal(n, "no")], 3)

    with pytest.raises(ap.StageError) as caught:
        list(ap.source([7]).map(fails, executor="process").loader(host="process"))
    group = caught.value.__cause__
    assert (type(group), group.message, group.exceptions[0].code) == (Coded, "code 3", 7)
    assert group.args == (list(group.exceptions), 3)


def test_a_scripts_own_exception_class_arrives_as_itself(tmp_path):
    source = """
        import threading
        class Mine(Exception):
            pass
        def fail(n):
            error = Mine(n)
            error.handle = threading.Lock()
            raise error
        for where, host in [("process", "auto"), ("inline", "process")]:
            try:
                list(ap.source((5,)).map(fail, executor=where).to_torch(host=host))
            except ap.StageError as error:
                print(type(error.__cause__) is Mine, error.__cause__.args)
    """
    assert run_script(tmp_path, source) == "True (5,)\n" * 2


def test_errors_of_storage_and_formats_keep_their_type_and_url(tmp_path, server):
    write_shards(tmp_path, [4], size=2000)
    os.truncate(tmp_path / "0.tar", 5000)
    for pipe in (ap.files(tmp_path).read_tar(), ap.files(f"{server.url}/none").read_bytes()):
        errors = []
        for host in ("here", "process"):
            with pytest.raises((ap.FormatError, ap.StorageError)) as caught:
                list(pipe.loader(host=host))
            error = caught.value
            errors.append((type(error), str(error), error.origin, type(error.__cause__)))
        assert errors[0] == errors[1]


@pytest.mark.parametrize("host", ["here", "process"])
@pytest.mark.parametrize("executor", ["inline", "process"])
def test_numbers_too_wide_for_a_tensor_are_the_same_error_everywhere(host, executor):
    batches = ap.source(range(4)).map(np.longdouble, executor=executor).batch(4)
    with pytest.raises(ap.StageError, match="which a tensor can't"):
        list(batches.collate().loader(host=host))
    (batch,) = batches.collate(to="numpy").loader(host=host)
    assert batch.dtype == np.longdouble


def test_an_item_that_cannot_leave_the_host_is_named_after_those_before_it():
    got = []
    pipe = ap.source(range(5)).map(lambda n: {"x": (m for m in ()) if n == 3 else n})
    with pytest.raises(ap.WorkerError, match=r"item 3: .*\['x'\] is a generator"):
        got.extend(pipe.loader(host="process"))
    assert got == [{"x": 0}, {"x": 1}, {"x": 2}]


def test_stats_logs_and_warnings_come_home(caplog):
    def noisy(n):
        if n == 0:
            warnings.warn("mind this", FutureWarning, stacklevel=1)
            logging.getLogger("mine").info("at %d", n)
            logging.getLogger("quiet").info("not wanted")
        return fails_on_sevens(n)

    caplog.set_level(logging.INFO, "mine")
    with ap.source(range(20)).map(noisy, on_error="skip").batch(4).loader(host="process") as loader:
        for _ in range(2):
            with pytest.warns(FutureWarning, match="mind this"):
                assert len(list(loader)) == 5
    rows = {name: (each.items, each.skipped) for name, each in loader.stats().items()}
    assert rows == {"source": (40, 0), "map(noisy)": (34, 6), "batch": (10, 0), "output": (10, 0)}
    assert [each.name for each in caplog.records] == ["mine", *["asyncpipe"] * 3] * 2
    assert caplog.messages[:2] == [
        "at 0",
        "Skipped. Stage 'map(noisy)' failed on item 3: KeyError: 3",
    ]


def sleeps(n):
    time.sleep(0.02 if n else 1.5)
    return n


def test_the_bottleneck_a_long_wait_progress_and_the_trace_name_the_hosts_stages(
    tmp_path, caplog, capsys
):
    pipe = ap.source(range(60)).map(sleeps, executor="process", concurrency=1)
    with pipe.to_torch(warn_after=1.2, progress=True, trace=tmp_path / "trace") as dataset:
        assert len(list(dataset)) == 60
        assert dataset.stats().bottleneck == "map(sleeps)"
    assert "Waiting for 'map(sleeps)' on item 0" in caplog.text
    assert "60/60" in capsys.readouterr().err
    events = json.loads((tmp_path / "trace").read_text())
    starts = [each["ts"] for each in events if each["name"] == "map(sleeps)"]
    assert starts
    assert 0 < min(starts) <= max(starts) < 120e6


def test_a_drain_ends_the_loop_and_leaves_an_exact_state():
    async def main():
        async with ap.source(range(10**6)).map(abs).loader(host="process") as loader:
            got = []
            async for n in loader:
                got.append(n)
                if n == 5:
                    await loader.drain()
            loader.load_state_dict(loader.state_dict())
            return got, await anext(aiter(loader))

    got, following = asyncio.run(main())
    assert got == list(range(following))
    assert following < 1000


def test_a_head_start_begins_the_next_epoch_in_the_host():
    pipe = ap.source(range(40)).shuffle().map(abs, executor="process").batch(4)
    with pipe.loader() as here, pipe.to_torch(head_start=True) as hosted:
        for epoch in range(1, 4):
            assert record(hosted)[1:] == record(here)[1:]
            eventually(lambda: hosted.stats()["batch"].items > 10 * epoch)  # noqa: B023


def test_ranks_divide_pad_and_resume_on_another_world_size_alike(tmp_path):
    everything = write_shards(tmp_path, [9, 14, 5])
    pipe = ap.files(tmp_path).shuffle().read_tar().shuffle(4).batch(2)
    outputs = []
    for host in ("here", "process"):
        seen, states = [], []
        for rank in range(2):
            with pipe.loader(rank=rank, world_size=2, host=host) as loader:
                seen += itertools.islice(loader, 2)
                states.append(loader.state_dict())
        for rank in range(3):
            with pipe.loader(rank=rank, world_size=3, host=host) as loader:
                loader.load_state_dict(states)
                items, _, later = record(loader)
                seen, outputs = seen + items, [*outputs, later]
        assert sorted(keys(itertools.chain(*seen))) == sorted(everything)
    assert outputs[:3] == outputs[3:]


def test_real_ranks_pad_and_drop_alike_and_notice_other_data(tmp_path):
    (tmp_path / "data").mkdir()
    write_shards(tmp_path / "data", [9, 14, 5])
    source = """
        import json, torch.distributed as dist
        dist.init_process_group("gloo")
        rank, result = dist.get_rank(), {"here": [], "process": []}
        shards = ap.files("data").read_tar().select("__key__").batch(2)
        names = ap.files("data").batch(1)
        for host, out in result.items():
            for pipe, uneven in [(shards, "pad"), (shards, "drop"), (names, "pad")]:
                with pipe.to_torch(host=host, uneven=uneven) as data:
                    out.append([(repr(x), data.is_padding, data.state_dict()) for x in data])
            try:
                list(ap.source(lambda: iter(range(rank, 9))).to_torch(host=host))
            except ap.RankError as error:
                out.append("its first" in str(error))
        with open(f"{rank}.json", "w") as file:
            json.dump(result, file)
        dist.barrier()
        dist.destroy_process_group()
    """
    ranks = run_ranks(tmp_path, source, 2)
    assert [each["process"] for each in ranks] == [each["here"] for each in ranks]
    assert any(padding for _, padding, _ in ranks[1]["process"][2])
    assert ranks[0]["process"][3] is True


def test_an_image_folder_that_was_listed_here_has_the_same_state(tmp_path):
    for name in ("cat/a.jpg", "dog/b.jpg"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).touch()
    pipe = ap.image_folder(tmp_path).select("label")
    with pipe.to_torch() as dataset, pipe.loader() as here:
        assert len(dataset) == len(here) == 2
        assert record(dataset)[1:] == record(here)[1:]


def test_a_downloads_bar_is_drawn_by_the_caller(server, tmp_path, capsys):
    pipe = ap.files(server.put("a", bytes(3000))).download(tmp_path, progress=True)
    assert len(list(pipe.loader(host="process"))) == 1
    assert "3.00k/3.00k" in capsys.readouterr().err


def test_the_callers_warning_filters_apply_to_each_sample_in_every_epoch():
    def warns(n):
        warnings.warn_explicit("too big", RuntimeWarning, "file", n, ["mine", "theirs"][n % 2])
        return n

    warnings.filterwarnings("error")
    warnings.filterwarnings("ignore", category=RuntimeWarning, module="theirs")
    with ap.source(range(4)).map(warns, on_error="skip").loader(host="process") as loader:
        assert [list(loader) for _ in range(2)] == [[1, 3]] * 2


def test_a_log_record_keeps_its_extras_and_a_malformed_one_ends_nothing(caplog):
    def logs(n):
        logging.getLogger("mine").warning("%d and %d", n)
        logging.getLogger("mine").warning("fine", extra={"shape": (1, 2)})
        return n

    assert list(ap.source([7]).map(logs).loader(host="process")) == [7]
    assert [(each.message, each.shape) for each in caplog.records] == [("fine", (1, 2))]
