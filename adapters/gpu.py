"""Uses CUDA without disturbing the trainer's forks, its graph captures or its cores."""

import ctypes
from typing import Any

import torch

_RELAXED = 2  # cudaStreamCaptureModeRelaxed
_NON_BLOCKING = 1  # cudaStreamNonBlocking
_copy_streams: dict[torch.device, Any] = {}


def count_without_driver() -> int | None:
    """How many GPUs there are, or None if only the driver can tell, as for MIG devices.

    A fork can't use CUDA once the driver is initialised. `torch.cuda.is_available()` does that,
    and so does `device_count()` where NVML has no answer.
    """
    if not torch.backends.cuda.is_built():  # type: ignore[no-untyped-call]
        return 0
    if _is_initialized():
        return torch.cuda.device_count()
    name = "_device_count_amdsmi" if torch.version.hip else "_device_count_nvml"
    if (count := int(getattr(torch.cuda, name, lambda: -1)())) >= 0:
        return count
    return None if torch.version.hip or _has_driver() else torch.cuda.device_count()


def current_index() -> int:
    """This thread's GPU. Asking torch would initialise CUDA, and until then it is GPU 0."""
    return torch.cuda.current_device() if _is_initialized() else 0


def current_accelerator_index() -> int:
    """The same for any kind of accelerator."""
    if torch.backends.cuda.is_built() and not _is_initialized():  # type: ignore[no-untyped-call]
        return 0
    return torch.accelerator.current_device_index()


def use_accelerator(index: int | None) -> None:
    """Sets this thread up to pin memory for that device."""
    torch.accelerator.set_device_index(index)
    if _is_initialized():
        ignore_graph_captures()


def ignore_graph_captures() -> None:
    """Lets this thread allocate and wait while another captures a CUDA graph.

    By default such a call fails, and ruins the capture too. Nothing that a loader's thread does
    belongs in the graph.
    """
    _call_runtime("ThreadExchangeStreamCaptureMode", ctypes.byref(ctypes.c_int(_RELAXED)))


def use_one_core() -> None:
    """Keeps this thread's copies, as into pinned memory, from taking the workers' cores.

    `torch.set_num_threads(1)` would also apply to every thread that the program starts later.
    """
    torch.get_num_threads()  # A thread's first call sets its count, which would undo ours.
    if (set_threads := _linked_function("omp_set_num_threads")) is not None:
        set_threads(1)


def copy_stream(gpu: torch.device) -> Any:
    """The stream that copies to `gpu`, which must be this thread's device.

    `torch.cuda.Stream()` hands out the same 32 streams in turn, so a graph could be captured on
    one of those. This one is never destroyed, since torch keeps memory for each stream.
    """
    if gpu not in _copy_streams:
        handle = ctypes.c_void_p()
        if _call_runtime("StreamCreateWithFlags", ctypes.byref(handle), _NON_BLOCKING):
            stream: Any = torch.cuda.ExternalStream(handle.value, gpu)  # type: ignore[no-untyped-call]
        else:  # torch captures on streams of the default priority, which is another pool.
            stream = torch.cuda.Stream(gpu, priority=-1)  # type: ignore[no-untyped-call]
        _copy_streams.setdefault(gpu, stream)
    return _copy_streams[gpu]


def _is_initialized() -> bool:
    return bool(torch.cuda.is_initialized())  # type: ignore[no-untyped-call]


def _has_driver() -> bool:
    try:
        ctypes.CDLL("libcuda.so.1")  # Loading it does not initialise it.
    except OSError:
        return False
    return True


def _call_runtime(name: str, *args: Any) -> bool:
    """Calls what torch has no binding for. False if this build hides its CUDA runtime."""
    name = ("hip" if torch.version.hip else "cuda") + name
    if (function := _linked_function(name)) is None:
        return False
    if code := function(*args):
        raise RuntimeError(f"{name} failed with CUDA error {code}")
    return True


def _linked_function(name: str) -> Any:
    """From the libraries that torch itself is linked to, and not from another copy of them."""
    return getattr(ctypes.CDLL(torch._C.__file__), name, None)
