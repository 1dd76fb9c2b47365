"""The stages that run a sampler or an iterable dataset in this process. Either may be endless."""

import base64
import copy
import json
import operator
import random
import zlib
from collections.abc import Iterator, Sized
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from typing import Any, ClassVar

import numpy as np
import torch
from torch.utils import data

from asyncpipe.adapters.containers import glimpse
from asyncpipe.adapters.ranks import Ranks
from asyncpipe.bridge.seeding import global_states, set_global_states
from asyncpipe.engine.context import Context, Memo
from asyncpipe.engine.items import Cursor, Item, Items, Origin, locate
from asyncpipe.engine.randomness import derive
from asyncpipe.engine.stage import Stage
from asyncpipe.engine.threads import Threads
from asyncpipe.errors import Error, StateError

_RANDOM_SAMPLERS = (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)


@dataclass(frozen=True, eq=False)
class Indices(Stage[Any]):
    """The cursor is a count, a checksum of the indices, the sampler's rank and world size, and the
    global generators that its start drew from, as they were before."""

    sampler: Any
    batched: bool
    dataset: Any
    generator: torch.Generator | None  # The loader's, from which its seed was drawn.
    most_at_once: ClassVar[int] = 16

    @property
    def signature(self) -> str:
        return f"sampler({'batches' * self.batched})"

    async def run(self, ctx: Context, cursor: Cursor) -> Items[Any]:
        stats, at_once = ctx.stats[self.name], 1
        items = self.items(ctx.key, ctx.memo, cursor)
        with closing(Threads(1)) as thread:
            while chunk := await thread.run(list, islice(items, at_once)):
                for item in chunk:
                    stats.items += 1
                    yield item
                    if ctx.drain.asked:
                        return
                at_once = min(2 * at_once, self.most_at_once)

    def items(self, key: tuple[int, ...], memo: Memo, cursor: Cursor) -> Iterator[Item[Any]]:
        try:
            if isinstance(self.dataset, Sized):
                memo.check_input(self.input, f"a dataset of {len(self.dataset)} items")
            yield from _Walk(self, key, cursor).items()
        except Error:
            raise
        except Exception as error:
            raise locate(error, self.name, None, None) from error

    def kept(self, index: Any, crc: int) -> tuple[Any, int]:
        """A copy, since a sampler may reuse its list, and the checksum extended by it."""
        if self.batched and not isinstance(index, Sized):
            index = list(index)
        index = index.clone() if isinstance(index, torch.Tensor) else copy.copy(index)
        return index, zlib.crc32(json.dumps(index, default=_spelt).encode(), crc)


@dataclass(frozen=True, eq=False)
class Samples(Indices):
    """An iterable dataset is its own sampler, whose "indices" are the samples."""

    size: int | None = None
    most_at_once = 1

    @property
    def remedy(self) -> str:
        return "which gives one sample at a time: raise num_workers, and divide it among them"

    @property
    def signature(self) -> str:
        return f"iterable(batch_size={self.size})"

    def kept(self, index: Any, crc: int) -> tuple[Any, int]:
        return index, glimpse(index if self.size is None else index[0], crc)


