"""A loader as a torch `IterableDataset`."""

import json
import pickle
from collections.abc import Callable, Mapping
from concurrent.futures import Executor
from typing import Any, TypeVar

import cloudpickle
import torch
from torch.utils.data import IterableDataset, get_worker_info

from asyncpipe import arguments
from asyncpipe.adapters.torch.device import DEVICE, DeviceTransfer
from asyncpipe.adapters.torch.gated import starting_iterator
from asyncpipe.adapters.torch.lockstep import DividedLoader
from asyncpipe.adapters.torch.workers import spawning
from asyncpipe.adapters.trainers import (
    accelerate_saves_too_late,
    accelerates_wrapper,
    caller,
    lightnings_fetcher,
    refuse_lost_epoch,
)
from asyncpipe.distributed.ranks import Ranks, distributed
from asyncpipe.engine.dealing import ALONE, RankInfo
from asyncpipe.engine.items import Origin, locate
from asyncpipe.engine.mapping.vision_check import call_watched
from asyncpipe.engine.stage import Stage
from asyncpipe.errors import Error, RankError, StateError
from asyncpipe.ops.order.prefetch import Prefetch
from asyncpipe.runtime.run import Run

T_co = TypeVar("T_co", covariant=True)

_NO_WORKERS = "Loop over the dataset itself, or pass num_workers=0."
_READ_AHEAD = (
    "accelerate's DataLoader reads ahead, so a resume from its state would lose batches. Loop over "
    "the dataset itself, or take no state and resume with skip_first_batches()."
)


