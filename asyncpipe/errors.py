"""The exception tree, and the `Origin` by which errors and loaders name a sample."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Origin:
    """Where a sample came from. In an error, a batch has its first sample's fields and `samples`.

    `input` is its source's number, and `index` the place there of it or its file, before any
    shuffle. `url` is that file, and `record` the sample's number in it. `name` is that of its
    input of a `mix`, or those of several mixes joined by slashes.
    """

    input: int
    index: int
    record: int | None = None
    url: str | None = None
    samples: tuple["Origin", ...] = ()
    name: str | None = field(default=None, compare=False)

    def __str__(self) -> str:
        if self.samples:
            return f"the batch of {len(self.samples)} that starts at {self.samples[0]}"
        place = self.url or f"item {self.index}"
        return place if self.record is None else f"record {self.record} of {place}"


def escaped(text: str) -> str:
    """For printing: data must not be able to steer the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


class Error(Exception):
    """The base of every asyncpipe error. `stage`, `origin` and `item` are set where known."""

    stage: str | None = None
    origin: Origin | None = None
    item: Any = None

    def __str__(self) -> str:
        message = super().__str__()
        if self.stage is None:
            return message
        sample = "" if self.origin is None else f" on {self.origin}"
        return f"Stage '{self.stage}' failed{sample}: {message}"


class StageError(Error):
    """A user's function raised `__cause__` when it was given `item`."""


class UsageError(StageError):
    """The pipeline is at fault and not the sample, so no `on_error` skips this."""


class StorageError(Error):
    """An object could not be listed or read."""

    _fault: Any = None  # Set if its store may be to blame. See engine/outages.py.


class FormatError(Error):
    """A file is cut, damaged, or not in the format that its reader expects."""


class WorkerError(Error):
    """A worker process could not start, died, or could not exchange a value."""


class StateError(Error):
    """A state can't be taken, or can't be resumed exactly."""


class RankError(Error):
    """Ranks disagree, one has no data or did not come, or the data can't be divided among them."""


class PlacementError(RankError, ValueError):
    """The pipeline has no place at which its data can be divided."""


class MissingPackageError(Error, ImportError):
    """An optional package is needed. No `on_error` skips this: every sample would meet it."""
