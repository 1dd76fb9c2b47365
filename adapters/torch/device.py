"""Copies batches to a device ahead of the consumer."""

import copy
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from dataclasses import dataclass, fields, is_dataclass
from time import perf_counter
from typing import Any

import numpy as np
import torch

from asyncpipe import arguments
from asyncpipe.engine.concurrency.threads import Threads
from asyncpipe.engine.context import Context
from asyncpipe.engine.items import Cursor, Items, locate
from asyncpipe.engine.sizes import attributes_of
from asyncpipe.engine.stage import Probe
from asyncpipe.engine.traits import Flow, Traits
from asyncpipe.ops.order.prefetch import Prefetch

DEVICE = "device"  # The name of the stage.
Pinning = bool | Callable[[Any], Any]
_PLAIN = (str, bytes, int, float, complex, type(None), np.generic)


@dataclass(frozen=True)
class Sent:
    batch: Any
    copied: Any  # The CUDA event that marks the end of the copy, if there is one.


class DeviceTransfer:
    """`send` runs ahead on a thread of its own; `receive` runs on the consumer's."""

    def __init__(self, device: torch.device | None, pin: Pinning, prefetch: int) -> None:
        self.device = device
        self._prefetch = prefetch
        self._pin = pin
        self._gpu: torch.device | None = None
        self._side: Any = None  # The stream that copies.
        self._copies = device is not None and device.type == "cuda"
        self._latest: Any = None  # The event that marks the end of the latest copy.
        self._filled: dict[int, torch.Tensor] = {}  # What `pin` gave last, by address.

    @property
    def needs_gpu(self) -> bool:
        return self._copies or (bool(self._pin) and torch.cuda.is_available())

    def bind(self) -> None:
        """Choose the GPU. Call this on the consumer's thread, whose current device is meant."""
        if self._gpu is not None or not self.needs_gpu:
            return
        index = self.device.index if self.device and self._copies else None
        if index is None:  # current_device() would initialise CUDA, and block the event loop.
            started = torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
            index = torch.cuda.current_device() if started else 0
        self._gpu = torch.device("cuda", index)
        self.device = self._gpu if self._copies else self.device

    def extend(self, plan: Prefetch[Any]) -> Prefetch[Sent]:
        return Prefetch(Send(plan, self, name=DEVICE), self._prefetch, None, name=DEVICE)

    def send(self, batch: Any) -> Sent:
        if self._gpu is not None:
            torch.cuda.set_device(self._gpu)  # Or pinning would make a context on GPU 0.
        if callable(self._pin):
            if self._latest is not None:
                self._latest.synchronize()  # The function may reuse what is still being copied.
            pinned = arguments.plain_result("pin_memory", self._pin(batch))
            batch = pinned if self._copies else self._not_reused(batch, pinned)
        elif self._pin:
            # torch's allocator reuses pinned blocks, and only once their copies have finished.
            batch = _map_tensors(batch, "pin_memory", _pin)
        if self.device is None:
            return Sent(batch, None)
        if not self._copies:
            return Sent(_map_tensors(batch, "to", self._move), None)
        if self._side is None:  # One for all epochs: each stream has its own pool of memory.
            self._side = torch.cuda.Stream(self._gpu)  # type: ignore[no-untyped-call]
        with torch.cuda.stream(self._side):
            batch = _map_tensors(batch, "to", self._move)
        self._latest = self._side.record_event()
        return Sent(batch, self._latest)

    def receive(self, sent: Sent) -> Any:
        """Makes the current stream wait for the copy. The CPU does not wait."""
        if sent.copied is not None:
            stream = torch.cuda.current_stream(self._gpu)
            stream.wait_event(sent.copied)
            for tensor in _tensors_in(sent.batch, set()):
                for part in _dense_parts(tensor) if tensor.is_cuda else ():
                    part.record_stream(stream)  # Or the side stream could reuse it while in use.
        return sent.batch

    def _not_reused(self, batch: Any, pinned: Any) -> Any:
        given = {tensor.data_ptr() for tensor in _tensors_in(batch, set())}
        filled = {t.data_ptr(): t for t in _tensors_in(pinned, set()) if t.data_ptr() not in given}
        if any(address and address in self._filled for address in filled):
            raise ValueError(
                "pin_memory= has filled the buffer of a batch that is still in use. Only with a "
                "CUDA device= may it reuse one"
            )
        self._filled = filled  # Held, so that an allocator can't give out these addresses again.
        return pinned

    def _move(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return value.to(self.device, non_blocking=self._copies)
        moved = arguments.plain_result("to()", value.to(self.device))
        return value if moved is None else moved


def transfer_to(device: Any, pin: Pinning | None, prefetch: int) -> DeviceTransfer | None:
    """Checks these options of `to_torch`. None if they ask for neither a copy nor pinning."""
    target = None if device is None else _checked_device(device)
    if pin is None:
        pin = target is not None and target.type == "cuda"
    elif not isinstance(pin, bool):
        arguments.plain_function("pin_memory", pin)
    elif pin and not torch.cuda.is_available():
        raise ValueError("pin_memory=True needs a CUDA GPU, and torch finds none. Leave it out.")
    prefetch = arguments.integer("prefetch", prefetch, minimum=1)
    return DeviceTransfer(target, pin, prefetch) if target is not None or pin else None


def _checked_device(device: Any) -> torch.device:
    try:
        target = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    except RuntimeError as error:
        raise ValueError(f"device={device!r} is not a torch device: {error}") from None
    if target.type == "cuda":
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
        if (target.index or 0) >= count:
            raise ValueError(
                f"device={device!r} was asked for, but torch finds {count} CUDA GPUs. "
                "Leave device= out to stay on the CPU."
            )
    return target


def _pin(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        if not value.is_cpu:
            return value
        if value.layout is torch.strided and not value.is_nested and 0 in value.stride():
            value = value.contiguous()  # torch can't pin what `expand` gives.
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


def _map_tensors(batch: Any, method: str, apply: Callable[[Any], Any]) -> Any:
    """A copy of `batch`, with `apply` called on each tensor and each object that has `method`."""

    def visit(value: Any) -> Any:
        if isinstance(value, np.ndarray):
            if value.dtype.kind not in "biufc":
                return value
            value = torch.from_numpy(np.require(value, requirements=["C", "W"]))
        if hasattr(value, method):
            return apply(value)
        if isinstance(value, _PLAIN):
            return value
        if isinstance(value, Mapping):
            return _like(value, {key: visit(member) for key, member in value.items()})
        if isinstance(value, (list, tuple)):
            members = map(visit, value)
            return type(value)(*members) if hasattr(value, "_fields") else type(value)(members)
        if is_dataclass(value):
            record = copy.copy(value)
            for field in fields(value):
                object.__setattr__(record, field.name, visit(getattr(value, field.name)))
            return record
        if method == "to":
            raise TypeError(
                f"a {type(value).__name__} can't be moved to the device; give it a to() method, "
                "or take it out of the batch"
            )
        return value

    return visit(batch)


def _like(mapping: Mapping[Any, Any], members: dict[Any, Any]) -> Mapping[Any, Any]:
    if isinstance(mapping, MutableMapping):
        result = copy.copy(mapping)
        result.update(members)
        return result
    try:
        return type(mapping)(members)  # type: ignore[call-arg]
    except TypeError:
        return members


def _tensors_in(value: Any, seen: set[int]) -> Iterator[torch.Tensor]:
    """Every tensor that `value` holds, a custom batch class's attributes included."""
    if isinstance(value, (*_PLAIN, type)) or id(value) in seen:
        return
    seen.add(id(value))
    if isinstance(value, torch.Tensor):
        yield value
        return
    members = attributes_of(value)
    if isinstance(value, (Mapping, list, tuple)):
        members += value.values() if isinstance(value, Mapping) else value
    for member in members:
        yield from _tensors_in(member, seen)


def _dense_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """A sparse tensor has no `record_stream` of its own."""
    if tensor.layout is torch.sparse_coo:
        return tensor._indices(), tensor._values()
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return tensor.crow_indices(), tensor.col_indices(), tensor.values()
    if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        return tensor.ccol_indices(), tensor.row_indices(), tensor.values()
    return (tensor,)
