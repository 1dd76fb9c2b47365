"""Copies batches to a device ahead of the consumer."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import torch

from asyncpipe import arguments
from asyncpipe.adapters import gpu
from asyncpipe.adapters.torch import tensors
from asyncpipe.adapters.torch.batches import map_tensors, memory_of
from asyncpipe.engine.concurrency.threads import Threads
from asyncpipe.engine.context import Context
from asyncpipe.engine.items import Cursor, Items, locate
from asyncpipe.engine.stage import Probe
from asyncpipe.engine.traits import Flow, Traits
from asyncpipe.errors import Error
from asyncpipe.ops.batch.gather import handed_over
from asyncpipe.ops.order.prefetch import Prefetch

DEVICE = "device"  # The name of the stage.
Pinning = bool | Callable[[Any], Any]


@dataclass(frozen=True)
class Sent:
    batch: Any
    copied: Any = None  # The CUDA event that marks the end of the copy, if there is one.
    memory: Sequence[torch.Tensor] = ()  # What the batch holds on the GPU.


class DeviceTransfer:
    """`send` runs ahead on a thread of its own; `receive` runs on the consumer's."""

    def __init__(self, device: torch.device | None, pin: Pinning, prefetch: int) -> None:
        self.device = device
        self._prefetch = prefetch
        self._pin = pin
        self._gpu: torch.device | None = None
        self._prepared: threading.Thread | None = None  # The thread that is set up for `_gpu`.
        self._copies = device is not None and device.type == "cuda"
        self._latest: Any = None  # The event that marks the end of the latest copy.
        self._filled: dict[int, torch.Tensor] = {}  # What `pin` gave last, by address.

    @property
    def needs_gpu(self) -> bool:
        if self._copies or self._pin is True:
            return True
        return bool(self._pin) and gpu.count_without_driver() != 0

    def check_gpus(self, count: int) -> None:
        if self.device is not None and self._copies and (self.device.index or 0) >= count:
            raise ValueError(
                f"device={str(self.device)!r} was asked for, but torch finds {count} CUDA GPUs. "
                "Leave device= out to stay on the CPU."
            )
        if self._pin is True and not count:
            raise ValueError(
                "pin_memory=True needs a CUDA GPU, and torch finds none. Leave it out."
            )

    def bind(self) -> None:
        """Choose the GPU. Call this on the consumer's thread, whose current device is meant."""
        if self._gpu is not None or not self.needs_gpu:
            return
        self.check_gpus(count := torch.cuda.device_count())  # Now the driver may be asked.
        if count:
            index = self.device.index if self.device and self._copies else None
            self._gpu = torch.device("cuda", gpu.current_index() if index is None else index)
            self.device = self._gpu if self._copies else self.device

    def extend(self, plan: Prefetch[Any]) -> Prefetch[Sent]:
        return Prefetch(Send(plan, self, name=DEVICE), self._prefetch, None, name=DEVICE)

    def send(self, batch: Any) -> Sent:
        self._prepare_thread()
        batch = handed_over(batch)
        if callable(self._pin):
            if self._latest is not None:
                self._latest.synchronize()  # The function may reuse what is still being copied.
            pinned = arguments.plain_result("pin_memory", self._pin(batch))
            batch = pinned if self._copies else self._not_reused(batch, pinned)
        elif self._pin:
            # torch's allocator reuses pinned blocks, and only once their copies have finished.
            batch = map_tensors(batch, "pin_memory", _pin)
        if self.device is None:
            return Sent(batch)
        if not self._copies:
            return Sent(map_tensors(batch, "to", self._move))
        side = gpu.copy_stream(self.device)
        with torch.cuda.stream(side):
            batch = map_tensors(batch, "to", self._move)
        self._latest = side.record_event()
        return Sent(batch, self._latest, [part for part in memory_of(batch) if part.is_cuda])

    def receive(self, sent: Sent) -> Any:
        """Makes the current stream wait for the copy. The CPU does not wait."""
        if sent.copied is not None:
            if torch.cuda.is_current_stream_capturing():
                raise Error(
                    "A batch was asked for during a CUDA graph capture, but a replay can't load "
                    "one. Take it before the capture, and copy each batch into the graph's input."
                )
            stream = torch.cuda.current_stream(self._gpu)
            stream.wait_event(sent.copied)
            for part in sent.memory:
                part.record_stream(stream)  # Or the side stream could reuse it while in use.
        return sent.batch

    def _prepare_thread(self) -> None:
        if self._gpu is not None and self._prepared is not threading.current_thread():
            torch.cuda.set_device(self._gpu)  # Or pinning would make a context on GPU 0.
            gpu.ignore_graph_captures()
            gpu.use_one_core()
            self._prepared = threading.current_thread()

    def _not_reused(self, batch: Any, pinned: Any) -> Any:
        given = {part.data_ptr() for part in memory_of(batch)}
        filled = {t.data_ptr(): t for t in memory_of(pinned) if t.data_ptr() not in given}
        if any(address and address in self._filled for address in filled):
            raise ValueError(
                "pin_memory= has filled the buffer of a batch that is still in use. Only with a "
                "CUDA device= may it reuse one"
            )
        self._filled = filled  # Held, so that an allocator can't give out these addresses again.
        return pinned

    def _move(self, value: Any) -> Any:
        assert self.device is not None
        if isinstance(value, torch.Tensor):
            return tensors.moved(value, self.device, non_blocking=self._copies)
        moved = arguments.plain_result("to()", value.to(self.device))
        return value if moved is None else moved


def transfer_to(device: Any, pin: Pinning | None, prefetch: int) -> DeviceTransfer | None:
    """Checks these options of `to_torch`. None if they ask for neither a copy nor pinning."""
    target = None if device is None else parsed_device(device)
    if pin is None:
        pin = target is not None and target.type == "cuda"
    elif not isinstance(pin, bool):
        arguments.plain_function("pin_memory", pin)
    prefetch = arguments.integer("prefetch", prefetch, minimum=1)
    if target is None and not pin:
        return None
    transfer = DeviceTransfer(target, pin, prefetch)
    if transfer.needs_gpu and (count := gpu.count_without_driver()) is not None:
        transfer.check_gpus(count)
    return transfer


def parsed_device(device: Any) -> torch.device:
    try:
        return torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    except RuntimeError as error:
        raise ValueError(f"device={device!r} is not a torch device: {error}") from None


def _pin(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return tensors.pinned(value)
    pinned = arguments.plain_result("pin_memory()", value.pin_memory())
    return value if pinned is None else pinned


class Send(Probe[Sent]):
    """One batch at a time, so that the queue after it alone decides how many are on the device."""

    transfer: DeviceTransfer

    traits = Traits(Flow.ONE_TO_ONE)
    remedy = "which copies to the device: send smaller types, and convert them in transform="

    async def run(self, ctx: Context, cursor: Cursor) -> Items[Sent]:
        thread = ctx.resources.get("thread of the device", lambda: Threads(1))
        async for batch, position, origin in ctx.input(cursor):
            started = perf_counter()
            try:
                sent = await thread.run(self.transfer.send, batch)
            except Exception as error:
                raise locate(error, self.name, origin, batch) from error
            ctx.stats[self.name].busy_s += perf_counter() - started
            yield sent, position, origin
