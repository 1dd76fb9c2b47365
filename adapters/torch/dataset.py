"""What `to_torch()` returns: a torch `IterableDataset` with a loader's members."""

import json
import pickle
import sys
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.context import get_spawning_popen
from typing import Any, Protocol, TypeVar

import cloudpickle
import torch
from torch.utils.data import IterableDataset

from asyncpipe import arguments
from asyncpipe.adapters.accelerate import AccelerateAdapter
from asyncpipe.adapters.lightning.dataset import LightningAdapter
from asyncpipe.adapters.lightning.progress import join_fit
from asyncpipe.adapters.torch.batches import with_tensors
from asyncpipe.adapters.torch.device import DEVICE, DeviceTransfer, transfer_to
from asyncpipe.adapters.torch.lockstep import Lockstep, starting_iterator
from asyncpipe.adapters.torch.steps import StepOrigins
from asyncpipe.adapters.torch.workers import WorkerCopies
from asyncpipe.checkpoint.changes import checked_words
from asyncpipe.distributed.ranks import Ranks
from asyncpipe.engine.items import Origin, locate
from asyncpipe.engine.local_ranks import distributed
from asyncpipe.engine.mapping.vision_check import call_watched
from asyncpipe.engine.origins import Origins, labelled
from asyncpipe.engine.stage import Stage
from asyncpipe.errors import Error, RankError, StateError
from asyncpipe.ops.batch.collate import Collate
from asyncpipe.ops.order.prefetch import Prefetch
from asyncpipe.runtime.epochs import EpochTracker, StateDicts
from asyncpipe.runtime.iterator import PassHooks
from asyncpipe.runtime.loader import Loader
from asyncpipe.runtime.runner import Runner

T_co = TypeVar("T_co", covariant=True)


class LastStep(Protocol):
    """Another library's work on each batch, as DALI's, just before the copy to the device."""

    @property
    def name(self) -> str: ...

    def extend(
        self, plan: Prefetch[Any], device: torch.device | None, ahead: int
    ) -> Prefetch[Any]: ...


