"""The methods that choose which items come, and in what order."""

from __future__ import annotations

import math
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import accumulate
from typing import TYPE_CHECKING, Any

from asyncpipe import arguments
from asyncpipe.engine.fields import Field
from asyncpipe.engine.stage import Stage
from asyncpipe.methods.base import Methods, T_co, function_name
from asyncpipe.ops.batch.bucket import Bucket
from asyncpipe.ops.cache import CacheStage
from asyncpipe.ops.cache.materialize import Materialize
from asyncpipe.ops.combine.mix import Mix
from asyncpipe.ops.combine.zip import Zip
from asyncpipe.ops.indexed import Permute
from asyncpipe.ops.order.prefetch import Prefetch
from asyncpipe.ops.order.repeat import Repeat
from asyncpipe.ops.order.sample import Draws, Sampled, cumulative_weights
from asyncpipe.ops.order.shard import Shard, ShardIndexed
from asyncpipe.ops.order.shuffle import ShuffleBuffer
from asyncpipe.ops.order.split import Route, SplitByHash, SplitIndexed
from asyncpipe.ops.order.take import Skip, SkipIndexed, Take, TakeIndexed
from asyncpipe.ops.transform.join import Join
from asyncpipe.ops.transform.mapping import Map
from asyncpipe.ops.transform.pipe import Pipe

if TYPE_CHECKING:
    from asyncpipe.pipeline import Pipeline

_PREFETCH_ITEMS = 16


