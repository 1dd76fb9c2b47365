"""torch's `DataLoader` arguments, run as a pipeline. docs/migration.md lists the differences."""

from __future__ import annotations

import warnings
from dataclasses import replace
from functools import partial, update_wrapper
from itertools import islice
from time import perf_counter
from typing import Any, TypeVar

import torch
from torch.utils import data
from torch.utils.data._utils.pin_memory import pin_memory

from asyncpipe import planner
from asyncpipe.adapters import trainers
from asyncpipe.adapters.dataloader.fetching import Fetch, Fetcher, Replica, Replicas, Setup
from asyncpipe.adapters.dataloader.sampling import Indices
from asyncpipe.adapters.device import DEVICE, Transfer
from asyncpipe.adapters.ranks import Ranks
from asyncpipe.engine.dealing import Place
from asyncpipe.engine.items import Origin, locate
from asyncpipe.engine.run import Run
from asyncpipe.engine.stage import OUTPUT, Stage
from asyncpipe.engine.steps import Failure, Step
from asyncpipe.loader import Loader
from asyncpipe.ops.batching import Batch
from asyncpipe.ops.iterables import IterableSource
from asyncpipe.ops.mapping import Map
from asyncpipe.ops.prefetch import Prefetch
from asyncpipe.state import Position, Saved

T_co = TypeVar("T_co", covariant=True)

_DATASET = "dataset"


class DataLoader(trainers.TrainersLoader[T_co], data.DataLoader[T_co]):  # type: ignore[misc]
    """torch's `DataLoader`, with `async for`, exact resume, recovery from crashes, and stats.

    As a subclass it has torch check the arguments, and trainers know how to give it a sampler.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        data.DataLoader.__init__(self, *args, **kwargs)
        if isinstance(self.dataset, data.IterDataPipe) and self.num_workers:
            raise TypeError("A DataPipe can't have workers here. Write it as an ap pipeline.")
        self._set_up()

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's epoch, for the sampler too."""
        super().set_epoch(epoch)
        for sampler in (
            self.sampler,
            self.batch_sampler,
            getattr(self.batch_sampler, "sampler", 0),
        ):
            if (tell := getattr(sampler, "set_epoch", None)) is not None:
                tell(epoch)

    def __len__(self) -> int:
        return data.DataLoader.__len__(self)

    def __getstate__(self) -> dict[str, Any]:
        """A copy has the same position, and workers of its own."""
        return {name: value for name, value in vars(self).items() if name not in self._not_copied}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._set_up()
        vars(self).update(state, _position=replace(state["_position"]))

    def _set_up(self) -> None:
        before = set(vars(self))
        self._seeded = self._in_place = False
        self._transfer: Transfer | None = None
        self._fetcher = self._before_fetch = None
        Loader.__init__(self, self._build(), Ranks(0, 1))
        self._not_copied = set(vars(self)) - before - {"_position", "_started", "_seeded"}

    def _build(self) -> Stage[Any]:
        """For each pass, since torch lets arguments be changed afterwards."""
        dataset, workers = self.dataset, self.num_workers
        setup = Setup(dataset, workers, self.worker_init_fn, self.collate_fn)
        renewed, timeout = not self.persistent_workers, self.timeout or None
        if not isinstance(dataset, data.IterableDataset):
            batched = self.batch_sampler is not None
            sampler = self.batch_sampler if batched else self.sampler
            indices = Indices(sampler, batched, dataset, self.generator, name="sampler")
            return Fetch(
                indices,
                Fetcher(setup, batched),
                executor="process" if workers else "thread",
                concurrency=workers or 1,
                ordered=getattr(self, "in_order", True) or not workers,
                timeout=timeout if workers else None,
                renewed=renewed,
                name=_DATASET,
                number=1,
            )
        if workers and not isinstance(dataset, Loader):
            replica = Replica(setup, self.batch_size, self.drop_last)
            return Replicas(replica, self.prefetch_factor or 1, timeout, renewed, name=_DATASET)
        # Through a function, or a dataset with a state of its own would be rewound each epoch.
        stage: Stage[Any] = IterableSource(partial(islice, dataset, None), False, name=_DATASET)
        if self.batch_size is not None:
            stage = Batch(stage, self.batch_size, self.drop_last, name="batch", number=1)
        return Map(stage, self.collate_fn, "thread", 1, name="collate", number=2)

    def _settle(self) -> Place:
        if not self._seeded and self._loaded is None:
            # As late as torch draws it, so that a manual_seed() after construction counts.
            drawn = torch.empty((), dtype=torch.int64).random_(generator=self.generator)
            self._position.seed, self._seeded = int(drawn), True
        return super()._settle()

    def _resume(self, loaded: Saved | list[Saved], place: Place) -> None:
        super()._resume(loaded, place)
        self._seeded = True

    def _begin(self, blocking: bool) -> Run[T_co]:
        self._stage = self._build()
        # As in torch, so that the dataset may use this thread's handles and generators.
        self._in_place = blocking and not self.num_workers and isinstance(self._stage, Fetch)
        if self.pin_memory and not torch.cuda.is_available():
            warnings.warn("pin_memory=True has no effect without a GPU.", stacklevel=4)
        elif self.pin_memory:
            self._transfer = self._transfer or Transfer(None, pin_memory)
            self._transfer.bind()
        return super()._begin(blocking)

    def _plan_pass(self, place: Place) -> Prefetch[Any]:
        if isinstance(self.dataset, Loader):
            self.dataset.set_epoch(self._position.epoch)
        if self._in_place:
            return planner.plan(self._stage.inputs[0])
        ahead = self.prefetch_factor or 2
        plan: Prefetch[Any] = Prefetch(self._stage, ahead, None, name=OUTPUT)
        self._own_stages = [OUTPUT if self._transfer is None else DEVICE]
        return plan if self._transfer is None else self._transfer.after(plan, ahead)

    def _receive(self, value: Any, origin: Origin) -> Any:
        if not self._in_place:
            return value if self._transfer is None else self._transfer.receive(value)
        assert isinstance(self._stage, Fetch)
        position: Position = self._position
        stats, started = self._memo.stats[_DATASET], perf_counter()
        step = Step(_DATASET, self._stage.number, self._stage.fn)
        batch = step.call((position.seed, position.epoch), value, origin)
        stats.busy_s += perf_counter() - started
        if type(batch) is Failure:
            raise locate(batch.error, _DATASET, batch.origin, batch.item)
        stats.items += 1
        return batch if self._transfer is None else pin_memory(batch)  # type: ignore[no-untyped-call]


# Lightning reads the names of the arguments, to make a copy with another sampler.
update_wrapper(DataLoader.__init__, data.DataLoader.__init__, assigned=())
