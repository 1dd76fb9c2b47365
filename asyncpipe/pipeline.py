"""`Pipeline`: the ways to run one. The methods that add stages are in `methods/`."""

from __future__ import annotations

import os
import pickle
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, TypedDict, TypeVar, Unpack

import cloudpickle

from asyncpipe import arguments
from asyncpipe.distributed.comparison import name_on_every_rank
from asyncpipe.distributed.ranks import Ranks
from asyncpipe.engine.items import locate
from asyncpipe.engine.stage import Stage, StageNames
from asyncpipe.methods.batching import BatchingMethods
from asyncpipe.methods.files import FileMethods
from asyncpipe.methods.mapping import MappingMethods
from asyncpipe.methods.ordering import OrderingMethods
from asyncpipe.ops.order.take import Pick
from asyncpipe.ops.sources.iterables import IterableSource
from asyncpipe.ops.summary import Summary, Tally, tallies
from asyncpipe.plan import inspection
from asyncpipe.plan.source_checks import with_sources_told
from asyncpipe.runtime import mistakes
from asyncpipe.runtime.iterator import Pass
from asyncpipe.runtime.loader import Loader

if TYPE_CHECKING:
    import torch

    from asyncpipe.adapters.torch.dataset import TorchDataset

T_co = TypeVar("T_co", covariant=True)
U = TypeVar("U")


class LoaderOptions(TypedDict, total=False):
    seed: int
    rank: int | None
    world_size: int | None
    memory: int | None
    max_skips: int | None
    progress: bool
    debug: bool
    warn_after: float | None
    trace: str | os.PathLike[str] | None
    head_start: bool


