"""What a kind of host has to provide. The kinds are process.py and adapters/ray.py."""

from abc import ABC, abstractmethod
from typing import Any, Protocol

from asyncpipe.engine.concurrency.resources import Resource
from asyncpipe.runtime.hosting.messages import FeedRequest, News


class HostLostError(Exception):
    """The host is gone. The message completes "The host ..."."""


class FeedEnd(Protocol):
    """The caller's end of one run of some stages in a host."""

    def open(self, request: FeedRequest) -> None:
        """Blocks. `close` may be called meanwhile, from another thread."""

    async def receive(self) -> tuple[Any, list[Any]]:
        """The next message's pickles, and its large arrays."""

    def drain(self) -> None: ...

    def close(self) -> None: ...


class Link(Resource, Protocol):
    """One host, from its start to its end."""

    last_news: News | None  # Set by `join`.

    def feed(self) -> FeedEnd: ...

    def news(self, timeout: float) -> News | None:
        """With a fresh report. None if the host does not answer in time."""

    def cause_of_death(self, error: HostLostError) -> str:
        """Ends what is left of it, and completes "The host ...". Blocks."""


class HostKind(ABC):
    """A place other than the caller's process where a pipeline can run."""

    same_machine: bool
    where: str  # Completes "It runs ...".

    @abstractmethod
    def start(self) -> Link:
        """Does not wait for the host to be ready."""
