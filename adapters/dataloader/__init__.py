"""torch's `DataLoader` arguments, run as a pipeline. docs/migration.md lists the differences."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import update_wrapper
from time import perf_counter
from typing import Any, Generic, Self, TypeVar, cast

import torch
from torch.utils import data
from torch.utils.data._utils.pin_memory import pin_memory

from asyncpipe import arguments
from asyncpipe.adapters import trainers
from asyncpipe.adapters.dataloader.fetching import (
    ASYNC_DATASET,
    AsInTorch,
    Fetch,
    Fetcher,
    Replica,
    Replicas,
    Setup,
    in_lists,
)
from asyncpipe.adapters.dataloader.sampling import Indices, Samples, generator_of
from asyncpipe.adapters.device import DEVICE, Transfer
from asyncpipe.adapters.ranks import Ranks
from asyncpipe.engine.dealing import Place
from asyncpipe.engine.items import Origin, locate
from asyncpipe.engine.stage import OUTPUT, Stage
from asyncpipe.engine.steps import Failure, Step, is_async
from asyncpipe.loader import Loader
from asyncpipe.ops.mapping import Map
from asyncpipe.ops.prefetch import Prefetch
from asyncpipe.state import Position, Saved

T_co = TypeVar("T_co", covariant=True)

_DATASET = "dataset"


class DataLoader(trainers.TrainersLoader[T_co], data.DataLoader[T_co]):
    """torch's `DataLoader`, with `async for`, exact resume, recovery from crashes, and stats.

    As a subclass it has torch check the arguments, and trainers know how to give it a sampler.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        data.DataLoader.__init__(self, *args, **kwargs)
        if isinstance(self.dataset, data.IterDataPipe):
            raise TypeError("A DataPipe would not be sharded here. Write it as an ap pipeline.")
        for name in ("collate_fn", "worker_init_fn"):
            if getattr(self, name) is not None:
                arguments.plain_function(name, getattr(self, name))
        if is_async(getattr(self.dataset, "__getitem__", id)):
            raise TypeError(ASYNC_DATASET)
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

    def __iter__(self) -> Any:
        return super().__iter__() if self.num_workers else _InPlace(self)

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
        self._seeded = False
        self._loop: weakref.ref[_InPlace[T_co]] | None = None
        self._transfer: Transfer | None = None
        self._fetcher = self._before_fetch = None
        Loader.__init__(self, self._build(), Ranks(0, 1))
        self._not_copied = set(vars(self)) - before - {"_position", "_started", "_seeded"}

    def _build(self) -> Stage[Any]:
        """For each pass, since torch lets arguments be changed afterwards."""
        dataset, workers = self.dataset, self.num_workers
        setup = Setup(dataset, workers, self.worker_init_fn, self.collate_fn)
        renewed = not self.persistent_workers
        timeout = self.timeout or None
        if not isinstance(dataset, data.IterableDataset):
            batched = self.batch_sampler is not None
            sampler = self.batch_sampler if batched else self.sampler
            indices = Indices(sampler, batched, dataset, self._dice, name="sampler")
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
        if workers:
            replica = Replica(setup, self.batch_size, self.drop_last)
            return Replicas(replica, self.prefetch_factor or 1, timeout, renewed, name=_DATASET)
        lists = _Lists(dataset, self.batch_size, self.drop_last)
        samples = Samples(lists, False, None, None, self.batch_size, name=_DATASET)
        return AsInTorch(samples, self.collate_fn, "thread", 1, name="collate", number=1)

    @property
    def _dice(self) -> torch.Generator | None:
        sampler = self.sampler if self.batch_sampler is None else self.batch_sampler
        return generator_of(sampler) or self.generator

    @property
    def _in_pass(self) -> bool:
        loop = None if self._loop is None else self._loop()
        return super()._in_pass or (loop is not None and loop.position is self._position)

    def _settle(self) -> Place:
        if not self._seeded and self._loaded is None:
            # As late as torch draws it, so that a manual_seed() after construction counts.
            drawn = torch.empty((), dtype=torch.int64).random_(generator=self._dice)
            self._position.seed, self._seeded = int(drawn), True
        return super()._settle()

    def _resume(self, loaded: Saved | list[Saved], place: Place) -> None:
        super()._resume(loaded, place)
        self._seeded = True

    def _enter_epoch(self) -> Place:
        self._stage = self._build()
        if self.pin_memory and not torch.cuda.is_available():
            warnings.warn("pin_memory=True has no effect without a GPU.", stacklevel=1)
        elif self.pin_memory:
            self._transfer = self._transfer or Transfer(None, pin_memory)
            self._transfer.bind()
        return super()._enter_epoch()

    def _plan_pass(self, place: Place) -> Prefetch[Any]:
        ahead = self.prefetch_factor or 2
        plan: Prefetch[Any] = Prefetch(self._stage, ahead, None, name=OUTPUT)
        self._own_stages = [OUTPUT if self._transfer is None else DEVICE]
        return plan if self._transfer is None else self._transfer.after(plan, ahead)

    def _receive(self, value: Any, origin: Origin) -> Any:
        return value if self._transfer is None else self._transfer.receive(value)


class _InPlace(Generic[T_co]):
    """A loop without workers. As in torch, all runs on the caller's thread, when it is asked for,
    so a dataset may use that thread's handles and generators."""

    def __init__(self, loader: DataLoader[T_co]) -> None:
        self._loader = loader
        self.position: Position | None = None
        self._failed = False

    def __iter__(self) -> Self:
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> T_co:
        loader = self._loader
        position, asked = self.position or self._start(), perf_counter()
        loader._about_to_take()
        failed, self._failed = self._failed, True
        item = next(self._items, None)
        self._failed = failed  # After the source's error, its end is not the epoch's.
        if item is None:
            if loader._position is position and not failed:
                loader._end_epoch()
            raise StopIteration
        loader._memo.stats[self._source].items += 1
        loader._memo.stats[self._source].busy_s += perf_counter() - asked
        stats, started = loader._memo.stats[self._step.name], perf_counter()
        batch = self._step.call((position.seed, position.epoch), item[0], item[2])
        stats.busy_s += perf_counter() - started
        if type(batch) is Failure:
            raise locate(batch.error, self._step.name, batch.origin, batch.item)
        stats.items += 1
        position.cursor, position.delivered = item[1], position.delivered + 1
        loader._memo.stats[OUTPUT].items += 1
        loader._memo.stats[OUTPUT].wait_s += perf_counter() - asked
        loader._monitor.took(position, loader._known_length)
        return cast(T_co, batch if loader._transfer is None else loader._transfer.send(batch).batch)

    def _start(self) -> Position:
        loader = self._loader
        place = loader._enter_epoch()
        plan: Prefetch[Any] = Prefetch(loader._stage, 1, None, name=OUTPUT)
        loader._monitor.begin(plan, True, place, loader._lifetime.resources)
        stage, position = cast(Map[Any], loader._stage), loader._position
        source = cast(Indices, stage.upstream)
        self._items = source.items((position.seed, position.epoch), loader._memo, position.cursor)
        self._source, self._step = source.name, Step(stage.name, stage.number, stage.fn)
        self.position, loader._loop = position, weakref.ref(self)
        return position


@dataclass(frozen=True)
class _Lists:
    dataset: Any
    size: int | None
    drop_last: bool

    def __iter__(self) -> Iterator[Any]:
        return in_lists(self.dataset, self.size, self.drop_last)


# Lightning reads the names of the arguments, to make a copy with another sampler.
update_wrapper(DataLoader.__init__, data.DataLoader.__init__, assigned=())
