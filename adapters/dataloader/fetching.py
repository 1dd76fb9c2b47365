"""The stages that turn a torch dataset into batches, and what they run in workers."""

import inspect
import random
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import count, islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate
from torch.utils.data._utils import worker as torch_worker

from asyncpipe import arguments
from asyncpipe.adapters.containers import glimpse
from asyncpipe.bridge import worker
from asyncpipe.bridge.deadline import WithDeadline
from asyncpipe.bridge.parcel import Parcel, parcel_for
from asyncpipe.bridge.pool import Pool, pool_for
from asyncpipe.bridge.seeding import global_states, set_global_states
from asyncpipe.engine.context import Context
from asyncpipe.engine.items import Cursor, Items, locate
from asyncpipe.engine.queue import Queue
from asyncpipe.engine.randomness import current_call, derive
from asyncpipe.engine.stage import Stage
from asyncpipe.engine.steps import Dropped, Failure, Job, Step
from asyncpipe.engine.threads import Threads
from asyncpipe.errors import StateError
from asyncpipe.ops.mapping import Map

ASYNC_DATASET = "A DataLoader does not await __getitem__. Use ap.source(dataset), which does."
_REMEDY = "which is slow to give its samples: raise num_workers, or make them cheaper"


@dataclass
class Setup:
    """What torch gives each worker. Each has its own copy."""

    dataset: Any
    workers: int
    init: Callable[[int], object] | None
    collate_fn: Callable[[Any], Any]
    ready: bool = False

    def become_worker(self, number: int) -> None:
        """Seed the global generators, and see to `get_worker_info` and `worker_init_fn`."""
        seed = derive(*current_call.get()[0]) % 2**62 + number
        random.seed(seed)
        np.random.seed(derive(seed) % 2**32)
        torch.manual_seed(seed)
        torch_worker._worker_info = torch_worker.WorkerInfo(
            id=number, num_workers=self.workers, seed=seed, dataset=self.dataset
        )
        if not self.ready and self.init is not None:
            arguments.plain_result("worker_init_fn", self.init(number))
        self.ready = True

    def collate(self, samples: Any) -> Any:
        if self.collate_fn is not default_collate or not self.ready:
            return self.collate_fn(samples)
        # In a worker it would stack into /dev/shm, which may be small and is not needed.
        info, torch_worker._worker_info = torch_worker._worker_info, None
        try:
            return default_collate(samples)
        finally:
            torch_worker._worker_info = info


@dataclass
class Fetcher:
    """A map-style dataset's batch, from its indices."""

    setup: Setup
    batched: bool

    def __call__(self, indices: Any) -> Any:
        setup, dataset = self.setup, self.setup.dataset
        if setup.workers and not setup.ready:
            assert worker.slot is not None
            states = global_states()  # Or this batch would differ for being a worker's first.
            setup.become_worker(worker.slot)
            set_global_states(states)
        if not self.batched:
            return setup.collate(dataset[indices])
        if fetch_all := getattr(dataset, "__getitems__", None):
            return setup.collate(fetch_all(indices))
        samples = []
        for index, origin in zip(indices, current_call.get()[2], strict=False):
            try:
                samples.append(dataset[index])
            except Exception as error:
                return Failure("", error, index, origin)
        if samples and inspect.isawaitable(samples[0]):
            arguments.discard(*samples)
            raise arguments.MisuseError(ASYNC_DATASET)
        return setup.collate(samples)


@dataclass(frozen=True, eq=False)
class AsInTorch(Map[Any]):
    @property
    def warns_of_draws(self) -> bool:
        return False  # torch's datasets are meant to use the global generators.


@dataclass(frozen=True, eq=False)
class Fetch(AsInTorch):
    renewed: bool = False  # Whether workers get the dataset anew for each pass, changed or not.

    @property
    def remedy(self) -> str:
        return _REMEDY

    def workers(self, ctx: Context, job: Job, owner: str, size: int) -> tuple[Pool, Parcel]:
        pool = pool_for(ctx.resources, owner, size, f"{size} workers")
        return pool, parcel_for(ctx, self.name, job, reload=self.renewed)


