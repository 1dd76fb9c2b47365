"""A loader as a torch `IterableDataset`."""

import os
import pickle
from collections.abc import Callable
from typing import Any, TypeVar

import cloudpickle
import torch
from torch.utils.data import IterableDataset, get_worker_info

from asyncpipe import arguments
from asyncpipe.adapters.device import Send, Transfer
from asyncpipe.engine.items import Origin, locate
from asyncpipe.engine.run import Run
from asyncpipe.engine.stage import Stage
from asyncpipe.errors import Error
from asyncpipe.loader import Loader
from asyncpipe.ops.prefetch import Prefetch

T_co = TypeVar("T_co", covariant=True)


class TorchDataset(Loader[T_co], IterableDataset[T_co]):
    """Made by `Pipeline.to_torch`. Loop over it directly: it needs no `DataLoader`."""

    def __init__(
        self,
        stage: Stage[T_co],
        *,
        device: str | int | torch.device | None,
        pin_memory: bool | Callable[[Any], Any] | None,
        prefetch: int,
        transform: Callable[[Any], Any] | None,
        shard: bool,
        **loader_options: Any,
    ) -> None:
        self._options = loader_options | {
            "device": device,
            "pin_memory": pin_memory,
            "prefetch": prefetch,
            "transform": transform,
            "shard": shard,
        }
        target = _checked_device(device)
        pin = _checked_pinning(pin_memory, target)
        if transform is not None:
            arguments.function("transform", transform)
        self._transfer = Transfer(target, pin) if target is not None or pin else None
        self._prefetch = arguments.integer("prefetch", prefetch, minimum=1)
        self._transform = transform
        self._shard = shard
        super().__init__(stage, **loader_options)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has the same position, and workers of its own."""
        parts = (self._stage, self._options, self._position, self._started, self._memo.expected)
        return _unpickle, (cloudpickle.dumps(parts),)

    def _make_plan(self) -> Prefetch[Any]:
        host = super()._make_plan()
        if self._transfer is None:
            return host
        send = Send(host, self._transfer, name="device")
        return Prefetch(send, self._prefetch, None, name="device")

    def _begin(self, blocking: bool) -> Run[T_co]:
        if get_worker_info() is not None:
            raise Error(
                "Each DataLoader worker would give the whole dataset, in the same order every "
                'epoch. Use num_workers=0; map(..., executor="process") brings its own workers.'
            )
        if self._shard and _world_size() > 1:
            raise Error(
                "asyncpipe does not divide data among ranks, so every rank would get all of it. "
                "Give each rank its own files, as in ap.files(urls[rank::world_size]), and pass "
                "shard=False."
            )
        if self._transfer is not None:
            self._transfer.bind()
        return super()._begin(blocking)

    def _receive(self, value: Any, origin: Origin) -> Any:
        if self._transfer is not None:
            value = self._transfer.receive(value)
        try:
            return value if self._transform is None else self._transform(value)
        except Exception as error:
            raise locate(error, "transform", origin, value) from error


def _checked_device(device: Any) -> torch.device | None:
    if device is None:
        return None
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


def _checked_pinning(pin: Any, device: torch.device | None) -> bool | Callable[[Any], Any]:
    if pin is None:
        return device is not None and device.type == "cuda"
    if not isinstance(pin, bool):
        arguments.function("pin_memory", pin)
    elif pin and not torch.cuda.is_available():
        raise ValueError("pin_memory=True needs a CUDA GPU, and torch finds none. Leave it out.")
    checked: bool | Callable[[Any], Any] = pin
    return checked


def _world_size() -> int:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_world_size()
    value = os.environ.get("WORLD_SIZE", "")
    return int(value) if value.isdigit() else 1


def _unpickle(data: bytes) -> TorchDataset[Any]:
    stage, options, position, started, expected = pickle.loads(data)
    dataset: TorchDataset[Any] = TorchDataset(stage, **options)
    dataset._position, dataset._started, dataset._memo.expected = position, started, expected
    return dataset