class OrderingMethods(Methods[T_co]):
    _cut_by: str | None = None  # Which of `take` and `skip` has been called on this pipeline.

    def shuffle(self, buffer: int | None = None, *, seed: int | None = None) -> Pipeline[T_co]:
        """A new order each epoch: a full permutation, or a shuffle through `buffer` items.

        Shuffles of different sources are independent. Two with the same `seed` and `buffer` give
        inputs of one length the same order, which still follows the loader's seed and epoch.
        """
        seed = None if seed is None else arguments.integer("seed", seed)
        if buffer is not None:
            size = arguments.integer("buffer", buffer, minimum=1)
            return self._then(ShuffleBuffer(self._stage, size, seed=seed), "shuffle")
        way_out = "Shuffle before that stage, or give a buffer size: shuffle(1000)."
        self._require_indexed("shuffle()", way_out)
        return self._then(Permute(self._stage, seed=seed), "shuffle")

    def sample(
        self,
        sampler: Iterable[int] | None = None,
        *,
        weights: Iterable[float] | None = None,
        count: int | None = None,
    ) -> Pipeline[T_co]:
        """The items at a sampler's indices, or `count` draws with replacement, by `weights`.

        A torch `Sampler` is seeded for each epoch, and `count` cuts it short.
        """
        self._require_indexed("sample()", "Sample before that stage, or materialize() first.")
        count = None if count is None else arguments.integer("count", count, minimum=0)
        if sampler is None:
            if weights is None and count is None:
                raise TypeError("sample() needs a sampler, weights= or count=.")
            totals = None if weights is None else cumulative_weights(weights)
            return self._then(Draws(self._stage, totals, count), "sample")
        if weights is not None:
            raise ValueError("Give a sampler or weights, not both.")
        if isinstance(sampler, Iterator) or not isinstance(sampler, Iterable):
            raise TypeError(
                "sampler must give its indices anew each epoch, as a list or a torch Sampler does, "
                f"which a {type(sampler).__name__} can't."
            )
        stage: Sampled[T_co] = Sampled(self._stage, sampler, count)
        if stage.divides and self._stage.divided:
            raise ValueError("This sampler divides the data among ranks, which is done already.")
        return self._then(stage, "sample")

    def split(
        self,
        fractions: Mapping[str, float],
        *,
        key: Field | Callable[[Any], Any] | None = None,
        seed: int = 0,
    ) -> dict[str, Pipeline[T_co]]:
        """Disjoint parts, the same in every epoch, such as `{"train": 0.9, "val": 0.1}`.

        Items with one `key` share a part, and stay in it as data is added. Without a key, an
        indexed pipeline that is not yet shuffled gives indexed parts of exact sizes.
        """
        if not isinstance(fractions, Mapping):
            raise TypeError(f'fractions must be like {{"train": 0.9, "val": 0.1}}: {fractions!r}.')
        shares = arguments.weights("fractions", fractions.values())
        if not math.isclose(sum(shares), 1, abs_tol=1e-6):
            raise ValueError(f"fractions must add up to 1, not {sum(shares):g}.")
        seed = arguments.integer("seed", seed)
        getter = None if key is None else arguments.key("key", key)
        varies = _varies(self._stage)
        if key is None and any(stage.regroups and _varies(stage) for stage in self._stage.chain()):
            raise ValueError(
                "These items are made anew each epoch, so they can't keep to a part. Split before "
                "shuffling, or give key=."
            )
        ends = [round(end, 9) for end in accumulate(shares)]
        parts = {}
        for name, start, end in zip(fractions, [0.0, *ends], [*ends[:-1], 1.0], strict=False):
            if key is None and self._stage.indexed and not varies:
                part = self._then(SplitIndexed[T_co](self._stage, start, end, seed), "split")
            else:
                part = self._then(SplitByHash(self._stage, start, end, seed, getter), "split")
            parts[name] = part
        return parts

    def route(self, fn: Callable[[T_co], int], n: int) -> tuple[Pipeline[T_co], ...]:
        """`n` pipelines, each of the items for which `fn` gives its number. Each reads all."""
        arguments.plain_function("fn", fn)
        count = arguments.integer("n", n, minimum=1)
        stages: list[Map[T_co]] = [
            Map(self._stage, Route(fn, k, count), filters=True, label=f"route {k} of {count}")
            for k in range(count)
        ]
        return tuple(self._then(stage, f"route({function_name(fn)})") for stage in stages)

    def take(self, n: int) -> Pipeline[T_co]:
        """The first `n` items."""
        count = arguments.integer("n", n, minimum=0)
        self._refuse_moving_cut("take")
        kind = TakeIndexed if self._stage.indexed else Take
        return self._then(kind(self._stage, count), "take")

    def skip(self, n: int, *, after_shuffle: bool = False) -> Pipeline[T_co]:
        """All but the first `n` items.

        After a shuffle these are other items in each epoch, so `take` and `skip` make no validation
        and training sets there: use `split`. `after_shuffle=True` says that it is meant.
        """
        count = arguments.integer("n", n, minimum=0)
        if count and not after_shuffle:
            self._refuse_moving_cut("skip")
        kind = SkipIndexed if self._stage.indexed else Skip
        return self._then(kind(self._stage, count), "skip")

    def repeat(self, times: int | None = None) -> Pipeline[T_co]:
        """So many laps, or laps without end. Each is shuffled and augmented anew."""
        times = None if times is None else arguments.integer("times", times, minimum=0)
        return self._then(Repeat(self._stage, times), "repeat")

    def shard(self) -> Pipeline[T_co]:
        """Marks where the data is divided among ranks. A single rank gets all of it."""
        if self._stage.divided:
            raise ValueError(
                "This pipeline has a shard() or a DistributedSampler already. Data is divided once."
            )
        return self._then((ShardIndexed if self._stage.indexed else Shard)(self._stage), "shard")

    def prefetch(self, items: int | None = None, *, bytes: int | None = None) -> Pipeline[T_co]:
        """Run the stages so far ahead of the rest, by up to so many items and bytes."""
        max_bytes = arguments.positive_or_none("bytes", bytes)
        max_items = arguments.positive_or_none("items", items)
        max_items = max_items or (_PREFETCH_ITEMS if max_bytes is None else sys.maxsize)
        return self._then(Prefetch(self._stage, max_items, max_bytes), "prefetch")

    def materialize(self) -> Pipeline[T_co]:
        """The items so far, made once as epoch 0 and kept in memory, and so indexed."""
        self._require_fixed("materialize()", read_whole=True)
        return self._then(Materialize(self._stage), "materialize")

    def cache(
        self,
        path: str | os.PathLike[str],
        *,
        version: str | int | None = None,
        check_files: bool = True,
    ) -> Pipeline[T_co]:
        """The items so far, made once as epoch 0 and kept in the folder `path`.

        They are made again when the code, the data or the files above change. `version` stands for
        what can't be fingerprinted, and `check_files=False` takes the files to be unchanged.
        """
        self._require_fixed("cache()", read_whole=False)
        if not isinstance(version, (str, int, type(None))):
            raise TypeError(f"version must be a string or an integer, not {version!r}.")
        folder = arguments.local_folder("path", path)
        return self._then(CacheStage(self._stage, folder, version, bool(check_files)), "cache")

    def _refuse_moving_cut(self, call: str) -> None:
        """Further from the shuffle, a `skip` alone is more likely to pass over steps once taken."""
        stage, culprit = self._stage, None
        while isinstance(stage, (Map, Join, Prefetch, Shard, Take, Skip)):
            stage = stage.upstream
        if call == "skip" and stage.shuffles:
            culprit = stage
        elif self._cut_by not in (None, call):
            moving = (s for s in stage.chain() if s.shuffles or isinstance(s, (Mix, Bucket)))
            culprit = next(moving, None)
        if culprit is not None:
            raise ValueError(
                f"'{culprit.name}' gives a new order each epoch, so what skip() leaves out in one "
                "epoch it gives in the next, and a validation set from take() would leak into "
                'training. For fixed parts use split({"train": 0.9, "val": 0.1}), and shuffle '
                "after it. If this is meant, pass after_shuffle=True to skip()."
            )
        self._cut_by = call

    def _require_fixed(self, call: str, read_whole: bool) -> None:
        for stage in self._stage.chain():
            if stage.shuffles:
                raise ValueError(
                    f"{call} would keep the order that '{stage.name}' gives in epoch 0 for every "
                    f"epoch. Move '{stage.name}' after it."
                )
        if (endless := _endless(self._stage, read_whole)) is not None:
            raise ValueError(f"{call} needs an end, which '{endless.name}' never reaches.")


def _endless(stage: Stage[Any], read_whole: bool) -> Stage[Any] | None:
    """The stage that keeps this one from ending.

    Among several inputs, only what is sure to hang counts: a queue may be shut down, and a later
    `take` may end what is not read whole.
    """
    if stage.endless or isinstance(stage, (Take, Pipe)):
        return stage if stage.endless else None
    found = [_endless(each, read_whole) for each in stage.inputs]
    if len(found) > 1:
        found = [each if read_whole and isinstance(each, Repeat) else None for each in found]
    if isinstance(stage, Mix):
        found = [each for each, weight in zip(found, stage.weights, strict=True) if weight]
    stops_with_one = isinstance(stage, Zip) or (isinstance(stage, Mix) and stage.stop == "first")
    return None if stops_with_one and None in found else next(filter(None, found), None)


def _varies(last: Stage[Any]) -> bool:
    return any(stage.varies or stage.timed or stage.divides for stage in last.chain())