class TorchDataset(DividedLoader[T_co], IterableDataset[T_co]):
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
        uneven: str,
        group: Any,
        rank_timeout: float | None,
        rank: int | None = None,
        world_size: int | None = None,
        **loader_options: Any,
    ) -> None:
        self._options = loader_options | {
            "device": device,
            "pin_memory": pin_memory,
            "prefetch": prefetch,
            "transform": transform,
            "shard": shard,
            "uneven": uneven,
            "group": None,
            "rank_timeout": rank_timeout,
        }
        target = _checked_device(device)
        pin = _checked_pinning(pin_memory, target)
        if transform is not None:
            arguments.plain_function("transform", transform)
        self._transfer = DeviceTransfer(target, pin) if target is not None or pin else None
        self._prefetch = arguments.integer("prefetch", prefetch, minimum=1)
        self._transform = transform
        arguments.one_of("uneven", uneven, ("pad", "drop", "allow"))
        if rank_timeout is not None:
            rank_timeout = arguments.seconds("rank_timeout", rank_timeout)
        self._read_ahead = False
        ranks = Ranks.checked(rank, world_size, group)
        if not shard and (group is not None or rank or (world_size or 1) > 1):
            raise ValueError("With shard=False a rank gets all the data. Leave out the ranks.")
        ranks = ranks if shard else Ranks(0, 1)
        super().__init__(stage, ranks, uneven=uneven, timeout=rank_timeout, **loader_options)
        if self._transfer is not None:
            self._own_stages = [DEVICE]

    def set_epoch(self, epoch: int) -> None:
        self._refuse_to_lose_data()  # Here too, since only rank 0 may go on to loop.
        refuse_lost_epoch(arguments.integer("epoch", epoch, minimum=0))
        super().set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        # Its own stateful loader asks before it reads ahead.
        if self._read_ahead and self._run is not None and accelerates_wrapper() is None:
            raise StateError(_READ_AHEAD)
        return super().state_dict()

    def gather_state_dicts(self) -> list[dict[str, Any]]:
        """Every rank's state, for `load_state_dict` on any number of ranks. All must call it."""
        own = self.state_dict()
        if not self._options["shard"] and (self._ranks.found()[1] or 1) > 1:
            raise RankError("With shard=False each rank has to save its own state_dict().")
        if own["world_size"] == 1:
            return [own]
        if not (dist := distributed()):
            raise RankError("To gather states, call torch.distributed.init_process_group() first.")
        states: list[Any] = [None] * dist.get_world_size(self._ranks.group)
        dist.all_gather_object(states, own, self._ranks.group)
        # Processes that were given one `rank=` have the same state.
        return [state for _, state in sorted({state["rank"]: state for state in states}.items())]

    def checkpointable(self) -> "AllRanks":
        """What to give `torch.distributed.checkpoint`, so that it loads on any number of ranks."""
        return AllRanks(self)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has the same position, and workers of its own."""
        names = "_position", "_started", "_loaded", "_fixed_rank", "_elsewhere", "_name"
        kept = {name: getattr(self, name) for name in (*names, "_made_in_worker")}
        if spawning():
            self._refuse_to_lose_data()
        # A process that is started to train in finds its own rank, and one to load in has ours.
        iterator = starting_iterator() if spawning() else None
        if loads := iterator is not None:
            self._before_workers_start(iterator)
            kept["_workers_evaluate"] = self._workers_evaluate
        own = loads or self._ranks.group is not None
        kept["_ranks"] = self._ranks.for_worker(self._name) if own else self._ranks
        expected = self._memo.commits | self._memo.expected
        data = cloudpickle.dumps((self._stage, self._options, kept, expected))
        return _unpickle, (data, self._board, self._workers_report) if loads else (data,)

    def _plan_pass(self, rank_info: RankInfo) -> Prefetch[Any]:
        plan = super()._plan_pass(rank_info)
        return plan if self._transfer is None else self._transfer.after(plan, self._prefetch)

    def _begin(self, blocking: bool) -> Run[T_co]:
        self._refuse_to_lose_data()
        self._read_ahead = get_worker_info() is None and accelerates_wrapper() is not None
        if self._transfer is not None:
            self._transfer.bind()
            if isinstance(self._transform, torch.nn.Module) and self._transfer.device is not None:
                self._transform.to(self._transfer.device)
        return super()._begin(blocking)

    def _enter_worker(self) -> None:
        pools = any(isinstance(getattr(s, "executor", 0), Executor) for s in self._stage.chain())
        if pools or (self._transfer is not None and self._transfer.needs_gpu):
            what = "a pool that was made outside it" if pools else "device= or pin_memory="
            raise Error(f"A DataLoader's worker can't use {what}. {_NO_WORKERS}")
        stateful = caller("torchdata.", "StatefulDataLoader") is not None
        if (
            stateful
            and lightnings_fetcher() is not None
            and self._length(self._rank_info()) is None
        ):
            raise StateError(
                f"Lightning reads a batch ahead, which a resume would lose. {_NO_WORKERS}"
            )
        self._refuse_to_lose_data()
        self._ranks, self._channel = self._ranks.for_worker(self._name), None

    def _refuse_to_lose_data(self) -> None:
        if accelerates_wrapper() is not None and self._rank_info() != ALONE:
            raise RankError(
                "accelerate divides an IterableDataset among ranks by itself, so most of the data "
                "would be lost. Pass shard=False to to_torch(). Or have each rank read only its "
                "share: loop over the dataset without prepare(), or use "
                "asyncpipe.adapters.huggingface.Trainer."
            )
        timed = next((stage for stage in self._stage.chain() if stage.timed), None)
        if timed is not None and caller("accelerate.", "IterableDatasetShard") is not None:
            raise RankError(
                f"Each rank keeps a part of the order that it sees, but that of '{timed.name}' "
                "depends on timing. Leave out ordered=False and max_wait=."
            )
        if accelerate_saves_too_late():
            raise StateError(_READ_AHEAD)

    def _receive(self, value: Any, origin: Origin) -> Any:
        if self._transfer is not None:
            value = self._transfer.receive(value)
        try:
            if self._transform is None:
                return value
            return arguments.plain_result("transform", call_watched(self._transform, value))
        except Exception as error:
            raise locate(error, "transform", origin, value) from error


class AllRanks:
    """Its state is one text, since a checkpoint is loaded by the keys that the new job has."""

    def __init__(self, dataset: TorchDataset[Any]) -> None:
        self._dataset = dataset

    def state_dict(self) -> dict[str, Any]:
        return {"states": json.dumps(self._dataset.gather_state_dicts())}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self._dataset.load_state_dict(json.loads(state_dict["states"]))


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
        arguments.plain_function("pin_memory", pin)
    elif pin and not torch.cuda.is_available():
        raise ValueError("pin_memory=True needs a CUDA GPU, and torch finds none. Leave it out.")
    checked: bool | Callable[[Any], Any] = pin
    return checked


def _unpickle(data: bytes, board: Any = None, report: Any = None) -> TorchDataset[Any]:
    stage, options, kept, expected = pickle.loads(data)
    dataset: TorchDataset[Any] = TorchDataset(stage, **options)
    vars(dataset).update(kept, _board=board or dataset._board, _workers_report=report)
    dataset._memo.expected = expected
    return dataset
