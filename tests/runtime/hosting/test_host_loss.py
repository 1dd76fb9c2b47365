"""A host that is killed, signalled or orphaned."""

import os
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import psutil
import pytest
from helpers import eventually, has_ended, plain, record, run_script, script, write_shards

import asyncpipe as ap


@pytest.fixture
def host():
    before = set(psutil.Process().children())

    def host():
        (found,) = (
            each for each in set(psutil.Process().children()) - before if not has_ended(each)
        )
        return found

    return host


def augmented(sample):
    if sample["cls"] == b"3":
        raise ValueError("a bad one")
    return np.full(5_000, np.random.randint(1000) + int(sample["cls"]))


@pytest.mark.parametrize("options", [{}, {"head_start": True}, {"rank": 1, "world_size": 2}])
def test_a_killed_host_is_replaced_and_the_output_is_the_same(tmp_path, host, caplog, options):
    write_shards(tmp_path, [120, 160, 100, 120])
    pipe = (
        ap.files(tmp_path).shuffle().read_tar().map(augmented, executor="process", on_error="skip")
    )
    pipe = pipe.shuffle(10).batch(2).collate(to="numpy")
    with pipe.loader(**options) as loader:
        expected = [record(loader)[1:] for _ in range(2)]
    with pipe.loader(host="process", **options) as loader:
        items, states, dead = [], [loader.state_dict()], []
        for step, batch in enumerate(loader):
            items.append(batch)
            states.append(loader.state_dict())
            if step in (0, 50):  # Further apart than a host runs ahead.
                dead += [host(), *host().children(recursive=True)]
                host().kill()
                (tmp_path / f"{step}-later.tar").write_bytes(b"not part of this loader's epochs")
        assert (plain(items), states) == expected[0]
        host().kill()  # Between epochs.
        assert record(loader)[1:] == expected[1]
    assert caplog.text.count("The host was killed by SIGKILL") == 3
    eventually(lambda: all(map(has_ended, dead)), 5)


def test_a_new_host_refuses_data_that_has_changed(tmp_path, host):
    write_shards(tmp_path, [400])
    with ap.files(tmp_path).read_tar().batch(2).to_torch() as dataset:
        batches = iter(dataset)
        next(batches)
        write_shards(tmp_path, [500], size=50)
        host().kill()
        with pytest.raises(ap.Error, match="changed"):
            list(batches)


def test_losses_are_not_in_a_row_if_another_epoch_got_items_between_them(tmp_path, host):
    def when_allowed(n):
        while not (tmp_path / str(n)).exists():
            time.sleep(0.005)
        return n

    def kill_and_allow(n):
        (dead := host()).kill()
        eventually(lambda: has_ended(dead))
        (tmp_path / str(n)).touch()

    (tmp_path / "0").touch()
    pipe = ap.source(range(4)).map(when_allowed, executor="thread", concurrency=8)
    with pipe.loader(host="process", head_start=True) as loader:
        for n in loader:  # The next epoch begins at the first item, and gets none of its own.
            if n == 0:
                (tmp_path / "0").unlink()
                (tmp_path / "1").touch()
            elif n < 3:
                kill_and_allow(n + 1)
        later = threading.Timer(0.5, kill_and_allow, [0])
        later.start()
        assert list(loader) == [0, 1, 2, 3]
        later.join()


def test_a_function_that_always_kills_its_host_ends_the_pass():
    pipe = ap.source(range(9)).map(lambda n: os._exit(3) if n == 0 else n)
    with pytest.raises(
        ap.WorkerError, match=r'exited with status 3.*3 in a row.*executor="process"'
    ):
        list(pipe.loader(host="process"))


def test_a_pipeline_that_cannot_resume_says_so_when_its_host_is_lost(host):
    pipe = ap.source(range(10**6)).map(abs, executor="thread", ordered=False).shuffle(5)
    with pipe.loader(host="process") as loader:
        items = iter(loader)
        next(items)
        host().kill()
        with pytest.raises(ap.WorkerError, match=r"can't go on from there.*ordered=False"):
            list(items)


