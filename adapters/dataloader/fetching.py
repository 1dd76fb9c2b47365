"""From indices to a batch, in a worker or in the caller's process."""

import inspect
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice, repeat
from typing import Any

import numpy as np
import torch
from torch.utils import data
from torch.utils.data._utils.fetch import _IterableDatasetFetcher

from asyncpipe import arguments
from asyncpipe.engine.items import Origin
from asyncpipe.engine.randomness import PassKey, current_call
from asyncpipe.engine.sizes import attributes_of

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
        return _glimpse(value, before)
    except Exception:  # As for a quantized tensor. torch would deliver it, so we must too.
        return before


def _glimpse(value: Any, crc: int, depth: int = 6) -> int:
    """A checksum of a bounded sample of `value`: enough to tell it from another batch."""
    if isinstance(value, (torch.Tensor, np.ndarray)):
        if isinstance(value, torch.Tensor) and value.layout is not torch.strided:
            return crc
        flat = value.reshape(-1)
        value = flat[:: len(flat) // 61 + 1].tolist()
    if isinstance(value, (str, bytes, int, float, complex, type(None), np.generic)):
        text = ascii(value[:256] if isinstance(value, (str, bytes)) else value)
        return zlib.crc32(text.encode(), crc)
    if not isinstance(value, (list, tuple)):
        value = value.values() if isinstance(value, Mapping) else attributes_of(value)
    for member in islice(value, 64 if depth else 0):
        crc = _glimpse(member, crc, depth - 1)
    return crc