class Pipeline(
    FileMethods[T_co], MappingMethods[T_co], OrderingMethods[T_co], BatchingMethods[T_co]
):
    """An immutable, lazy, picklable description of a stream. Made by `ap.source` or `ap.files`."""

    def __init__(self, stage: Stage[T_co]) -> None:
        self._stage = stage
        self._loops = 0

    def loader(
        self,
        *,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        memory: int | None = None,
        max_skips: int | None = 100,
        progress: bool = False,
        debug: bool = False,
        warn_after: float | None = None,
        trace: str | os.PathLike[str] | None = None,
        head_start: bool = False,
    ) -> Loader[T_co]:
        """A `Loader` that runs this. `memory` is the bytes that all look-ahead may hold.

        It gives one rank's share if it is given a `rank`, or if the pipeline has a `shard()`.
        `debug` runs every function in this process, one item at a time, so `breakpoint()` works.
        A wait of `warn_after` seconds is logged, and `trace` is a file to write for Perfetto.
        `head_start` begins each next epoch as the one before it ends, so that no loop waits for it.
        """
        ranks = Ranks.checked(rank, world_size)
        marks = (s for s in self._stage.chain() if s.divides and not isinstance(s, IterableSource))
        plain = not (ranks.given or any(marks))
        loader = Loader(
            self._stage,
            Ranks(0, 1) if plain else ranks,
            seed=seed,
            memory=memory,
            max_skips=max_skips,
            progress=progress,
            debug=debug,
            warn_after=warn_after,
            trace=trace,
            head_start=head_start,
        )
        loader._ignores_ranks = plain
        loader._name_among_ranks = None if plain or world_size == 1 else name_on_every_rank()
        return loader

    def to_torch(
        self,
        *,
        device: str | int | torch.device | None = None,
        pin_memory: bool | Callable[[Any], Any] | None = None,
        prefetch: int = 2,
        transform: Callable[[Any], Any] | None = None,
        shard: bool = True,
        uneven: Literal["pad", "drop", "allow"] = "pad",
        group: torch.distributed.ProcessGroup | None = None,
        rank_timeout: float | None = None,
        **loader_options: Unpack[LoaderOptions],
    ) -> TorchDataset[Any]:
        """A loader that is also a torch `IterableDataset`, with its items on `device`.

        Each rank gets its own share of the data, and `uneven` says how they end together.
        """
        from asyncpipe.adapters.torch.dataset import TorchDataset

        return TorchDataset(
            self._stage,
            device=device,
            pin_memory=pin_memory,
            prefetch=prefetch,
            transform=transform,
            shard=shard,
            uneven=uneven,
            group=group,
            rank_timeout=rank_timeout,
            **loader_options,
        )

    async def to_list(self) -> list[T_co]:
        """All of epoch 0."""
        async with self._own_loader() as loader:
            return [item async for item in loader]

    async def summarize(self, *, axis: int | None = None) -> dict[Any, Summary]:
        """Each field's figures over epoch 0, for each channel along `axis` if that is given.

        Nested fields are named `"a.b"`, a tuple's by position, and a bare value `"value"`.
        """
        axis = None if axis is None else arguments.integer("axis", axis)
        parts = self.map(partial(tallies, axis), executor="thread", name="summarize")
        totals: dict[Any, Tally] = {}
        async with parts._own_loader() as loader:
            async for part in loader:
                for name, tally in part.items():
                    try:
                        if totals.setdefault(name, tally) is not tally:
                            totals[name].merge(tally, name)
                    except (TypeError, ValueError) as error:
                        raise locate(error, parts._stage.name, None, None) from error
        return {name: tally.summary() for name, tally in totals.items()}

    def graph(self, format: Literal["text", "mermaid"] = "text") -> str:
        """The stages as they will run, with those that are fused and the place of the shard."""
        arguments.one_of("format", format, ("text", "mermaid"))
        return inspection.graph(self._stage, format)

    def check(self) -> inspection.Check:
        """What can't be pickled, and what a resume will cost. It reads no data."""
        return inspection.check(self._stage)

    def __getitem__(self, index: int) -> T_co:
        """That item of epoch 0. Each call starts a loader, so it is for a look and not a loop."""
        position = arguments.integer("A pipeline's index", index)
        try:
            self._require_indexed("pipe[i]", "Use next(iter(pipe.skip(i))).")
        except ValueError as error:
            raise TypeError(*error.args) from None
        with self._then(Pick[T_co](self._stage, position), "index")._own_loader() as loader:
            for item in list(iter(loader)):
                return item
        raise IndexError(f"The pipeline has no item {position}.")

    def __iter__(self) -> Iterator[T_co]:
        return self._default_pass()

    def __aiter__(self) -> AsyncIterator[T_co]:
        return self._default_pass()

    def __repr__(self) -> str:
        return f"<Pipeline {' -> '.join(stage.name for stage in self._stage.chain())}>"

    def __reduce__(self) -> tuple[Any, ...]:
        # By cloudpickle, so that plain pickle takes lambdas. Sources first, so as not to recurse.
        return _unpickle, (cloudpickle.dumps([*self._stage.chain()]),)

    def _default_pass(self) -> Pass[T_co]:
        if (use := mistakes.use()) != "peek":
            self._loops += 1
            mistakes.warn_if_epoch_repeats(self._stage, self._loops - 1)
        return Pass(self._own_loader(looped=use == "loop"), owns_loader=True)

    def _own_loader(self, looped: bool = False) -> Loader[T_co]:
        """One that the user never sees, and so can't ask for what a queue has no room for."""
        loader = self.loader()
        loader._ignores_ranks &= looped
        if loader._queues is not None:
            loader._queues.overfill = True
        return loader

    def _then(self, stage: Stage[U], default_name: str, name: str | None = None) -> Pipeline[U]:
        arguments.stage_name(name)
        name = StageNames(self._stage.chain()).unique(name or default_name)
        number = self._stage.number + (stage.signature is not None)
        stage = replace(stage, name=name, number=number, input=self._stage.input)
        return Pipeline(with_sources_told(stage))


def _unpickle(data: bytes) -> Pipeline[Any]:
    return Pipeline(pickle.loads(data)[-1])
