"""Worker processes, and the shared memory that their results come back in."""

import gc
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
import weakref

import numpy as np
import psutil
import pytest
from helpers import eventually, run_script

import asyncpipe as ap

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def in_workers(source, fn, **options):
    return ap.source(source).map(fn, executor="process", **{"concurrency": 2, **options})


def images(count, **options):
    return in_workers(range(count), lambda n: np.full((200, 200), n, np.int32), **options)


def segment_of(address):
    """The inode of the shared memory that holds `address`, or None."""
    with open("/proc/self/maps") as maps:
        for line in maps:
            start, end = (int(part, 16) for part in line.split()[0].split("-"))
            if start <= address < end and "memfd:asyncpipe" in line:
                return line.split()[4]
    return None


def test_a_script_needs_no_main_guard_and_keeps_its_classes(tmp_path):
    (tmp_path / "neighbour.py").write_text("def double(x):\n    return 2 * x\n")
    program = """
        from dataclasses import dataclass
        import neighbour
        print("script runs")
        UNIT = "old"

        @dataclass
        class Length:
            size: int

            def show(self):
                return f"{self.size} {UNIT}"

        class Bad(Exception):
            def __init__(self, size, why):
                super().__init__(f"{size} is {why}")

        def check(length):
            if length.size > 2:
                raise Bad(length.size, "too long")
            return length

        errors = []
        pipe = ap.source(range(3)).map(lambda n: Length(neighbour.double(n)), executor="process")
        got = list(pipe.map(check, executor="process", on_error=errors.append))
        UNIT = "new"
        print([length.show() for length in got], type(got[0]) is Length)
        print(type(errors[0].__cause__) is Bad, errors[0].__cause__, errors[0].item)
    """
    assert run_script(tmp_path, program).splitlines() == [
        "script runs",
        "['0 new', '2 new'] True",
        "True 4 is too long Length(size=4)",
    ]


def test_workers_live_across_epochs_and_get_the_function_once(workers):
    class Function:
        pickled = 0

        def __reduce__(self):
            Function.pickled += 1
            code = "lambda _, load=__import__('os').urandom(8): (__import__('os').getpid(), load)"
            return eval, (code,)

        def __call__(self, value):
            raise AssertionError

    with in_workers(range(200), Function()).loader() as loader:
        loads = {load for _ in range(3) for load in loader}
        assert {pid for pid, _ in loads} == {worker.pid for worker in workers()}
    assert (len(loads), Function.pickled) == (2, 3)  # Once an epoch, to see whether it has changed.


def test_workers_make_tensors_without_torch_and_with_one_math_thread():
    pipe = in_workers(range(4), lambda _: ("torch" in sys.modules, os.environ["OMP_NUM_THREADS"]))
    for has_torch, threads in pipe.batch(1).collate():
        assert (type(has_torch).__name__, has_torch.item(), threads) == ("Tensor", False, ("1",))


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", ["sparse_coo", "sparse_csr", "sparse_bsc"])
def test_a_sparse_tensor_from_a_worker_or_a_cache_is_freed(layout, tmp_path):
    import torch

    def sparse(n):
        blocks = {"blocksize": (2, 2)} if layout == "sparse_bsc" else {}
        return (torch.eye(4) * n).to_sparse(layout=getattr(torch, layout), **blocks)

    pipe = in_workers([1, 2], sparse, concurrency=1).cache(tmp_path)
    for _ in ("cold", "warm"):
        tensors = list(pipe)
        assert [(t.layout, t.to_dense().tolist()) for t in tensors] == [
            (sparse(n).layout, (torch.eye(4) * n).tolist()) for n in (1, 2)
        ]
        held = [weakref.ref(tensor) for tensor in tensors]
        del tensors
        gc.collect()
        assert [each() for each in held] == [None, None]


@pytest.mark.filterwarnings("ignore:Sparse")
def test_a_sparse_tensor_that_the_release_cached_is_freed(tmp_path):
    import torch

    class AsTorchPickles:
        def __reduce__(self):
            return torch.eye(2).to_sparse().__reduce_ex__(5)

    pipe = ap.source([0]).map(lambda _: AsTorchPickles()).cache(tmp_path, version=1)
    list(pipe)
    (tensor,) = pipe
    assert tensor.to_dense().tolist() == [[1, 0], [0, 1]]
    held = weakref.ref(tensor)
    del tensor
    gc.collect()
    assert held() is None


