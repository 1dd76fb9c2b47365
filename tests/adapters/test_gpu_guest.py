"""Loading leaves the trainer's forks, graph captures and threads alone. CUDA is a stand-in."""

import asyncio
import copy
import ctypes
import multiprocessing
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import asyncpipe as ap

BATCHES = ap.source(range(8)).batch(4).collate()
NO_ANSWER = -1  # From NVML.


@pytest.fixture
def machine(monkeypatch):
    """A function that sets up a machine, and returns the list of calls to its driver."""

    def machine(*, nvml, gpus):
        calls, load = [], ctypes.CDLL

        def fake_load(name, *args, **options):
            return object() if name == "libcuda.so.1" else load(name, *args, **options)

        def count():
            calls.append("count")
            return gpus

        monkeypatch.setattr(ctypes, "CDLL", fake_load)
        monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
        monkeypatch.setattr(torch._C, "_cuda_getDeviceCount", count, raising=False)
        for name, fake in {
            "_is_compiled": lambda: True,
            "_initialized": False,
            "_cached_device_count": None,
            "_device_count_nvml": lambda: nvml,
            "_lazy_init": lambda: calls.append("init"),
        }.items():
            monkeypatch.setattr(torch.cuda, name, fake)
        return calls

    return machine


@pytest.mark.parametrize("nvml", [2, NO_ANSWER])
@pytest.mark.parametrize(
    "build",
    [
        lambda: BATCHES.to_torch(device="cuda"),
        lambda: BATCHES.to_torch(device=1, transform=torch.nn.Identity()),
        lambda: BATCHES.to_torch(pin_memory=True),
        lambda: BATCHES.to_torch(pin_memory=torch.clone),
        lambda: ap.DataLoader(range(8), 4, shuffle=True, num_workers=1, pin_memory=True),
    ],
)
def test_nothing_before_the_first_loop_initialises_the_driver(machine, build, nvml):
    calls = machine(nvml=nvml, gpus=2)
    with build() as loader:
        loader.set_epoch(1)
        loader.load_state_dict(loader.state_dict())
        copies = pickle.loads(pickle.dumps(loader)), copy.deepcopy(loader)
        assert [len(each) for each in (loader, *copies)] == [2, 2, 2]
    assert calls == []


@pytest.mark.parametrize(("gpus", "options"), [(2, {"device": 2}), (0, {"pin_memory": True})])
class TestAGpuThatIsNotThere:
    def test_it_is_refused_at_once_if_nvml_knows(self, machine, gpus, options):
        calls = machine(nvml=gpus, gpus=gpus)
        with pytest.raises(ValueError, match="CUDA GPU"):
            BATCHES.to_torch(**options)
        assert calls == []

    def test_it_is_refused_by_each_loop_if_only_the_driver_knows(self, machine, gpus, options):
        machine(nvml=NO_ANSWER, gpus=gpus)
        dataset = BATCHES.to_torch(**options)
        for _ in range(2):
            with pytest.raises(ValueError, match="CUDA GPU"):
                list(dataset)


def test_a_pinning_function_runs_where_the_driver_finds_no_gpu(machine):
    calls = machine(nvml=NO_ANSWER, gpus=0)
    assert len(list(BATCHES.to_torch(pin_memory=torch.clone))) == 2
    assert "init" not in calls


def test_a_dataloader_starts_its_workers_before_it_initialises_cuda(cuda_calls, monkeypatch):
    before, workers_then = len(multiprocessing.active_children()), []

    def initialise(index=0):
        workers_then.append(len(multiprocessing.active_children()) - before)
        return index

    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_device_index", initialise)
    monkeypatch.setattr(torch.accelerator, "set_device_index", initialise)
    assert len(list(ap.DataLoader(range(8), 4, num_workers=1, pin_memory=True))) == 2
    assert workers_then == [1]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_dataloaders_thread_pins_for_the_callers_gpu_in_relaxed_mode(
    cuda_calls, monkeypatch, workers
):
    async def main():
        loader = ap.DataLoader(range(4), 4, num_workers=workers, pin_memory=True)
        return [batch.tolist() async for batch in loader]

    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_device_index", torch.cuda.current_device)
    monkeypatch.setattr(torch.accelerator, "set_device_index", torch.cuda.set_device)
    assert asyncio.run(main()) == [[0, 1, 2, 3]]
    threads, *calls = zip(*cuda_calls, strict=True)
    pin = "pin", 1 if workers else torch.get_num_threads()
    assert list(zip(*calls, strict=True)) == [("set device", 1), ("capture mode", "relaxed"), pin]
    assert len(set(threads) - {threading.main_thread()}) == len(set(threads)) == 1


def test_pinning_takes_one_core_and_leaves_other_threads_theirs(cuda_calls):
    def threads_of_a_new_thread():
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(torch.get_num_threads).result()

    before = threads_of_a_new_thread(), torch.get_num_threads()
    list(BATCHES.to_torch(pin_memory=True))
    assert [argument for _, call, argument in cuda_calls if call == "pin"] == [1, 1]
    assert (threads_of_a_new_thread(), torch.get_num_threads()) == before


def test_datasets_share_one_stream_for_each_gpu(cuda_calls):
    for device in (0, 1, 0, 1):
        list(BATCHES.to_torch(device=device))
    assert [call for _, call, _ in cuda_calls].count("new stream") == 2


def test_a_build_that_hides_its_runtime_gets_a_stream_from_the_other_pool(cuda_calls, cuda_runtime):
    vars(cuda_runtime).clear()
    assert len(list(BATCHES.to_torch(device="cuda"))) == 2
    assert [argument for _, call, argument in cuda_calls if call == "new stream"] == ["priority -1"]


def test_an_error_from_the_runtime_is_raised(cuda_calls, cuda_runtime):
    cuda_runtime.cudaStreamCreateWithFlags = lambda handle, flags: 2
    with pytest.raises(ap.StageError, match="cudaStreamCreateWithFlags failed with CUDA error 2"):
        list(BATCHES.to_torch(device="cuda"))


@pytest.mark.skipif(not torch.version.cuda, reason="needs a CUDA build of torch")
def test_torchs_libraries_have_the_functions_that_are_called():
    names = "cudaThreadExchangeStreamCaptureMode", "cudaStreamCreateWithFlags"
    assert [name for name in names if not hasattr(ctypes.CDLL(torch._C.__file__), name)] == []


def test_a_batch_is_refused_during_a_capture_and_not_counted(cuda_calls, monkeypatch):
    dataset = BATCHES.to_torch(device="cuda")
    batches = iter(dataset)
    next(batches)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with pytest.raises(ap.Error, match="during a CUDA graph capture"):
        next(batches)
    assert [call for _, call, _ in cuda_calls].count("wait") == 1
    assert dataset.state_dict()["delivered"] == 1
