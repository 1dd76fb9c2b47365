"""`Pipeline`: each method checks its arguments and makes a stage."""

from __future__ import annotations

import pickle
import sys
import warnings
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, Literal, TypedDict, TypeVar, Unpack, overload

import cloudpickle

from asyncpipe import arguments, planner
from asyncpipe.engine.skips import OnError
from asyncpipe.engine.stage import Stage
from asyncpipe.engine.steps import is_async
from asyncpipe.file_methods import FileMethods
from asyncpipe.loader import Loader, Pass
from asyncpipe.ops.batching import Batch
from asyncpipe.ops.collate import Collate, Collator
from asyncpipe.ops.indexed import Permute
from asyncpipe.ops.mapping import Map, MapOptions, check_map
from asyncpipe.ops.prefetch import Prefetch
from asyncpipe.ops.shuffle import ShuffleBuffer
from asyncpipe.ops.take import Take, TakeIndexed

if TYPE_CHECKING:
    import torch

    from asyncpipe.adapters.torch import TorchDataset

T_co = TypeVar("T_co", covariant=True)
U = TypeVar("U")

_COLLATE_THREADS = 2
_PREFETCH_ITEMS = 16


class LoaderOptions(TypedDict, total=False):
    seed: int
    memory: int | None
    max_skips: int