class _Walk:
    def __init__(self, stage: Indices, key: tuple[int, ...], cursor: Cursor) -> None:
        self._stage = stage
        self._sampler = _seeded(stage.sampler, key, stage.generator)
        self._place = _place_of(stage.sampler)
        self._saved = cursor
        self._count = self._crc = 0

    def items(self) -> Iterator[Item[Any]]:
        before = global_states()
        if self._saved is None:
            indices = iter(self._sampler)
            first = list(islice(indices, 1))
            after = global_states() if _may_use_globals(self._sampler) else before
            drawn = _packed({name: state for name, state in before.items() if after[name] != state})
        else:
            indices, first, drawn = self._caught_up(before), [], self._saved[3]
        for part in (first, indices):
            for index in part:
                index = self._note(index)
                yield index, (self._count, self._crc, self._place, drawn), self._origin(index)
                if self._count == 1:
                    self._write_back()
        self._write_back()

    def _write_back(self) -> None:
        """What the copy has counted is the sampler's own to keep."""
        for own, copied in zip(_nested(self._stage.sampler), _nested(self._sampler), strict=True):
            if own is not copied:
                plain = {k: v for k, v in vars(copied).items() if type(v) in (int, float, list)}
                vars(own).update(plain)

    def _caught_up(self, now: dict[str, Any]) -> Iterator[Any]:
        count, crc, place, drawn = self._saved
        if place[1] != self._place[1]:
            raise StateError(
                f"The state is of {place[1]} ranks, and there are now {self._place[1]}. To resume "
                "on another number, use ap.source(dataset).shuffle().batch(n).collate().to_torch()."
            )
        states = json.loads(zlib.decompress(base64.b64decode(drawn))) if drawn else {}
        set_global_states(states)
        try:
            indices: Iterator[Any] = iter(self._sampler)
            for index in islice(indices, count):
                self._note(index)
        finally:
            set_global_states({name: now[name] for name in states})
        # Trainers keep rank 0's state, which takes the other ranks to the same step.
        if place == self._place and (self._count, self._crc) != (count, crc):
            raise StateError(
                f"The {self._stage.name}'s first {count} batches are not those of the saved run. "
                "Give it the same options and set_epoch(), and have its order depend on no more."
            )
        return indices

    def _note(self, index: Any) -> Any:
        index, self._crc = self._stage.kept(index, self._crc)
        self._count += 1
        return index

    def _origin(self, index: Any) -> Origin:
        """With the step as its draw, since an index may come twice."""
        draw = -self._count
        if isinstance(self._stage, Samples):
            return "", "", 0, self._count - 1
        if not self._stage.batched or not len(index):
            return "", "", 0, _number(index, self._count - 1), draw
        return tuple(("", "", 0, _number(each, n), draw, -1 - n) for n, each in enumerate(index))


def _number(index: Any, otherwise: int) -> int:
    try:
        return operator.index(index)
    except TypeError:
        return otherwise


def _spelt(index: Any) -> Any:
    return index.tolist() if hasattr(index, "tolist") else type(index).__name__


def _packed(states: dict[str, Any]) -> str:
    return base64.b64encode(zlib.compress(json.dumps(states).encode())).decode() if states else ""


def _nested(sampler: Any) -> Iterator[Any]:
    while sampler is not None:
        yield sampler
        inner = getattr(sampler, "sampler", None)
        sampler = None if inner is sampler else inner


def generator_of(sampler: Any) -> torch.Generator | None:
    found = (each.generator for each in _nested(sampler) if isinstance(each, _RANDOM_SAMPLERS))
    return next(found, None)


def _may_use_globals(sampler: Any) -> bool:
    kinds = (type(each) for each in _nested(sampler))
    return not all(kind.__module__.startswith(("torch.utils.data.", "builtins")) for kind in kinds)


def _place_of(sampler: Any) -> tuple[int, int]:
    for each in _nested(sampler):
        if hasattr(each, "num_replicas"):
            rank = getattr(each, "rank", None)
            return int((Ranks().found()[0] if rank is None else rank) or 0), int(each.num_replicas)
    return 0, 1


def _seeded(sampler: Any, key: tuple[int, ...], loaders: torch.Generator | None) -> Any:
    """With generators for this epoch, in a copy. One that has none is run itself, as by torch."""
    changes = {}
    for name, given in getattr(sampler, "__dict__", {}).items():
        unset = name == "generator" and given is None and isinstance(sampler, _RANDOM_SAMPLERS)
        if name == "sampler" and given is not sampler:
            changes[name] = _seeded(given, key, loaders)
        elif unset or (loaders is not None and given is loaders):
            changes[name] = _torch_generator(*key)
        # Not by the loader's seed: ranks may rely on their samplers' generators being alike.
        elif isinstance(given, torch.Generator):
            changes[name] = _torch_generator(given.initial_seed(), key[1])
        elif type(given) in (random.Random, np.random.Generator, np.random.RandomState):
            make = np.random.default_rng if isinstance(given, np.random.Generator) else type(given)
            changes[name] = make(derive(int(copy.deepcopy(given).random() * 2**53), key[1]) % 2**32)
    if all(value is vars(sampler)[name] for name, value in changes.items()):
        return sampler
    sampler = copy.copy(sampler)
    vars(sampler).update(changes)
    return sampler


def _torch_generator(*numbers: int) -> torch.Generator:
    return torch.Generator().manual_seed(derive(*numbers) % 2**63)
