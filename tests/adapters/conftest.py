import contextlib
import ctypes
import threading
from types import SimpleNamespace

import pytest
import torch

from asyncpipe.adapters import gpu


@pytest.fixture
def cuda_runtime(monkeypatch):
    """The functions that torch's own libraries give to ctypes. It starts with OpenMP's alone."""
    load, runtime = ctypes.CDLL, SimpleNamespace()
    with contextlib.suppress(AttributeError):
        runtime.omp_set_num_threads = load(torch._C.__file__).omp_set_num_threads

    def fake_load(name, *args, **options):
        return runtime if name == torch._C.__file__ else load(name, *args, **options)

    monkeypatch.setattr(ctypes, "CDLL", fake_load)
    return runtime


@pytest.fixture
def cuda_calls(monkeypatch, cuda_runtime):
    """Stands in for two GPUs, and records `(thread, call, argument)`.

    To pin or move a tensor is to copy it on the CPU, so torch refuses the kinds that it would.
    """
    calls, streams, real_to = [], threading.local(), torch.Tensor.to

    def note(call, argument, result=None):
        calls.append((threading.current_thread(), call, argument))
        return result

    class Event:
        def synchronize(self):
            note("finish", self)

    class Stream:
        def record_event(self):
            return note("record", event := Event(), event)

        def wait_event(self, event):
            note("wait", event)

    @contextlib.contextmanager
    def use(stream):
        streams.current = stream
        yield
        del streams.current

    def is_plain(tensor):
        return not (tensor.is_nested or tensor.is_quantized) and tensor.layout is torch.strided

    def pin_memory(tensor):
        assert not tensor.is_quantized
        if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            raise NotImplementedError
        copy = tensor.clone()
        if is_plain(tensor):  # torch keeps the strides.
            with torch._C.DisableTorchFunctionSubclass():
                copy = tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor)
        return note("pin", torch.get_num_threads(), copy)

    def to(tensor, *args, **options):
        if not (args and isinstance(args[0], torch.device) and args[0].type == "cuda"):
            return real_to(tensor, *args, **options)
        assert not tensor.is_quantized or tensor.is_contiguous(), "it would stay on the CPU"
        how = args[0], options.get("non_blocking", False), hasattr(streams, "current")
        return note("copy", how, real_to(tensor, "cpu", copy=True))

    def record_stream(tensor, stream):
        assert (type(tensor), is_plain(tensor), stream) == (torch.Tensor, True, compute)
        note("hold", tensor.untyped_storage().data_ptr())

    def set_capture_mode(mode):
        return note("capture mode", ("global", "thread-local", "relaxed")[mode._obj.value], 0)

    def create_stream(handle, flags):
        handle._obj.value = 4096
        return note("new stream", ("own, blocking", "own, non-blocking")[flags], 0)

    compute = Stream()
    cuda_runtime.cudaThreadExchangeStreamCaptureMode = set_capture_mode
    cuda_runtime.cudaStreamCreateWithFlags = create_stream
    monkeypatch.setattr(gpu, "_copy_streams", {})
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    for name, fake in {
        "is_available": lambda: True,
        "is_initialized": lambda: True,
        "is_current_stream_capturing": lambda: False,
        "device_count": lambda: 2,
        "current_device": lambda: int(threading.current_thread() is threading.main_thread()),
        "set_device": lambda device: note("set device", device),
        "Stream": lambda device, priority: note("new stream", f"priority {priority}", Stream()),
        "ExternalStream": lambda handle, device: {4096: Stream()}[handle],
        "stream": use,
        "current_stream": lambda device: compute,
    }.items():
        monkeypatch.setattr(torch.cuda, name, fake)
    for name, fake in {
        "pin_memory": pin_memory,
        "to": to,
        "is_cuda": True,
        "record_stream": record_stream,
    }.items():
        monkeypatch.setattr(torch.Tensor, name, fake, raising=False)
    return calls