class TorchDataset(Loader[T_co], IterableDataset[T_co]):
    """Made by `Pipeline.to_torch`. Loop over it directly: it needs no `DataLoader`."""

    # Like any `Loader` it contains a `Runner`. It adds to that one's passes only by `PassHooks`.
    def __init__(self, stage: Stage[T_co], **options: Any) -> None:
        # For a copy, which is sent its ranks separately.
        self._options = options | {"group": None, "rank": None, "world_size": None}
        self._set_up(stage, **options)

    def _set_up(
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
        last_step: LastStep | None = None,
        **loader_options: Any,
    ) -> None:
        transfer = transfer_to(device, pin_memory, prefetch)
        if transform is not None:
            arguments.plain_function("transform", transform)
        arguments.one_of("uneven", uneven, ("pad", "drop", "allow"))
        if rank_timeout is not None:
            rank_timeout = arguments.seconds("rank_timeout", rank_timeout)
        ranks = Ranks.checked(rank, world_size, group)
        if not shard and (group is not None or rank or (world_size or 1) > 1):
            raise ValueError("With shard=False a rank gets all the data. Leave out the ranks.")
        runner = Runner(stage, ranks if shard else Ranks(0, 1), uneven=uneven, **loader_options)
        super().__init__(runner)
        added = ([last_step.name] if last_step else []) + ([DEVICE] if transfer else [])
        runner.added_stages = added or runner.added_stages
        self._epochs = runner.epochs
        self._copies = copies = WorkerCopies(runner.epochs)
        self._lightning = lightning = LightningAdapter(runner)
        self._accelerate = accelerate = AccelerateAdapter(runner)
        self._steps = steps = StepOrigins(self, copies, lightning, accelerate)
        self._lockstep = lockstep = Lockstep(self, runner, copies, lightning, steps, rank_timeout)
        converts = _gives_columns(stage) and (transfer is None or transfer.device is None)
        self._hooks = _DatasetHooks(
            copies,
            lockstep,
            lightning,
            accelerate,
            steps,
            transfer,
            transform,
            converts,
            last_step,
            prefetch,
        )

    @property
    def epoch(self) -> int:
        self._copies.catch_up()
        return super().epoch

    @property
    def origins(self) -> Origins:
        """As a loader's. Under a `DataLoader` or a trainer, they are those of the step's batch."""
        return labelled(self._steps.origins(), self._runner.labels)

    @property
    def is_padding(self) -> bool:
        """Whether the batch in hand is a repeat, given only to keep this rank in step."""
        asker = sys._getframe(1)
        if (padding := self._lockstep.is_padding((id(asker.f_code), asker.f_lasti))) is not None:
            return padding
        return (self._lightning.position_of_step() or self._epochs.position).is_padding

    def set_epoch(self, epoch: int) -> None:
        self._accelerate.before_set_epoch(arguments.integer("epoch", epoch, minimum=0))
        self._copies.catch_up()
        super().set_epoch(epoch)
        self._copies.publish_if_moved()

    def state_dict(self) -> dict[str, Any]:
        self._accelerate.before_state_dict()
        if self._copies.worker:  # Only the first worker has data.
            return {}
        self._copies.catch_up()
        if self._copies.ran_elsewhere:
            raise StateError(
                "A DataLoader's worker has the position. Use torchdata's StatefulDataLoader, or "
                "num_workers=0. Between epochs, call set_epoch(dataset.epoch) first."
            )
        return self._epochs.state_dict(self._lightning.position_to_save(), self._lockstep.is_kept())

    def load_state_dict(self, state_dict: StateDicts, *, allow: Iterable[str] = ()) -> None:
        join_fit(self)
        if not self._copies.worker:
            super().load_state_dict(state_dict, allow=allow)
            self._lockstep.after_load()
            # A worker loads a state for the loop that it is about to begin.
            self._copies.publish(started=self._copies.worker is not None)

    def gather_state_dicts(self) -> list[dict[str, Any]]:
        """Every rank's state, for `load_state_dict` on any number of ranks. All must call it."""
        own, ranks = self.state_dict(), self._epochs.ranks
        if not self._options["shard"] and (ranks.found()[1] or 1) > 1:
            raise RankError("With shard=False each rank has to save its own state_dict().")
        if own["world_size"] == 1:
            return [own]
        if not (dist := distributed()):
            raise RankError("To gather states, call torch.distributed.init_process_group() first.")
        states: list[Any] = [None] * dist.get_world_size(ranks.group)
        dist.all_gather_object(states, own, ranks.group)
        # Processes that were given the same `rank=` have the same state.
        return [state for _, state in sorted({state["rank"]: state for state in states}.items())]

    def checkpointable(self, *, allow: Iterable[str] = ()) -> "AllRanks":
        """What to give `torch.distributed.checkpoint`, so that it loads on any number of ranks.

        `allow` is as in `load_state_dict`.
        """
        return AllRanks(self, checked_words(allow))

    def __len__(self) -> int:
        join_fit(self)  # If a DataLoader's worker runs the pass, a trainer calls only this.
        return super().__len__()

    def __iter__(self) -> Any:
        join_fit(self)
        if self._copies.worker:
            return iter(())
        if self._copies.worker is not None:
            if self._copies.enter_worker():
                self._prepare_worker()
            with suppress(StateError):  # Here it would end the worker. The first item raises it.
                self._copies.catch_up()
            # Already now, since StatefulDataLoader takes a state before the first item.
            self._epochs.leave_started_epoch()
        return self._lockstep.new_pass(self._hooks, in_dataloader=True)

    def __aiter__(self) -> Any:
        return self._lockstep.new_pass(self._hooks, in_dataloader=False)

    def __getstate__(self) -> tuple[Any, ...]:
        """A copy has the same position, and workers of its own."""
        lockstep, ranks, iterator = self._lockstep, self._epochs.ranks, None
        if get_spawning_popen() is not None:  # This is for a process that is being started.
            self._accelerate.check()
            self._copies.before_new_process()
            iterator = starting_iterator()
        if for_worker := iterator is not None:
            lockstep.before_workers_start(iterator)
        # A DataLoader's worker runs as this rank. Any other process finds its own, if it can.
        if for_worker or ranks.group is not None:
            ranks = ranks.for_worker(self._copies.name)
        data = cloudpickle.dumps((self._runner.stage, self._options, ranks, self._epochs.export()))
        gating = lockstep.workers_report, lockstep.workers_evaluate
        return data, self._copies.export(for_worker), gating if for_worker else (None, False)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        data, copies, gating = state
        stage, options, ranks, epochs = pickle.loads(data)
        TorchDataset.__init__(self, stage, **options)
        self._epochs.ranks = ranks
        self._epochs.restore(epochs)
        self._copies.restore(copies)
        self._lockstep.workers_report, self._lockstep.workers_evaluate = gating

    def _prepare_worker(self) -> None:
        stages, transfer = self._runner.stage.chain(), self._hooks.transfer
        pools = any(isinstance(getattr(each, "executor", None), Executor) for each in stages)
        pools = pools or not self._runner.host.kind.same_machine
        if pools or (transfer is not None and transfer.needs_gpu):
            what = "a pool or cluster from outside it" if pools else "device= or pin_memory="
            raise Error(
                f"A DataLoader's worker can't use {what}. Loop over the dataset itself, or pass "
                "num_workers=0."
            )
        self._lightning.before_worker()
        self._accelerate.check()
        # The parent's connection to the other ranks can't be shared.
        self._epochs.ranks = self._epochs.ranks.for_worker(self._copies.name)
        self._lockstep.channel = None


