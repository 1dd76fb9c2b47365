"""What the caller's process and a host say to each other.

The caller opens a feed with a `FeedRequest`, and then asks for one message at a time. A message is
`News` and then the items that were ready, each a pickle of its own.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from asyncpipe.bridge.shipping.payload import Payload
from asyncpipe.engine.items import Cursor, Origin
from asyncpipe.engine.stats import InputStats

PartKey: TypeAlias = tuple[str, str]  # A stage's name, and one of its fields.

OPEN, REPORT, RETURN = "open", "report", "return"  # To the host.
MORE, DRAIN, CLOSE = "more", "drain", "close"  # To one of its feeds.


class Parts(NamedTuple):
    """The functions and data that a pipeline's stages hold, which are sent once for each pass."""

    values: dict[PartKey, Any]
    filesystems: dict[str, Any]  # The classes that the program has registered with fsspec.
    storage_defaults: dict[str, Any]  # fsspec's `conf`.


def in_workers(value: Any) -> Any:
    raise AssertionError("This stands for a function that only the workers have.")


def apply_changes(entries: dict[str, Any], changes: dict[str, Any]) -> None:
    """None removes an entry."""
    entries.update({key: value for key, value in changes.items() if value is not None})
    for key in [key for key, value in changes.items() if value is None]:
        entries.pop(key, None)


@dataclass
class FeedRequest:
    stages: bytes  # Their fields refer to the `Parts`.
    cursor: Cursor
    settings: dict[str, Any]  # Those fields of `Settings` that are plain data.
    parts: str  # The key in `payloads` of the `Parts`. The other keys are stages with workers.
    # None stands for the one that was sent last, and an empty job for that one's job.
    payloads: dict[str, Payload | None]
    runs_users_code: bool
    # From the caller's `Memo`.
    found: dict[str, str]
    expected: dict[str, str]
    commits: dict[str, str]
    listings: dict[str, Any]  # Only those that the host lacks. None removes one.
    listed: set[str]
    is_main: bool  # Whether it is the pass's own reading, and not padding or another rank's share.
    counted: bool  # Whether it shows in the stats.
    traced: bool
    drained: bool
    epochs_overlap: bool
    cores: int | None  # None on another machine.
    log_levels: dict[str, int]
    warning_filters: list[tuple[Any, ...]]  # Each category is given by its module and name.


class QueueView(NamedTuple):
    length: int
    fullness: float
    starved: bool
    under_way: tuple[Origin, int] | None


class StageReport(NamedTuple):
    totals: tuple[float, ...]  # In the order of `TOTALS`.
    queues: list[QueueView]
    inline_call: Origin | None
    awaited_generator: Origin | None
    inputs: dict[tuple[int, int], dict[str, InputStats]]  # Of a mix, by epoch and share.


TOTALS = (
    *("items", "skipped", "skipped_files", "_non_samples", "retries"),
    *("busy_s", "wait_s", "excused_wait_s"),
)


class HostReport(NamedTuple):
    number: int  # Reports come by several ways, so an older one may come later.
    stages: dict[str, StageReport]


class LogLine(NamedTuple):
    record: dict[str, Any]
    pickled: dict[str, bytes]  # The fields of `extra=` that are not plain data.
    handled_by: str | None  # The highest logger whose own handlers have had it in the host.


class Caution(NamedTuple):
    """A warning."""

    text: str
    category: bytes
    filename: str
    line: int


class Span(NamedTuple):
    stage: str
    lane: int
    start: float  # By the wall clock, since the host may be on another machine.
    end: float


class BarStep(NamedTuple):
    label: str
    progress: tuple[int, int] | None  # The bytes done and in all. None closes the bar.


Event: TypeAlias = LogLine | Caution | Span | BarStep


@dataclass
class News:
    """What has happened in the host since the last message. Most messages have none."""

    events: list[Event] = field(default_factory=list)
    report: HostReport | None = None
    found: dict[str, str | None] = field(default_factory=dict)  # None removes one.
    checked: list[str] = field(default_factory=list)  # Keys that have left `Memo.expected`.
    commits: dict[str, str] = field(default_factory=dict)
    listings: dict[str, Any] = field(default_factory=dict)
    gates: set[str] = field(default_factory=set)  # Those of a head start that have been passed.


class End(NamedTuple):
    """A feed's last pickle."""

    error: list[Any]  # From `dump_chain`. Empty at the end of the data.
