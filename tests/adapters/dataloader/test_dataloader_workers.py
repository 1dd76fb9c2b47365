"""`ap.DataLoader`'s workers: what they share with the script, and how they end."""

import asyncio
import multiprocessing
import os
import signal
import subprocess
import sys
import textwrap
import threading
import time

import numpy as np
import psutil
import pytest
import torch
from helpers import plain, run_script, through_json
from torch.utils import data

import asyncpipe as ap

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*fork:DeprecationWarning", "ignore:This DataLoader will create"
)


class Calls(data.Dataset):
    def __init__(self, call, size=8):
        self.call, self.size = call, size

    def __len__(self):
        return self.size

    def __getitem__(self, n):
        return self.call(n)


def numbers(batches):
    return [int(n) for batch in batches for n in batch]


def test_persistent_workers_see_what_is_shared(tmp_path):
    mapped = np.memmap(tmp_path / "tokens", "i8", "w+", shape=1)
    with multiprocessing.Manager() as manager:
        value, proxy = multiprocessing.Value("i", 0), manager.Value("i", 0)
        tensor = torch.zeros(1).share_memory_()
        dataset = Calls(lambda _: (value.value, proxy.value, int(tensor), int(mapped[0])), 1)
        with ap.DataLoader(dataset, None, num_workers=1, persistent_workers=True) as loader:
            for epoch in range(3):
                value.value = proxy.value = tensor[0] = mapped[0] = epoch
                assert list(loader) == [[epoch] * 4]


def test_workers_have_the_scripts_settings():
    torch.set_default_dtype(torch.float64)
    try:
        (batch,) = ap.DataLoader(Calls(lambda _: torch.tensor(0.1), 1), num_workers=1)
    finally:
        torch.set_default_dtype(torch.float32)
    assert batch.dtype is torch.float64


@pytest.mark.slow
@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_other_start_methods_give_torchs_batches_and_outlive_a_crash(tmp_path, method):
    source = f"""
        import multiprocessing, os, random, threading, torch, asyncpipe as ap

        IMPORTED_BY = os.getpid()

        class Rows:
            def __init__(self, crashes):
                self.crashes = crashes
            __len__ = lambda self: 4
            def __getitem__(self, n):
                if n == 2 and self.crashes.value:
                    self.crashes.value = 0
                    os._exit(1)
                return n, random.random(), IMPORTED_BY != multiprocessing.parent_process().pid

        def run(kind, crashes):
            torch.manual_seed(0)
            dataset = Rows(multiprocessing.get_context({method!r}).RawValue("i", crashes))
            batches = list(kind(dataset, None, num_workers=1, multiprocessing_context={method!r}))
            assert not dataset.crashes.value
            return batches

        if __name__ == "__main__":
            ours = run(ap.DataLoader, 1)
            print(ours == run(torch.utils.data.DataLoader, 0), ours[0][2])
            # torch's loader leaves these to free its semaphores. If the exit cuts one off halfway,
            # the resource tracker writes to stderr.
            for thread in threading.enumerate():
                if thread.name == "QueueFeederThread":
                    thread.join()
    """
    assert run_script(tmp_path, source) == "True True\n"


@pytest.mark.slow
def test_workers_know_their_rank(tmp_path):
    source = f"""
        import os, torch, torch.distributed as dist, asyncpipe as ap

        class Share(torch.utils.data.IterableDataset):
            def __iter__(self):
                return iter(range(dist.get_rank(), 6, dist.get_world_size()))

        def run(rank):
            dist.init_process_group("gloo", "file://{tmp_path}/store", rank=rank, world_size=2)
            seen = [None, None]
            dist.all_gather_object(seen, list(ap.DataLoader(Share(), None, num_workers=1)))
            if rank == 0:
                print(seen, flush=True)
            dist.destroy_process_group()

        os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if os.uname().sysname == "Darwin" else "lo"
        torch.multiprocessing.start_processes(run, nprocs=2, start_method="fork")
    """
    assert run_script(tmp_path, source) == "[[0, 2, 4], [1, 3, 5]]\n"


class Tagged(torch.Tensor):
    pass


def odd_batch(_):
    images = torch.arange(2 * 3 * 80 * 80.0).reshape(2, 3, 80, 80)
    frozen = np.arange(5)
    frozen.flags.writeable = False
    return {
        "last": images.contiguous(memory_format=torch.channels_last),
        "slice": images[:, 1, ::2],
        "half": images.bfloat16(),
        "empty": torch.empty(0, 3),
        "sparse": torch.eye(3).to_sparse(),
        "leaf": torch.ones(2, requires_grad=True),
        "tagged": torch.ones(2).as_subclass(Tagged),
        "frozen": frozen,
        "text": ["é" * 999] * 2 + [str(n) * 99 for n in range(999)],
    }


