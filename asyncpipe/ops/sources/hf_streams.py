"""Hugging Face's `IterableDataset`, which has an epoch, a share and a state of its own."""

import copy
from collections.abc import Iterator
from typing import Any

from asyncpipe.engine.dealing import RankInfo
from asyncpipe.ops.sources.tables import is_instance

_MODULE = "datasets.iterable_dataset"


def dataset_of(x: Any) -> Any:
    """The dataset that this is, or is a column of. None for anything else."""
    while is_instance(x, _MODULE, "IterableColumn"):
        x = x.source
    return x if is_instance(x, _MODULE, "IterableDataset") else None


def share_of(x: Any) -> RankInfo | None:
    """The rank that `split_dataset_by_node` has split it for, if any."""
    split: Any = getattr(dataset_of(x), "_distributed", None)
    is_split = split is not None and split.world_size > 1
    return RankInfo(split.rank, split.world_size) if is_split else None


def is_shuffled(x: Any) -> bool:
    """Only a shuffled dataset is given the epoch: `set_epoch` reorders the shards of any."""
    return any(hasattr(step, "generator") for step in _steps(x))


def has_buffer(x: Any) -> bool:
    """Whether it has a shuffle buffer, whose items its state leaves out."""
    return any(hasattr(step, "buffer_size") for step in _steps(x))


def for_pass(x: Any, epoch: int) -> Any:
    """A copy to read, since a dataset keeps its epoch and its position on itself.

    An epoch that the user has set on it stays.
    """
    other = object.__new__(type(x))
    vars(other).update(vars(x))  # `copy.copy` would share the dict of attributes.
    if x is not dataset_of(x):
        other.source = for_pass(x.source, epoch)
        return other
    other._ex_iterable = _copied(x._ex_iterable)
    other._epoch = x.epoch  # The original's is in shared memory.
    other.set_epoch(x.epoch or epoch)
    return other


def _copied(step: Any) -> Any:
    step = copy.copy(step)
    if hasattr(step, "ex_iterable"):
        step.ex_iterable = _copied(step.ex_iterable)
    if hasattr(step, "ex_iterables"):
        step.ex_iterables = list(map(_copied, step.ex_iterables))
    return step


def _steps(x: Any) -> Iterator[Any]:
    left = [] if (dataset := dataset_of(x)) is None else [dataset._ex_iterable]
    while left:
        yield (step := left.pop())
        left += getattr(step, "ex_iterables", ())
        left += [step.ex_iterable] if hasattr(step, "ex_iterable") else []
