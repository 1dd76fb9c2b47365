"""A host that is a Ray actor: the trainer's end."""

import pickle
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from itertools import count
from typing import Any, NamedTuple

from asyncpipe import arguments
from asyncpipe.adapters.ray.actor import HostActor
from asyncpipe.adapters.ray.cluster import placement, running_ray
from asyncpipe.distributed.ranks import Ranks
from asyncpipe.engine.concurrency.signal import Signal
from asyncpipe.engine.log import logger
from asyncpipe.errors import WorkerError
from asyncpipe.runtime.hosting.link import HostKind, HostLostError
from asyncpipe.runtime.hosting.messages import FeedRequest, News

_POLL_SECONDS = 0.2
_PLACED_WITHIN_SECONDS = 30.0  # After that it warns, and looks at the cluster again.
_PLACING = {"scheduling_strategy", "label_selector", "fallback_strategy", "resources", "num_gpus"}
_OURS = {"max_restarts", "max_task_retries", "max_concurrency", "lifetime", "name"}


class RayHost(HostKind):
    """Runs a rank's whole pipeline on a node of a Ray cluster: `pipe.to_torch(host=RayHost())`.

    It takes `num_cpus` cores, by default half of this rank's share of the CPU nodes. At most
    `ahead` messages, of up to two batches, are on their way. `options` are those of `ray.remote`
    for an actor, such as `resources` or `runtime_env`.
    """

    same_machine = False
    where = "on a Ray cluster"

    def __init__(self, num_cpus: int | None = None, *, ahead: int = 2, **options: Any) -> None:
        self.num_cpus = arguments.positive_or_none("num_cpus", num_cpus)
        self.ahead = arguments.integer("ahead", ahead, minimum=1)
        self.options = options
        if taken := sorted(options.keys() & _OURS):
            raise ValueError(
                f"A loader starts and replaces its host itself. Leave out {taken[0]}=."
            )
        running_ray("RayHost").remote(HostActor).options(**options)  # Wrong options raise here.

    def start(self) -> "RayLink":
        return RayLink(self)


class _RequestedActor(NamedTuple):
    """An actor that Ray has been asked for."""

    asked: tuple[int, dict[str, Any]]
    actor: Any
    ready: Any


class RayLink:
    def __init__(self, host: RayHost) -> None:
        self.last_news: News | None = None
        self.ahead = host.ahead
        self.ray = running_ray("RayHost")
        self._host = host
        self._names = count()
        self._closing: Any = None
        self._closed = False
        self._actor: Any = None  # The first of the candidates to have started.
        self._candidates: list[_RequestedActor] = []
        self._ask_for_actor()

    def feed(self) -> "RayFeed":
        return RayFeed(self, next(self._names))

    def call(self, method: str, *args: Any) -> Any:
        """The result's reference."""
        return self._call(self._actor, method, *args)

    def wait_until_placed(self) -> None:
        since, warned = time.monotonic(), False
        while self._actor is None:
            if self._closed:
                self._kill()  # One may have been asked for since the close.
                raise WorkerError("The loader is closed.")
            actors = {each.ready: each.actor for each in self._candidates}
            if started := self.ray.wait(list(actors), timeout=_POLL_SECONDS)[0]:
                self.ray.get(started[0])
                self._actor = actors[started[0]]
                self._kill(but=self._actor)
            elif time.monotonic() > since + _PLACED_WITHIN_SECONDS:
                self._ask_for_actor()
                if not warned:
                    logger.warning(
                        "Ray has not started the host yet. It is slow to start, or needs a node "
                        "with %d free CPUs and any other resources that RayHost was given.",
                        self._candidates[0].asked[1]["num_cpus"],
                    )
                since, warned = time.monotonic(), True

    @contextmanager
    def errors(self) -> Iterator[None]:
        try:
            yield
        except self.ray.exceptions.RayTaskError as error:
            raise WorkerError(f"The host failed: {error}") from None
        except self.ray.exceptions.RayError as error:
            raise HostLostError(f"was lost ({' '.join(str(error).split())})") from None

    def news(self, timeout: float) -> News | None:
        if self._actor is not None:
            with suppress(WorkerError, HostLostError), self.errors():
                news: News = self.ray.get(self.call("news"), timeout=timeout)
                return news
        return None

    def cause_of_death(self, error: HostLostError) -> str:
        self._kill()
        return str(error)

    def close(self) -> None:
        self._closed = True
        if self._actor is not None and self._closing is None:
            with suppress(WorkerError):
                self._closing = self.call("close")

    def join(self, deadline: float) -> None:
        if self._closing is not None and self.ray.is_initialized():
            with suppress(WorkerError, HostLostError), self.errors():
                left = max(0.0, deadline - time.monotonic())
                self.last_news = self.ray.get(self._closing, timeout=left)
        self._kill()

    def _placement(self) -> tuple[int, dict[str, Any]]:
        host = self._host
        cores, options = placement(self.ray, host.num_cpus, Ranks().found()[1] or 1)
        if host.options.keys() & _PLACING:  # The user has said where it belongs.
            options = {"num_cpus": options["num_cpus"]}
        return cores, options | host.options

    def _ask_for_actor(self) -> None:
        """Adds a candidate that suits the cluster as it is now, unless there is one.

        Earlier ones stay, since they may only be slow to start. Their own cores can be what makes
        the cluster look full, so to replace them could go on for ever.
        """
        cores, options = asked = self._placement()
        if all(each.asked != asked for each in self._candidates):
            actor = self.ray.remote(HostActor).options(**options).remote(cores)
            self._candidates.append(_RequestedActor(asked, actor, self._call(actor, "ready")))

    def _call(self, actor: Any, method: str, *args: Any) -> Any:
        if not self.ray.is_initialized():  # A call would start another Ray.
            raise WorkerError("Ray has been shut down, and this loader's host with it.")
        return getattr(actor, method).remote(*args)

    def _kill(self, but: Any = None) -> None:
        for each in self._candidates:
            if each.actor is not but and self.ray.is_initialized():
                with suppress(ValueError):  # It belongs to a session of Ray that has ended.
                    self.ray.kill(each.actor)


class RayFeed:
    """Messages come through the object store. A call for each is made before it is needed."""

    def __init__(self, link: RayLink, name: int) -> None:
        self._link = link
        self._name = name
        self._numbers = count()
        self._coming: deque[Future[Any]] = deque()
        self._arrival = Signal()
        self._opened = self._closed = False

    def open(self, request: FeedRequest) -> None:
        link = self._link
        with link.errors():
            link.wait_until_placed()
            link.ray.get(link.call("open", self._name, pickle.dumps(request, 5)))
        self._opened = True
        if self._closed:
            self.close()

    async def receive(self) -> tuple[Any, list[Any]]:
        with self._link.errors():
            self._ask()
            await self._arrival.wait(self._coming[0].done)
            body, buffers = self._coming.popleft().result()
            self._ask()
        return body, [buffer.copy() for buffer in buffers]  # The store's memory is read-only.

    def drain(self) -> None:
        self._tell("drain")

    def close(self) -> None:
        self._closed = True
        self._coming.clear()
        self._tell("leave")

    def _ask(self) -> None:
        arrival = self._arrival
        while len(self._coming) < self._link.ahead:
            future = self._link.call("take", self._name, next(self._numbers)).future()
            future.add_done_callback(lambda _: arrival.notify())
            self._coming.append(future)

    def _tell(self, method: str) -> None:
        if self._opened:
            with suppress(WorkerError):
                # Asking for the result keeps Ray from logging it as unhandled if the actor is gone.
                self._link.call(method, self._name).future()