class Pipeline(FileMethods, Generic[T_co]):
    """An immutable, lazy, picklable description of a stream. Made by `ap.source` or `ap.files`."""

    def __init__(self, stage: Stage[T_co]) -> None:
        self._stage = stage
        self._iterated = False

    @overload
    def map(
        self, fn: Callable[[Any], Any], *, field: str | int, **options: Unpack[MapOptions]
    ) -> Pipeline[Any]: ...
    @overload
    def map(
        self, fn: Callable[[T_co], Awaitable[U]], **options: Unpack[MapOptions]
    ) -> Pipeline[U]: ...
    @overload
    def map(self, fn: Callable[[T_co], U], **options: Unpack[MapOptions]) -> Pipeline[U]: ...
    def map(
        self,
        fn: Callable[[Any], Any],
        *,
        executor: str = "inline",
        concurrency: int | None = None,
        ordered: bool = True,
        field: str | int | None = None,
        on_error: OnError = "raise",
        name: str | None = None,
    ) -> Pipeline[Any]:
        """`fn` of each item, or of its `field`.

        An async function runs concurrently on the loop. A plain one runs `"inline"`, on a
        `"thread"` or in a `"process"`. `on_error` is `"raise"`, `"skip"`, or a function that is
        given the error and skips by returning.
        """
        options = check_map(
            fn,
            executor=executor,
            concurrency=concurrency,
            ordered=ordered,
            field=field,
            on_error=on_error,
        )
        return self._then(Map(self._stage, fn, **options), f"map({_name_of(fn)})", name)

    def filter(
        self,
        fn: Callable[[Any], object],
        *,
        field: str | int | None = None,
        **options: Unpack[MapOptions],
    ) -> Pipeline[T_co]:
        """The items for which `fn` is true. It takes `map`'s options."""
        name = options.pop("name", None)
        checked = check_map(fn, field=field, **options)  # type: ignore[misc]
        stage: Map[T_co] = Map(self._stage, fn, filters=True, **checked)
        return self._then(stage, f"filter({_name_of(fn)})", name)

    def shuffle(self, buffer: int | None = None) -> Pipeline[T_co]:
        """A new order each epoch: a full permutation, or a shuffle through `buffer` items."""
        if buffer is not None:
            size = arguments.integer("buffer", buffer, minimum=1)
            return self._then(ShuffleBuffer(self._stage, size), "shuffle")
        if not self._stage.indexed:
            culprit = next(stage for stage in self._stage.chain() if not stage.indexed)
            raise ValueError(
                f"shuffle() needs random access, which '{culprit.name}' does not give. "
                "Shuffle before that stage, or give a buffer size: shuffle(1000)."
            )
        return self._then(Permute(self._stage), "shuffle")

    def batch(self, size: int, *, drop_last: bool = False) -> Pipeline[list[T_co]]:
        """Lists of `size` items. The last may be shorter, or is dropped and counted."""
        size = arguments.integer("size", size, minimum=1)
        return self._then(Batch(self._stage, size, bool(drop_last)), "batch")

    @overload
    def collate(
        self, fn: None = None, *, to: Literal["torch", "numpy"] = "torch"
    ) -> Pipeline[Any]: ...
    @overload
    def collate(self, fn: Callable[[T_co], U]) -> Pipeline[U]: ...
    def collate(
        self, fn: Callable[[Any], Any] | None = None, *, to: str = "torch"
    ) -> Pipeline[Any]:
        """Each batch as tensors or arrays, as torch's `default_collate` makes them, or by `fn`."""
        arguments.one_of("to", to, ("torch", "numpy"))
        if fn is None:
            fn = Collator(to)
        arguments.function("fn", fn)
        executor = "inline" if is_async(fn) else "thread"
        return self._then(Collate(self._stage, fn, executor, _COLLATE_THREADS), "collate")

    def take(self, n: int) -> Pipeline[T_co]:
        """The first `n` items."""
        count = arguments.integer("n", n, minimum=0)
        return self._then(
            (TakeIndexed if self._stage.indexed else Take)(self._stage, count), "take"
        )

    def prefetch(self, items: int | None = None, *, bytes: int | None = None) -> Pipeline[T_co]:
        """Run the stages so far ahead of the rest, by up to so many items and bytes."""
        max_bytes = arguments.positive_or_none("bytes", bytes)
        max_items = arguments.positive_or_none("items", items)
        max_items = max_items or (_PREFETCH_ITEMS if max_bytes is None else sys.maxsize)
        return self._then(Prefetch(self._stage, max_items, max_bytes), "prefetch")

    def loader(
        self, *, seed: int = 0, memory: int | None = None, max_skips: int = 100
    ) -> Loader[T_co]:
        """A `Loader` that runs this. `memory` is the bytes that all look-ahead may hold."""
        return Loader(self._stage, seed=seed, memory=memory, max_skips=max_skips)

    def to_torch(
        self,
        *,
        device: str | int | torch.device | None = None,
        pin_memory: bool | Callable[[Any], Any] | None = None,
        prefetch: int = 2,
        transform: Callable[[Any], Any] | None = None,
        shard: bool = True,
        **loader_options: Unpack[LoaderOptions],
    ) -> TorchDataset[Any]:
        """A loader that is also a torch `IterableDataset`, with its items on `device`."""
        from asyncpipe.adapters.torch import TorchDataset

        return TorchDataset(
            self._stage,
            device=device,
            pin_memory=pin_memory,
            prefetch=prefetch,
            transform=transform,
            shard=shard,
            **loader_options,
        )

    async def to_list(self) -> list[T_co]:
        """All of epoch 0."""
        async with self.loader() as loader:
            return [item async for item in loader]

    def __iter__(self) -> Iterator[T_co]:
        return self._default_pass()

    def __aiter__(self) -> AsyncIterator[T_co]:
        return self._default_pass()

    def __repr__(self) -> str:
        return f"<Pipeline {' -> '.join(stage.name for stage in self._stage.chain())}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (cloudpickle.dumps(self._stage),)  # So plain pickle takes lambdas.

    def _default_pass(self) -> Pass[T_co]:
        if self._iterated and self._shuffled():
            warnings.warn(
                "Each loop over a pipeline is epoch 0, so this one has the same order as the last. "
                "For a new order each time, loop over one `loader = pipe.loader()`.",
                stacklevel=3,
            )
        self._iterated = True
        return Pass(self.loader(), owns_loader=True)

    def _shuffled(self) -> bool:
        return any(isinstance(stage, (Permute, ShuffleBuffer)) for stage in self._stage.chain())

    def _then(self, stage: Stage[U], default_name: str, name: str | None = None) -> Pipeline[U]:
        taken = {planner.OUTPUT, *(each.name for each in self._stage.chain())}
        arguments.stage_name(name)
        unique = name = name or default_name
        copy = 1
        while unique in taken:
            copy += 1
            unique = f"{name} #{copy}"
        number = self._stage.number + (stage.signature is not None)
        return Pipeline(replace(stage, name=unique, number=number))


def _name_of(fn: Any) -> str:
    while isinstance(fn, partial):
        fn = fn.func
    return str(getattr(fn, "__name__", type(fn).__name__))


def _unpickle(data: bytes) -> Pipeline[Any]:
    return Pipeline(pickle.loads(data))