@dataclass
class Replica:
    """One worker's loop over an iterable dataset. Asked for any batch but the next, it begins
    again and goes forward to it: that is both the resume and the recovery from a crash."""

    setup: Setup
    batch_size: int | None
    drop_last: bool
    due: Any = None
    batches: Iterator[Any] | None = None

    def __call__(self, request: tuple[int, int, int, int]) -> Any:
        """The batch, and a checksum of it by which a replay is checked."""
        run, number, batch, latest = request
        if self.batches is None or request != self.due:
            self.setup.become_worker(number)
            self.batches = map(
                self.setup.collate, in_lists(self.setup.dataset, self.batch_size, self.drop_last)
            )
            if batch and glimpse(next(islice(self.batches, batch - 1, None), None)) != latest:
                raise StateError(
                    f"Worker {number} ran through the dataset again, to resume or after a crash, "
                    "and got other batches. Have them depend on get_worker_info().seed alone."
                )
        self.due = None
        for made in self.batches:
            self.due = run, number, batch + 1, glimpse(made)
            return made, self.due[3]
        return Dropped()


def in_lists(dataset: Iterable[Any], size: int | None, drop_last: bool) -> Iterator[Any]:
    items = iter(dataset)
    if size is None:
        yield from items
        return
    while len(samples := list(islice(items, size))) == size:
        yield samples
    if samples and not drop_last:
        yield samples


_runs = count()


@dataclass(frozen=True, eq=False)
class Replicas(Stage[Any]):
    """Workers give a batch each in turn. The cursor is the turn, and for each that
    has not ended, its count and the checksum of its latest batch."""

    replica: Replica
    ahead: int
    timeout: float | None
    renewed: bool

    @property
    def signature(self) -> str:
        replica = self.replica
        return (
            f"iterable(batch_size={replica.batch_size}, drop_last={replica.drop_last}, "
            f"num_workers={replica.setup.workers})"
        )

    @property
    def remedy(self) -> str:
        return _REMEDY

    @property
    def looks_ahead(self) -> bool:
        return True

    async def run(self, ctx: Context, cursor: Cursor) -> Items[Any]:
        turn, saved = cursor or (0, ((0, 0),) * self.replica.setup.workers)
        counts, stats = list(saved), ctx.stats[self.name]
        with ctx.background() as scope:
            queues: list[Queue[Any]] = []
            for number, first in enumerate(counts):
                queues.append(Queue(self.ahead, ctx.share // len(counts), stats))
                if first is not None:
                    scope.spawn(queues[-1].fill_and_end, self._of_worker(ctx, number, first))
            while any(given is not None for given in counts) and not ctx.drain.asked:
                number, turn = turn, (turn + 1) % len(counts)
                if counts[number] is None:
                    continue
                await queues[number].wait()
                item = queues[number].pop()
                counts[number] = item and item[1]
                if item is not None:
                    stats.items += 1
                    yield item[0], (turn, tuple(counts)), item[2]

    async def _of_worker(self, ctx: Context, number: int, start: Cursor) -> Items[Any]:
        fn: Any = self.replica
        step = Step(self.name, self.number, WithDeadline(fn, self.timeout) if self.timeout else fn)
        job, run = Job((step,), seeded=False), next(_runs)
        pool = pool_for(ctx.resources, self.name, 1, f"worker {number}")
        thread = ctx.resources.get(f"thread {number} of {self.name}", lambda: Threads(1))
        parcel = parcel_for(ctx, self.name, job, reload=self.renewed)
        first, latest = start
        for batch in count(first):
            origin = ("", "", number, batch)
            task = [((run, number, batch, latest), origin)]
            report = await thread.run(pool.run, parcel, ctx.key, task)
            ctx.stats[self.name].busy_s += report.busy_s[0]
            if type(outcome := report.outcomes[0]) is Dropped:
                return
            if type(outcome) is Failure:
                raise locate(outcome.error, self.name, origin, None)
            latest = outcome[1]
            yield outcome[0], (batch + 1, latest), origin