@pytest.mark.parametrize("buffered", [False, True])
def test_a_host_that_is_lost_in_a_drain_loses_no_sample_silently(host, buffered):
    pipe = ap.source(range(10**5)).shuffle(1000) if buffered else ap.source(range(10**5))
    with pipe.batch(4).to_torch() as dataset:
        batches = iter(dataset)
        seen = next(batches)
        state = dataset.state_dict()
        ap.run(dataset.drain())
        host().kill()
        if buffered:
            with pytest.raises(ap.WorkerError, match=r"during a drain.*saved before"):
                list(batches)
        else:
            seen += [n for batch in batches for n in batch]
            state = dataset.state_dict()
        dataset.load_state_dict(state)
        assert sorted(seen + [n for batch in dataset for n in batch]) == list(range(10**5))


def test_a_host_ignores_sigint_and_sigterm(host, caplog):
    with ap.source(range(900)).map(lambda n: os.getpid()).batch(3).loader(host="process") as loader:
        pids = set()
        for step, batch in enumerate(loader):
            pids.update(batch)
            if step < 2:
                host().send_signal([signal.SIGINT, signal.SIGTERM][step])
        assert (pids, caplog.text) == ({host().pid}, "")


def test_a_host_and_its_workers_are_gone_within_seconds_of_the_trainer(tmp_path):
    source = """
        import itertools, time
        def stuck(n):
            return sum(itertools.count()) if n > 300 else n  # It never lets go of the GIL.
        pipe = ap.source(range(999)).map(abs, executor="process").map(stuck)
        for n in pipe.loader(host="process"):
            print(n, flush=True)
    """
    with subprocess.Popen(script(tmp_path, source), stdout=subprocess.PIPE) as trainer:
        trainer.stdout.readline()
        family = psutil.Process(trainer.pid).children(recursive=True)
        trainer.kill()
    assert len(family) >= 3
    eventually(lambda: all(map(has_ended, family)), 5)


def test_dropping_a_loader_ends_its_host_and_leaves_no_descriptor(host):
    def use():
        loader = ap.source(range(99)).map(abs, executor="process").loader(host="process")
        next(iter(loader))
        return [host(), *host().children(recursive=True)]

    use()
    before, family = psutil.Process().num_fds(), use()
    eventually(lambda: all(map(has_ended, family)), 5)
    eventually(lambda: psutil.Process().num_fds() <= before)


def test_a_close_ends_a_host_whose_function_is_stuck(host):
    pipe = ap.source(range(9)).map(lambda n: time.sleep(600) if n else n, executor="thread")
    with pipe.loader(host="process") as loader:
        next(iter(loader))
        process = host()
    assert has_ended(process)


def test_a_script_that_ends_with_a_large_batch_in_hand_says_nothing(tmp_path):
    source = """
        import numpy as np
        pipe = ap.source(range(30)).map(lambda n: np.full(1 << 20, n), executor="process")
        for batch in pipe.batch(2).collate(to="numpy").loader(host="process"):
            pass
        print(batch[:, -1])
    """
    assert run_script(tmp_path, source) == "[28 29]\n"


def test_what_a_hosts_function_wrote_is_flushed_at_exit(tmp_path):
    source = """
        log = ap.per_worker(lambda: open("log", "w"))
        loader = ap.source(range(3)).map(lambda n: log().write(str(n))).loader(host="process")
        list(loader)
    """
    run_script(tmp_path, source)
    assert (tmp_path / "log").read_text() == "012"


@pytest.mark.parametrize("where", ["here", "process"])
def test_an_exit_handler_reads_on_from_a_pass_that_has_skipped(tmp_path, where):
    source = """
        import atexit, sys
        pipe = ap.source(range(900)).map(lambda n: 1 / (n != 1) and n, on_error=lambda _: None)
        items = iter(pipe.shuffle(4).loader(host=sys.argv[1]))
        got = [next(items) for _ in range(5)]
        atexit.register(lambda: print(sorted([*got, *items]) == [0, *range(2, 900)]))
    """
    assert run_script(tmp_path, source, where) == "True\n"


@pytest.mark.skipif(sys.platform != "linux", reason="it reads the affinity")
def test_a_host_starts_as_many_workers_as_its_caller_would(tmp_path, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "0")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(len(os.sched_getaffinity(0))))
    pipe = ap.source(range(200)).map(lambda _: os.getpid(), executor="process")
    assert len(set(pipe.loader(host="process"))) == 1