def _gives_columns(stage: Stage[Any]) -> bool:
    """Whether its items come from a reader of columns, with no `collate` to say what they are."""
    if isinstance(stage, Collate):
        return False
    return stage.traits.gives_columns or any(map(_gives_columns, stage.inputs))


@dataclass
class _DatasetHooks(PassHooks):
    copies: WorkerCopies
    lockstep: Lockstep
    lightning: LightningAdapter
    accelerate: AccelerateAdapter
    steps: StepOrigins
    transfer: DeviceTransfer | None
    transform: Callable[[Any], Any] | None
    converts: bool  # Columns become tensors only here, so that a host needs no torch.
    last_step: LastStep | None
    prefetch: int

    def before_start(self) -> None:
        self.accelerate.before_pass()
        if self.transfer is not None:
            self.transfer.bind()
            if isinstance(self.transform, torch.nn.Module) and self.transfer.device is not None:
                self.transform.to(self.transfer.device)
        self.copies.catch_up()
        self.lightning.before_pass()

    def extend(self, plan: Prefetch[Any]) -> Prefetch[Any]:
        self.copies.publish(started=True)
        self.steps.begin_pass()
        if self.copies.worker is None:
            self.lightning.watch_pass()
        plan = self.lockstep.extend(plan)
        if self.transfer is None:
            return self.last_step.extend(plan, None, self.prefetch) if self.last_step else plan
        if self.last_step is not None:
            plan = self.last_step.extend(plan, self.transfer.device, 1)
        return self.transfer.extend(plan)

    def receive(self, value: Any, origin: Origin) -> Any:
        same_fetch = self.lightning.before_item()
        if self.transfer is not None:
            value = self.transfer.receive(value)
        if self.converts:
            value = with_tensors(value)
        if self.transform is not None:
            try:
                value = arguments.plain_result("transform", call_watched(self.transform, value))
            except Exception as error:
                raise locate(error, "transform", origin, value) from error
        self.steps.add(origin, same_fetch)
        return value

    def at_end(self, epochs: EpochTracker) -> None:
        self.lockstep.unfinished = None
        self.steps.end_pass()
        # A worker stays put. StatefulDataLoader would resume its next epoch as the rest of this.
        if self.copies.worker is None:
            epochs.finish_epoch()
            self.lightning.after_epoch()
            self.copies.publish_if_moved()


class AllRanks:
    """Its state is one string, since a checkpoint is loaded by the keys that the new job has."""

    def __init__(self, dataset: TorchDataset[Any], allow: frozenset[str]) -> None:
        self._dataset, self._allow = dataset, allow

    def state_dict(self) -> dict[str, Any]:
        return {"states": json.dumps(self._dataset.gather_state_dicts())}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self._dataset.load_state_dict(json.loads(state_dict["states"]), allow=self._allow)