def test_map_batch_and_collate_are_one_task():
    """A lock can't be pickled, so it can pass between these stages only inside one worker."""
    pipe = in_workers(range(20), lambda n: (n, threading.Lock()))
    pipe = pipe.map(lambda pair: (*pair, os.getpid()), executor="process", concurrency=2)
    batches = list(pipe.batch(5).collate(lambda batch: {os.getpid(), *(s[2] for s in batch)}))
    assert [len(pids) for pids in batches] == [1] * 4


@linux_only
def test_batches_arrive_in_recycled_shared_memory():
    segments = []
    for step, batch in enumerate(images(800).batch(4).collate()):
        assert batch[:, -1, -1].tolist() == list(range(4 * step, 4 * step + 4))
        segments.append(segment_of(batch.data_ptr()))
    assert None not in segments
    assert len(set(segments)) <= 24


@linux_only
def test_large_arrays_and_tensors_are_shared_without_collate_too():
    def both(n):
        import torch

        return np.ones((300, 300))[::2], torch.ones(1000, 100_000 // 4, dtype=torch.bfloat16)[:2]

    ((array, tensor),) = in_workers([0], both)
    assert segment_of(array.ctypes.data) == segment_of(tensor.data_ptr()) is not None
    assert (array.sum(), tensor.float().sum(), str(tensor.dtype)) == (45e3, 5e4, "torch.bfloat16")


def test_kept_views_are_never_overwritten_and_outlive_the_loader():
    descriptors = psutil.Process().num_fds()
    with images(600).batch(2).collate().loader() as loader:
        views = [batch[1, 100:] for batch in loader]
        assert psutil.Process().num_fds() < descriptors + 20
    assert all((view == 2 * step + 1).all() for step, view in enumerate(views))
    views[0].zero_()
    assert (views[1] == 3).all()
    if sys.platform == "linux":
        assert 0 < len({segment_of(view.data_ptr()) for view in views} - {None}) <= 24


def test_results_of_growing_size():
    pipe = in_workers(range(12), lambda n: np.full(20_000 << (n % 8), n), concurrency=1)
    assert [(a.min(), a.max(), len(a)) for a in pipe] == [
        (n, n, 20_000 << (n % 8)) for n in range(12)
    ]


def test_shared_memory_without_memfd_as_on_macos():
    def image(n):
        from asyncpipe.bridge.transport import shared_memory

        shared_memory._memfd_create = None
        return np.full(100_000, n)

    assert [array[-1] for array in in_workers(range(30), image)] == list(range(30))


@pytest.mark.parametrize("fused", [False, True])
def test_a_killed_worker_is_replaced_and_nothing_is_lost(tmp_path, fused):
    def die_once(n):
        if n % 40 == 25 and not (marker := tmp_path / str(n)).exists():
            marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return n

    pipe = in_workers(range(100), die_once).batch(8)
    got = [int(n) for batch in (pipe.collate(to="numpy") if fused else pipe) for n in batch]
    assert (got, len(list(tmp_path.iterdir()))) == (list(range(100)), 2)


def test_workers_killed_between_epochs_are_replaced(workers):
    with in_workers([-1], abs, concurrency=4).loader() as loader:
        assert list(loader) == [1]
        eventually(lambda: len(workers()) == 4)
        for worker in workers():
            worker.kill()
        assert list(loader) == [1]


@pytest.mark.parametrize("fused", [False, True])
def test_a_sample_that_always_kills_is_named(fused):
    pipe = in_workers(range(40), lambda n: os._exit(3) if n == 21 else n, name="crash").batch(8)
    with pytest.raises(ap.WorkerError, match=r"'crash' failed on item 21: .*exited with status 3"):
        list(pipe.collate(to="numpy") if fused else pipe)


@pytest.mark.parametrize("first_policy", ["raise", "skip"])
def test_a_death_is_laid_at_the_stage_that_was_running(first_policy):
    pipe = in_workers(range(9), abs, on_error=first_policy)
    options = {"executor": "process", "concurrency": 2}
    pipe = pipe.map(lambda n: os._exit(3) if n == 5 else n, name="crash", **options)
    with pytest.raises(ap.WorkerError, match="'crash' failed on item 5"):
        list(pipe.map(abs, **options).batch(2).collate(to="numpy"))


def test_a_function_can_terminate_its_own_forks():
    def fork_and_terminate(_):
        context = multiprocessing.get_context("fork")
        started = context.Event()
        child = context.Process(target=lambda: started.set() or time.sleep(30))
        child.start()
        started.wait()
        child.terminate()
        child.join()
        return child.exitcode

    assert list(in_workers([0], fork_and_terminate)) == [-signal.SIGTERM]


def test_a_sample_that_always_kills_can_be_skipped():
    pipe = in_workers(range(40), lambda n: os._exit(3) if n == 21 else n, on_error="skip")
    assert list(pipe) == [n for n in range(40) if n != 21]


def test_workers_outlast_sigterm(workers):
    with in_workers(range(50), lambda _: os.getpid(), concurrency=1).loader() as loader:
        before = list(loader)
        workers()[0].terminate()
        assert list(loader) == before


def test_what_cannot_be_pickled_is_named():
    lock = threading.Lock()
    captures = in_workers([0], abs).map(lambda _: lock, executor="process", concurrency=2, name="f")
    cases = {
        "'f' failed: The function can't be pickled.*lock": captures,
        r"'collate' failed.*prefetch\(\) before": in_workers([0], abs)
        .batch(1)
        .collate(lambda _: lock),
        "item 1: The item can't be pickled.*lock": in_workers([0, lock], id),
        "(?s)item 1: The result can't be pickled.*Traceback.*lock": in_workers(
            [0, 1], lambda n: n and threading.Lock()
        ),
    }
    for message, pipe in cases.items():
        with pytest.raises(ap.WorkerError, match=message):
            list(pipe)


def test_an_exception_that_cannot_be_pickled_keeps_its_words_and_traceback():
    def fail(_):
        raise ValueError("held", threading.Lock())

    with pytest.raises(ap.StageError, match=r"ValueError.*held") as caught:
        list(in_workers([0], fail))
    assert "in fail" in caught.value.__cause__.__notes__[0]


def test_a_pool_that_cannot_start_is_an_error_even_when_skipping(monkeypatch):
    class Unloadable:
        def __reduce__(self):
            return __import__, ("no_such_module",)

        __call__ = __reduce__

    with pytest.raises(ap.WorkerError, match=r"(?s)could not load.*no_such_module"):
        list(in_workers([0], Unloadable(), on_error="skip"))
    monkeypatch.setattr(sys, "executable", "/usr/bin/false")
    with pytest.raises(ap.WorkerError, match="status 1 as it started"):
        list(in_workers([0], abs, on_error="skip"))


def test_default_workers_are_divided_among_local_ranks(monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4096")
    assert len(set(in_workers(range(50), lambda _: os.getpid(), concurrency=None))) == 1


def test_a_scripts_function_reaches_the_workers_of_a_spawned_child(tmp_path):
    source = """
        import multiprocessing

        def double(n):
            return 2 * n

        def main():
            print(list(ap.source(range(3)).map(double, executor="process")))

        if __name__ == "__main__":
            (child := multiprocessing.get_context("spawn").Process(target=main)).start()
            child.join()
    """
    assert run_script(tmp_path, source) == "[0, 2, 4]\n"


class SlowToSend(int):
    def __reduce__(self):
        time.sleep(0.02)
        return int, (int(self),)


def test_a_single_worker_is_given_the_items_in_order():
    seen = ap.per_worker(list)
    items = (n if n % 2 else SlowToSend(n) for n in range(12))
    pipe = in_workers(items, lambda n: seen().append(n) or seen().copy(), concurrency=1)
    assert list(pipe)[-1] == list(range(12))


def test_a_per_worker_value_in_a_released_caches_item_still_loads():
    released = b"casyncpipe.bridge.per_worker\n_Getter\n(cbuiltins\nlist\ntR."
    assert pickle.loads(released)() == []
