"""What a stage says about itself. The planner decides by this value, and not by a stage's class."""

from dataclasses import KW_ONLY, dataclass
from enum import Enum, Flag, auto


class Flow(Enum):
    """How a stage's outputs follow from its inputs."""

    SOURCE = auto()  # It has no input.
    ONE_TO_ONE = auto()  # One output for each input, made from that input alone: `map`.
    FILTER = auto()  # At most one, decided by that input alone: `filter`.
    SPLIT = auto()  # One of several parts that together make up the input: `split`, `route`.
    EXPAND = auto()  # Any number, made from that input alone: `flat_map`, `read_tar`.
    REORDER = auto()  # Every input, in another order or several times: `shuffle`, `repeat`.
    MERGE = auto()  # Every item of several inputs: `concat`.
    STORE = auto()  # Every input, made once and then kept: `cache`, `materialize`.
    BATCH = auto()  # Groups of inputs, where any grouping would do: `batch`, `pack`.
    SHARD = auto()  # Other items on each rank: `shard`, or a `DistributedSampler`.
    # The rest would give other results if each rank ran them on its share.
    SLICE = auto()  # Some inputs, chosen by their position: `take`, `skip`, `sample`.
    ZIP = auto()  # One item of each of several inputs.
    REGROUP = auto()  # Anything, and the user must say where ranks divide it: `pipe`.
    UNKNOWN = auto()  # Anything. Each rank runs it on all the data.


class Order(Enum):
    """Whether the order of its outputs can change while that of its inputs does not."""

    FIXED = auto()
    VARIES = auto()  # With the seed and the epoch, as a side effect: `bucket`, `mix`.
    SHUFFLED = auto()  # With the seed and the epoch, as its purpose.
    TIMED = auto()  # From run to run: `ordered=False`, `max_wait`.


class Resume(Enum):
    """What it takes to go on from a cursor."""

    DIRECT = auto()  # Its input goes on from where it was.
    REREADS = auto()  # It reads some inputs again, and needs them in the same order.
    BUFFERS = auto()  # That too, and an early end of its input changes what it gives.
    NEVER = auto()


class Runs(Enum):
    """What code of the user's it runs, and where."""

    NOTHING = auto()
    GENERATOR = auto()  # One generator for many items. It must stay in the task that started it.
    INLINE = auto()  # This and the rest: a function for each item.
    ASYNC = auto()
    THREAD = auto()
    PROCESS = auto()  # In the loader's own workers.
    POOL = auto()  # In processes that the user has started.


class Skips(Enum):
    """Whether it may leave out an input, and count that as a skip."""

    NEVER = auto()
    REPEATABLY = auto()  # The same ones in every run: `join(missing="skip")`.
    ON_ERROR = auto()  # An error may come in one run, or on one rank, and not in another.


class FileUse(Flag):
    NONE = 0
    GIVES = auto()  # Its items are files that it has listed or made.
    READS_WHOLE = auto()  # It reads one file for each output.
    READS_RECORDS = auto()  # It gives a file's records, so several ranks can share one file.
    READS_PARTS = auto()  # It reads parts of the files in each sample.


_REGROUPING = (Flow.BATCH, Flow.ZIP, Flow.REGROUP, Flow.UNKNOWN)


@dataclass(frozen=True, slots=True)
class Traits:
    flow: Flow
    order: Order = Order.FIXED
    resume: Resume = Resume.DIRECT
    _: KW_ONLY
    runs: Runs = Runs.NOTHING
    skips: Skips = Skips.NEVER
    files: FileUse = FileUse.NONE
    keeps_values: bool = False  # It hands values on as they are.
    by_value: bool = False  # Which items it gives depends on its inputs' values.
    gives_columns: bool = False  # Dicts of NumPy arrays, which `to_torch()` makes tensors.
    looks_ahead: bool = False  # It queues items, and so takes a share of the memory budget.

    @property
    def one_to_one(self) -> bool:
        """Whether its i-th output is sure to come from its i-th input."""
        return self.flow is Flow.ONE_TO_ONE and self.skips is Skips.NEVER and not self.timed

    @property
    def regroups(self) -> bool:
        """Whether the items that it makes depend on the order of its inputs."""
        return self.flow in _REGROUPING

    @property
    def batches(self) -> bool:
        return self.flow is Flow.BATCH

    @property
    def divides(self) -> bool:
        return self.flow is Flow.SHARD

    @property
    def varies(self) -> bool:
        return self.order is not Order.FIXED

    @property
    def shuffles(self) -> bool:
        return self.order is Order.SHUFFLED

    @property
    def timed(self) -> bool:
        return self.order is Order.TIMED

    @property
    def rereads(self) -> bool:
        return self.resume in (Resume.REREADS, Resume.BUFFERS)

    @property
    def in_line(self) -> bool:
        """Whether it holds nothing, and gives its inputs in their order, on every rank."""
        return not (self.varies or self.rereads or self.divides)

    @property
    def maps(self) -> bool:
        """Whether it calls a function on each item."""
        return self.runs not in (Runs.NOTHING, Runs.GENERATOR)


# Of a stage that declares nothing. It is never divided among ranks, fused or moved.
CAUTIOUS = Traits(Flow.UNKNOWN, Order.VARIES, Resume.BUFFERS, runs=Runs.GENERATOR, by_value=True)
# Of a stage that hands on every item as it is.
TRANSPARENT = Traits(Flow.ONE_TO_ONE, keeps_values=True)
