"""From indices to a batch, in a worker or in the caller's process."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import repeat
from typing import Any

import torch
from torch.utils import data
from torch.utils.data._utils.fetch import _IterableDatasetFetcher

from asyncpipe import arguments
from asyncpipe.adapters.torch.containers import glimpse
from asyncpipe.engine.items import Origin
from asyncpipe.engine.randomness import PassKey, current_call

ASYNC_DATASET = "A DataLoader does not await __getitem__. Use ap.source(dataset), which does."

RngKey = tuple[PassKey, int, Origin]  # What seeds ap.rng().


@dataclass
class BatchFetcher:
    dataset: Any
    collate_fn: Callable[[Any], Any]
    batched: bool
    batch_size: int | None
    drop_last: bool
    is_iterable: bool

    def seed_datapipe(self, shared_seed: int | None) -> None:
        if shared_seed is not None:
            generator = torch.Generator().manual_seed(shared_seed)
            data.graph_settings.apply_random_seed(self.dataset, generator)

    def fetch(self, index: Any, key: RngKey) -> Any:
        """A map-style dataset's batch."""
        token = current_call.set([*key, None])
        try:
            return arguments.plain_result("collate_fn", self.collate_fn(self._samples(index)))
        except StopIteration as error:
            raise RuntimeError(
                "The dataset or collate_fn raised StopIteration, which would cut the epoch short."
            ) from error
        finally:
            current_call.reset(token)

    def batches(self, collate_fn: Callable[[Any], Any]) -> Iterator[Any]:
        """An iterable dataset's batches. Unlike a generator, this goes on after an error."""
        fetcher = _IterableDatasetFetcher(self.dataset, self.batched, collate_fn, self.drop_last)
        return map(fetcher.fetch, repeat([None] * (self.batch_size or 0)))

    def __iter__(self) -> Iterator[tuple[Any, int]]:
        """An iterable dataset's batches, each with the running checksum, for `RecordedSource`."""
        checksum = 0

        def collate(samples: Any) -> tuple[Any, int]:
            nonlocal checksum
            checksum = checksum_of(samples[0] if self.batched else samples, checksum)
            return arguments.plain_result("collate_fn", self.collate_fn(samples)), checksum

        return self.batches(collate)

    def _samples(self, index: Any) -> Any:
        dataset, samples = self.dataset, []
        if self.batched and (fetch_all := getattr(dataset, "__getitems__", None)):
            return fetch_all(index)
        for each in index if self.batched else (index,):
            try:
                samples.append(dataset[each])
            except Exception as error:
                with suppress(Exception):
                    error.add_note(f"The dataset raised this for the index {each!r:.200}.")
                raise
        if samples and inspect.iscoroutine(samples[0]):
            arguments.discard(*samples)
            raise TypeError(ASYNC_DATASET)
        return samples if self.batched else samples[0]


def checksum_of(value: Any, before: int) -> int:
    try:
        return glimpse(value, before)
    except Exception:  # As for a quantized tensor. torch would deliver it, so we must too.
        return before
