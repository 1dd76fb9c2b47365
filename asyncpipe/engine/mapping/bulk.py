"""Reads a batch of a dataset's samples with one call of its `__getitems__`.

A sample's random numbers must not depend on its batch, and an error must name its sample. So a call
that draws or fails is thrown away, and the samples are read one by one.
"""

import pickle
import sys
from collections.abc import Mapping, Sized
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from asyncpipe.engine.randomness import current_call

_TORCH_DATASETS = "torch.utils.data.dataset"
_MOST_FAILURES = 3  # In a row. One bad sample should not end the bulk reads.


def reads_in_bulk(dataset: Any) -> bool:
    """Not if a subclass has changed `__getitem__` alone, since `__getitems__` would bypass that."""
    for kind in type(dataset).__mro__:
        if "__getitems__" in vars(kind):
            if kind.__module__.startswith("datasets."):
                # Hugging Face's formats and transforms give a row a dtype or a padding that
                # depends on the other rows.
                return getattr(dataset, "format", {}).get("type") is None
            if kind.__module__ != _TORCH_DATASETS:
                return callable(dataset.__getitems__)
            # torch's Subset and StackDataset pass the call on.
            inner = getattr(dataset, "datasets", None) or [getattr(dataset, "dataset", None)]
            return all(map(reads_in_bulk, inner.values() if isinstance(inner, dict) else inner))
        if "__getitem__" in vars(kind):
            break
    return False


def has_only_bulk_reads(dataset: Any) -> bool:
    """Whether its `__getitem__` is that of torch's base class, which only raises."""
    own = type(dataset).__getitem__
    is_placeholder = getattr(own, "__qualname__", "") == "Dataset.__getitem__"
    return is_placeholder and own.__module__ == _TORCH_DATASETS and reads_in_bulk(dataset)


def read_one(dataset: Any, index: int) -> Any:
    (sample,) = dataset.__getitems__([index])
    return sample


@dataclass(eq=False, repr=False)
class BulkReads:
    """What one pass, or one worker, has learnt of a dataset's `__getitems__`."""

    dataset: Any
    failures: int = 0
    gives_samples: bool = False

    def read(self, indices: list[int]) -> list[Any] | None:
        """The samples, or None if they have to be read one by one."""
        if len(indices) < 2 or self.failures >= _MOST_FAILURES:
            return None
        before, samples = _generator_states(), None
        token = current_call.set([(), 0, None, None])  # With no origin, `ap.rng()` raises.
        try:
            with suppress(Exception):
                samples = self._samples(indices)
        finally:
            current_call.reset(token)
        if samples is None or _generator_states() != before:
            self.failures += 1
            return None
        self.failures = 0
        return samples

    def _samples(self, indices: list[int]) -> list[Any] | None:
        """Some datasets give a collated batch, whose fields may be as many as the indices."""
        read, count = self.dataset.__getitems__, len(indices)
        result = read(list(indices))
        if isinstance(result, Mapping) or len(result) != count:
            return None
        samples = list(result)
        may_be_fields = all(isinstance(s, Sized) and _length(s) == count for s in samples)
        if may_be_fields and not self.gives_samples and len(read(indices[:1])) != 1:
            return None
        self.gives_samples = True
        return samples


def _length(sample: Any) -> int | None:
    return len(sample) if getattr(sample, "ndim", 1) else None


def _generator_states() -> list[Any]:
    random, numpy_random, torch = map(sys.modules.get, ("random", "numpy.random", "torch"))
    return [
        random and random.getstate(),
        numpy_random and pickle.dumps(numpy_random.get_state()),
        torch and torch.get_rng_state().numpy().tobytes(),
    ]
