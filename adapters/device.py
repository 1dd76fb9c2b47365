"""Copies batches to a device ahead of the consumer."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from asyncpipe.adapters.containers import map_tensors, tensors_in
from asyncpipe.engine.context import Context
from asyncpipe.engine.items import Cursor, Items, locate
from asyncpipe.engine.stage import Operator
from asyncpipe.engine.threads import Threads


@dataclass(frozen=True)
class Sent:
    batch: Any
    copied: Any  # The CUDA event that marks the end of the copy, if there is one.


class Transfer:
    """`send` runs ahead on a thread of its own; `receive` runs on the consumer's."""

    def __init__(self, device: torch.device | None, pin: bool | Callable[[Any], Any]) -> None:
        self._device = device
        self._pin = pin
        self._gpu: torch.device | None = None
        self._stream: Any = None

    def bind(self) -> None:
        """Settle which GPU is meant. The current device is per thread, so the consumer asks."""
        on_gpu = self._device is not None and self._device.type == "cuda"
        if self._gpu is None and (on_gpu or (self._pin and torch.cuda.is_available())):
            index = self._device.index if self._device is not None and on_gpu else None
            self._gpu = torch.device(
                "cuda", torch.cuda.current_device() if index is None else index
            )
            if on_gpu:
                self._device = self._gpu

    def send(self, batch: Any) -> Sent:
        if self._gpu is not None:
            torch.cuda.set_device(self._gpu)  # Or pinning would make a context on GPU 0.
        if callable(self._pin):
            batch = self._pin(batch)
        elif self._pin:
            # torch's allocator reuses pinned blocks, and only once their copies have finished.
            batch = map_tensors(batch, "pin_memory", _pin)
        if self._device is None:
            return Sent(batch, None)
        if self._device.type != "cuda":
            return Sent(map_tensors(batch, "to", self._move), None)
        if self._stream is None:  # One for all epochs: each stream has its own pool of memory.
            self._stream = torch.cuda.Stream(self._device)  # type: ignore[no-untyped-call]
        with torch.cuda.stream(self._stream):
            batch = map_tensors(batch, "to", self._move)
        return Sent(batch, self._stream.record_event())

    def receive(self, sent: Sent) -> Any:
        if sent.copied is not None:
            stream = torch.cuda.current_stream(self._device)
            stream.wait_event(sent.copied)
            for tensor in tensors_in(sent.batch, set()):
                if tensor.is_cuda:
                    tensor.record_stream(stream)  # Or the side stream could reuse it while in use.
        return sent.batch

    def _move(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return value.to(self._device, non_blocking=self._stream is not None)
        moved = value.to(self._device)
        return value if moved is None else moved


def _pin(value: Any) -> Any:
    if isinstance(value, torch.Tensor) and not value.is_cpu:
        return value
    pinned = value.pin_memory()
    return value if pinned is None else pinned


@dataclass(frozen=True, eq=False)
class Send(Operator[Sent]):
    """One batch at a time, so that the queue after it alone decides how many are on the device."""

    transfer: Transfer

    @property
    def signature(self) -> None:
        return None

    async def run(self, ctx: Context, cursor: Cursor) -> Items[Sent]:
        thread = ctx.resources.get("thread of the device", lambda: Threads(1))
        async with ctx.open(self.upstream, cursor) as items:
            async for batch, position, origin in items:
                try:
                    sent = await thread.run(self.transfer.send, batch)
                except Exception as error:
                    raise locate(error, self.name, origin, batch) from error
                yield sent, position, origin