@pytest.mark.filterwarnings("ignore:Sparse invariant")
def test_batches_of_any_form_arrive_as_in_torch():
    theirs, ours = (
        list(kind([0], num_workers=1, collate_fn=odd_batch))[0]  # noqa: RUF015
        for kind in (data.DataLoader, ap.DataLoader)
    )
    assert ours.pop("text") == theirs.pop("text")
    assert ours["frozen"].flags.writeable
    assert ours["last"].stride() == theirs["last"].stride()
    assert ours["leaf"].requires_grad
    for name, expected in theirs.items():
        assert type(ours[name]) is type(expected)
        torch.testing.assert_close(ours[name], expected, rtol=0, atol=0)


def test_batches_that_are_kept_stay_as_they_were_and_hold_no_descriptors():
    before = psutil.Process().num_fds()
    loader = ap.DataLoader(Calls(lambda n: torch.full((20_000,), n), 60), 2, num_workers=2)
    kept = [*loader, *loader]
    assert [batch.unique().tolist() for batch in kept] == [[n, n + 1] for n in range(0, 60, 2)] * 2
    assert psutil.Process().num_fds() <= before


def test_long_lists_of_indices_and_large_replies_do_not_block_each_other():
    batches = [list(range(n, n + 300_000)) for n in range(3)]
    loader = ap.DataLoader(range(10**6), batch_sampler=batches, num_workers=1, collate_fn=list)
    assert list(loader) == batches


def test_in_order_false_does_not_wait_for_a_slow_batch_and_resumes():
    def make():
        dataset = Calls(lambda n: n if n or release.wait(60) else -1)
        return ap.DataLoader(dataset, None, num_workers=2, in_order=False)

    release = multiprocessing.Event()
    with make() as loader, make() as resumed:
        batches = iter(loader)
        first = [next(batches) for _ in range(4)]
        resumed.load_state_dict(through_json(loader.state_dict()))
        release.set()
        assert first == [1, 3, 4, 5]
        assert sorted(batches) == sorted(resumed) == [0, 2, 6, 7]


@pytest.mark.parametrize("count", [0, 2])
def test_a_peek_or_a_loop_inside_a_loop_leaves_the_outer_one_its_state(count):
    with ap.DataLoader(range(12), 2, True, num_workers=count) as loader:
        batches = iter(loader)
        assert sorted(numbers([next(batches), next(batches)]) + numbers(loader)) != list(range(12))
        next(batches)
        next(iter(loader))
        unused = iter(loader)
        state, rest = loader.state_dict(), numbers(batches)
        unused.close()
        assert (len(rest), loader.epoch) == (6, 1)
        loader.load_state_dict(state)
        assert numbers(loader) == rest


def test_a_loop_that_was_overtaken_says_so():
    with ap.DataLoader(range(6), num_workers=1, persistent_workers=True) as loader:
        for overtake in (iter, lambda _: loader.load_state_dict(loader.state_dict())):
            batches = iter(loader)
            next(batches)
            overtake(loader)
            with pytest.raises(ap.Error, match="was ended by"):
                next(batches)


def test_persistent_workers_resume_after_a_loop_that_was_left_early():
    def make():
        dataset = Calls(lambda _: torch.rand(()), 20)
        return ap.DataLoader(dataset, None, num_workers=2, persistent_workers=True)

    with make() as loader, make() as resumed:
        next(iter(loader))
        loader.set_epoch(1)
        state, expected = loader.state_dict(), plain(list(loader))
        resumed.load_state_dict(state)
        assert plain(list(resumed)) == expected


def test_workers_end_with_their_loop_or_their_loader(workers):
    for _ in ap.DataLoader(range(9), num_workers=2):
        assert len(workers()) == 2
        break
    assert not workers()
    loader = ap.DataLoader(range(4), num_workers=2, persistent_workers=True)
    list(loader)
    assert len(workers()) == 2
    del loader
    assert not workers()


@pytest.mark.slow
def test_a_break_lets_a_worker_finish_its_sample_and_ends_one_that_is_stuck(tmp_path, workers):
    def load(n):
        if n == 1:
            begun.set()
            time.sleep(1.5)
            (tmp_path / "whole").touch()
        return time.sleep(3600) if n == 2 else n

    begun = multiprocessing.Event()
    for _ in ap.DataLoader(Calls(load), num_workers=2):
        assert begun.wait(60)
        break
    assert (tmp_path / "whole").exists()
    assert not workers()


class Interrupts:
    """A sampler, and a sample that is unpickled, where Ctrl-C comes once."""

    left = ()

    def __iter__(self):
        for n in range(12):
            yield self.strike(n, "sampler")

    @classmethod
    def strike(cls, n, place):
        if (n, place) in cls.left:
            cls.left.remove((n, place))
            raise KeyboardInterrupt
        return n


class Sample(int):
    def __reduce__(self):
        return Interrupts.strike, (int(self), "reply")


