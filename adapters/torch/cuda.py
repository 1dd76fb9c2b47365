"""The few calls to CUDA that moving batches takes."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

T = TypeVar("T")


class Gpu:
    """Made on the consumer's thread, since the current device is each thread's own."""

    def __init__(self, index: int | None) -> None:
        if index is None:  # current_device() would initialise CUDA, and block the event loop.
            started = torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
            index = torch.cuda.current_device() if started else 0
        self.device = torch.device("cuda", index)
        self._side: Any = None

    def adopt_thread(self) -> None:
        torch.cuda.set_device(self.device)  # Or pinning would make a context on GPU 0.

    def on_side_stream(self, copy: Callable[[], T]) -> tuple[T, Any]:
        """What `copy` gives, and the event that marks the end of its work."""
        if self._side is None:  # One for all epochs: each stream has its own pool of memory.
            self._side = torch.cuda.Stream(self.device)  # type: ignore[no-untyped-call]
        with torch.cuda.stream(self._side):
            result = copy()
        return result, self._side.record_event()

    def hand_over(self, copied: Any, tensors: list[torch.Tensor]) -> None:
        """Make the current stream wait for the copy. The CPU does not wait."""
        stream = torch.cuda.current_stream(self.device)
        stream.wait_event(copied)
        for tensor in tensors:
            for part in _dense_parts(tensor):
                part.record_stream(stream)  # Or the side stream could reuse it while in use.


def _dense_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """A sparse tensor has no `record_stream` of its own."""
    if tensor.layout is torch.sparse_coo:
        return tensor._indices(), tensor._values()
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return tensor.crow_indices(), tensor.col_indices(), tensor.values()
    if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        return tensor.ccol_indices(), tensor.row_indices(), tensor.values()
    return (tensor,)
