"""Finishes an epoch that was saved in state format 2, whose order and seeds were not torch's.

There they were derived from one seed and the epoch. The epoch after it is an ordinary one.
"""

import base64
import copy
import json
import operator
import random
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils import data

from asyncpipe.adapters.dataloader.discovery import nested_samplers
from asyncpipe.adapters.dataloader.fetching import RngKey
from asyncpipe.adapters.dataloader.position import BatchPosition, WorkerCursor
from asyncpipe.adapters.dataloader.variables import GLOBALS, preserved
from asyncpipe.checkpoint import state
from asyncpipe.engine.randomness import derive, sample_seed

_RANDOM_SAMPLERS = (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)


def migrated(old: state.Position) -> tuple[BatchPosition, tuple[int, int] | None]:
    """The position, and the rank and world size of the sampler, if the state says."""
    seed = derive(old.seed, old.epoch) % 2**62
    position = BatchPosition(old.epoch, old.delivered, seed, format_2_seed=old.seed)
    if old.cursor is None:
        return position, None
    position.begun = True
    if len(old.cursor) == 2:  # An iterable dataset in workers.
        position.turn, workers = old.cursor
        position.workers = [WorkerCursor({}, {}, *(each or (0, 0, True))) for each in workers]
        return position, None
    position.steps, position.checksum, rank_info, drawn = old.cursor
    position.starts = 1
    states = json.loads(zlib.decompress(base64.b64decode(drawn))) if drawn else {}
    with preserved(GLOBALS):  # Set and read back, to convert them to today's form.
        if saved := states.get("random"):
            random.setstate((saved[0], tuple(saved[1]), saved[2]))
        if saved := states.get("numpy"):
            np.random.set_state(tuple(saved))
        if saved := states.get("torch"):
            torch.set_rng_state(torch.tensor(saved, dtype=torch.uint8))
        position.draws = [(0, name, GLOBALS[name].get()) for name in states]
    return position, rank_info


def rng_key(position: BatchPosition, step: int, index: Any, batched: bool) -> RngKey:
    """Format 2 keyed a batch's random numbers by its samples' indices, and not by its step."""
    assert position.format_2_seed is not None
    key, draw = (position.format_2_seed, position.epoch), -1 - step
    if not batched or not len(index):
        return key, 1, ("", "", 0, _number(index, step), draw)
    origins = (("", "", 0, _number(each, n), draw, -1 - n) for n, each in enumerate(index))
    return key, 1, tuple(origins)


def seed_globals(key: RngKey) -> None:
    random.seed(seed := sample_seed(*key))
    np.random.seed(seed >> 96)
    torch.default_generator.manual_seed(seed % 2**63)


def numpy_seed(worker_seed: int) -> int:
    return derive(worker_seed) % 2**32


class SeededSampler:
    """The user's sampler, run as a copy whose generators are seeded for the epoch."""

    def __init__(
        self, sampler: Any, generator: torch.Generator | None, position: BatchPosition
    ) -> None:
        assert position.format_2_seed is not None
        self._own, self._key = sampler, (position.format_2_seed, position.epoch)
        found = (s.generator for s in nested_samplers(sampler) if isinstance(s, _RANDOM_SAMPLERS))
        self._loader_generator = next(found, None) or generator

    def __iter__(self) -> Iterator[Any]:
        copied = self._seeded(self._own)
        for step, index in enumerate(copied):
            if not step:
                self._write_back(copied)
            yield index
        self._write_back(copied)

    def _write_back(self, copied: Any) -> None:
        """So that the user's sampler sees the counters that its copy has advanced."""
        for own, other in zip(nested_samplers(self._own), nested_samplers(copied), strict=True):
            if own is not other:
                plain = {k: v for k, v in vars(other).items() if type(v) in (int, float, list)}
                vars(own).update(plain)

    def _seeded(self, sampler: Any) -> Any:
        changes, epoch = {}, self._key[1]
        for name, given in getattr(sampler, "__dict__", {}).items():
            unset = name == "generator" and given is None and isinstance(sampler, _RANDOM_SAMPLERS)
            if name == "sampler" and given is not sampler:
                changes[name] = self._seeded(given)
            elif unset or (given is not None and given is self._loader_generator):
                changes[name] = _torch_generator(*self._key)
            elif isinstance(given, torch.Generator):
                changes[name] = _torch_generator(given.initial_seed(), epoch)
            elif type(given) in (random.Random, np.random.Generator, np.random.RandomState):
                make = np.random.default_rng if type(given) is np.random.Generator else type(given)
                first = int(copy.deepcopy(given).random() * 2**53)
                changes[name] = make(derive(first, epoch) % 2**32)
        if all(value is vars(sampler)[name] for name, value in changes.items()):
            return sampler
        sampler = copy.copy(sampler)
        vars(sampler).update(changes)
        return sampler


def _torch_generator(*numbers: int) -> torch.Generator:
    return torch.Generator().manual_seed(derive(*numbers) % 2**63)


def _number(index: Any, otherwise: int) -> int:
    try:
        return operator.index(index)
    except TypeError:
        return otherwise