@pytest.mark.parametrize("options", [{}, {"num_workers": 2, "persistent_workers": True}])
def test_after_ctrl_c_the_state_and_the_loop_both_have_the_rest(options):
    def make():
        return ap.DataLoader(Calls(Sample), None, sampler=Interrupts(), **options)

    Interrupts.left, seen, states = {(6, "sampler"), (9, "reply")}, [], []
    with make() as loader:
        batches = iter(loader)
        while len(seen) < 12:
            try:
                seen.append(next(batches))
            except KeyboardInterrupt:
                states.append((len(seen), loader.state_dict()))
        assert (seen, list(batches), list(loader)) == (list(range(12)), [], seen)
    assert len(states) == 1 + bool(options)
    for step, state in states:
        with make() as loader:
            loader.load_state_dict(state)
            assert list(loader) == seen[step:]


@pytest.mark.slow
def test_workers_end_when_their_parent_is_killed():
    source = """
        import os, time, asyncpipe as ap
        def stall(_):
            os.write(1, b"%d\\n" % os.getpid())
            time.sleep(3600)
        list(ap.DataLoader(range(4), num_workers=2, collate_fn=stall))
    """
    command = [sys.executable, "-c", textwrap.dedent(source)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as parent:
        assert len({int(parent.stdout.readline()) for _ in range(2)}) == 2
        parent.kill()
        assert parent.stdout.read() == b""  # It ends once no process holds it.


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_to_the_whole_job_leaves_time_for_more_batches(workers, number):
    with ap.DataLoader(range(20), 2, num_workers=2) as loader:
        batches = iter(loader)
        first = [next(batches), next(batches)]
        for worker in workers():
            worker.send_signal(number)
        assert numbers([*first, *batches]) == list(range(20))


@pytest.mark.parametrize("count", [0, 2])
def test_a_cancelled_wait_loses_nothing_and_is_not_in_the_state(count):
    def make():
        dataset = Calls(lambda n: n if n != 2 or release.wait(60) else -1)
        return ap.DataLoader(dataset, None, num_workers=count)

    async def main():
        async with make() as loader:
            batches = aiter(loader)
            first = [await anext(batches), await anext(batches)]
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(anext(batches), 0.05)
            release.set()
            await asyncio.sleep(0.1)
            return loader.state_dict(), first + [batch async for batch in batches]

    release = multiprocessing.Event()
    state, batches = asyncio.run(main())
    assert batches == list(range(8))
    with make() as loader:
        loader.load_state_dict(state)
        assert list(loader) == list(range(2, 8))


@pytest.mark.parametrize("count", [0, 2])
def test_a_drain_ends_the_loop_and_the_state_has_the_rest(count):
    async def consume(loader, seen):
        async for batch in loader:
            seen.append(batch)
            begun.set()

    async def main(seen):
        async with ap.DataLoader(range(500), None, num_workers=count) as loader:
            task = asyncio.create_task(consume(loader, seen))
            await begun.wait()
            await loader.drain()
            state, drained = loader.state_dict(), len(seen)
            await task
            assert len(seen) == drained < 500
            loader.load_state_dict(state)
            await consume(loader, seen)
        return seen

    begun = asyncio.Event()
    assert asyncio.run(main([])) == list(range(500))


class Pinnable:
    def __init__(self, samples):
        self.samples, self.pinned_by = samples, None

    def pin_memory(self):
        self.pinned_by = os.getpid(), threading.current_thread() is threading.main_thread()
        return self


@pytest.mark.parametrize("count", [0, 1])
def test_with_workers_batches_are_pinned_on_a_thread_that_has_the_callers_device(
    count, monkeypatch
):
    devices = []
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: False)
    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: 3)
    monkeypatch.setattr(torch.accelerator, "set_device_index", devices.append)
    loader = ap.DataLoader(range(4), 2, num_workers=count, collate_fn=Pinnable, pin_memory=True)
    pinned_by = os.getpid(), not count
    assert [(b.samples, b.pinned_by) for b in loader] == [([0, 1], pinned_by), ([2, 3], pinned_by)]
    assert devices == [3] * count


@pytest.mark.parametrize(
    "drop",
    [
        lambda loader: setattr(loader, "_iterator", None),
        lambda loader: delattr(loader, "_iterator"),
        lambda loader: loader._iterator._shutdown_workers(),
    ],
)
def test_persistent_workers_end_in_the_ways_that_programs_end_torchs(drop, workers):
    with ap.DataLoader(range(4), None, num_workers=1, persistent_workers=True) as loader:
        assert list(loader) == [0, 1, 2, 3]
        assert len(workers()) == 1
        drop(loader)
        assert not workers()
        assert list(loader) == [0, 1, 2, 3]


def test_async_for_after_pyav_has_converted_a_frame(tmp_path):
    source = """
        import asyncio, av
        import asyncpipe as ap

        av.VideoFrame(640, 360, "yuv420p").reformat(320, 180, "rgb24", threads=2)

        async def main():
            loader = ap.DataLoader(range(4), 4, num_workers=1, timeout=30)
            return [batch.tolist() async for batch in loader]

        assert asyncio.run(main()) == [[0, 1, 2, 3]]
    """
    run_script(tmp_path, source)
