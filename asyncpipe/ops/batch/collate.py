"""The stage that collates."""

import importlib
from collections.abc import Callable, Mapping
from dataclasses import field, replace
from functools import partial
from typing import Any, Literal, TypeAlias, cast

from asyncpipe import arguments
from asyncpipe.engine.context import Context
from asyncpipe.engine.items import Cursor, Items, T
from asyncpipe.engine.journal import Tracing
from asyncpipe.engine.mapping.steps import Step, is_async
from asyncpipe.engine.stage import Stage
from asyncpipe.engine.tracing import after_arrears
from asyncpipe.engine.traits import Runs
from asyncpipe.ops.batch.aligned import AlignedCollator
from asyncpipe.ops.batch.batching import Batch
from asyncpipe.ops.batch.collator import Collator
from asyncpipe.ops.batch.gather import batches_to_queue, can_gather, gathered
from asyncpipe.ops.batch.pack import Pack
from asyncpipe.ops.batch.varlen import VarlenCollator
from asyncpipe.ops.transform.mapping import Map

Pad: TypeAlias = float | Mapping[Any, Any] | None

_CONCURRENCY = 2


class Collate(Map[T]):
    # Whether its options let it run in the task of the process map before `batch`.
    fuses: bool = field(default=True, compare=False)
    is_last: bool = field(default=False, compare=False)  # The planner sets it.

    signature = "collate"

    @property
    def gathers(self) -> bool:
        """Whether it takes an array's rows itself. It can't once a stage is put in between."""
        # `check_pipeline` moves it inline for its resumes and ranks, which must try this path.
        is_usual = self.fuses and self.executor in ("thread", "inline")
        return is_usual and isinstance(self.upstream, Batch) and can_gather(self.upstream, self.fn)

    @property
    def burst(self) -> int:
        """About how many batches it has ready at once, if it gathers. Otherwise 0."""
        return batches_to_queue(cast(Batch[Any], self.upstream)) if self.gathers else 0

    @property
    def graph_line(self) -> str:
        return f"{self.name}  [gathers rows]" if self.gathers else super().graph_line

    @property
    def remedy(self) -> str:
        if self.gathers:
            return "which copies rows at random: if they are in a file, put it on a faster disk"
        if self.executor != "thread":
            return super().remedy
        return (
            "which runs in this process: put a process map() straight before batch(), or give it "
            'executor="process"'
        )

    @property
    def warns_of_draws(self) -> bool:
        return super().warns_of_draws and not isinstance(self.fn, Collator)

    def step(self, ctx: Context, in_worker: bool) -> Step:
        if not isinstance(self.fn, Collator):
            return super().step(ctx, in_worker)
        # This process needs torch for the results, unless it is a host, so load it meanwhile.
        if self.fn.to == "torch" and not self.unread:
            ctx.threads.submit(importlib.import_module, "torch")
        return Step(self.name, self.number, replace(self.fn, deferred=in_worker or self.unread))

    def run(self, ctx: Context, cursor: Cursor) -> Items[T]:
        if not self.gathers or ctx.tracing is Tracing.FILTERED:  # It keeps no journal.
            return super().run(ctx, cursor)
        return after_arrears(partial(super().run, ctx), partial(self._gathered, ctx), cursor)

    def _gathered(self, ctx: Context, cursor: Cursor) -> Items[T]:
        collator = cast(Collator, self.step(ctx, in_worker=False).fn)
        return gathered(
            ctx, cast(Batch[Any], self.upstream), collator, self.name, cursor, self.is_last
        )

    def as_last(self) -> Stage[T]:
        return replace(self, is_last=True)

    def with_fusion(self) -> Stage[T]:
        batch = self.upstream
        if not (self.fuses and isinstance(batch, Batch)) or is_async(self.fn):
            return super().with_fusion()
        work = batch.upstream
        if not (isinstance(work, Map) and work.as_step_of(work) is work and work.traits.one_to_one):
            return self
        # Batching first sends one task, and brings back one stacked result, for each batch.
        return replace(
            self,
            upstream=replace(batch, upstream=work.upstream),
            executor="process",
            concurrency=work.concurrency,
            fused=work.steps,
            batched=True,
        )

    def as_step_of(self, later: Map[Any]) -> None:
        """A batch is stacked only as it leaves the worker, so no later step could use it."""


def placement(
    upstream: Stage[Any], fn: Callable[[Any], Any]
) -> tuple[Literal["inline", "thread", "process"], int | None]:
    """The default executor and concurrency.

    A user's function may draw from the global generators, which are seeded only in workers. So
    after a process map it runs in a worker even if it can't be fused, to give the same either way.
    """
    if is_async(fn):
        return "inline", _CONCURRENCY
    in_processes = any(s.traits.runs in (Runs.PROCESS, Runs.POOL) for s in upstream.chain())
    if isinstance(fn, Collator) or not in_processes:
        return "thread", _CONCURRENCY
    # With the same concurrency as a map of whole batches, it shares that one's workers.
    if isinstance(upstream, Map) and upstream.executor == "process":
        return "process", upstream.concurrency
    return "process", _CONCURRENCY


def is_collated(stage: Stage[Any]) -> bool:
    """Whether its values are as the built-in collation made them."""
    if isinstance(stage, Collate):
        return isinstance(stage.fn, Collator)
    return stage.traits.keeps_values and all(map(is_collated, stage.inputs))


def checked_pad(pad: Pad) -> Pad:
    for value in pad.values() if isinstance(pad, Mapping) else () if pad is None else (pad,):
        if isinstance(value, Mapping):
            checked_pad(value)
        elif not arguments.is_number(value):
            raise TypeError(f"pad must be a number, or a dict of them by field, not {pad!r}.")
    return pad


def collator_for(
    upstream: Stage[Any],
    to: str,
    pad: Pad,
    side: str,
    multiple: Any,
    lengths: bool,
    cu_seqlens: bool,
    labels: Any,
) -> Collator:
    """The built-in collation with these arguments of `collate`, which it checks."""
    arguments.one_of("pad_side", side, ("right", "left"))
    multiple = arguments.positive_or_none("pad_to_multiple_of", multiple)
    aligned = side == "left" or multiple is not None
    if lengths and pad is None:
        raise ValueError("lengths are those of padded fields, so give pad= too, such as 0.")
    if aligned and cu_seqlens:
        raise ValueError(
            "cu_seqlens is for rows that pack() has padded already. Leave out pad_side and "
            "pad_to_multiple_of, and give pack() the length that you need."
        )
    if aligned and pad is None:
        raise ValueError("pad_side and pad_to_multiple_of say how to pad, so give pad= too.")
    if labels is not None and not isinstance(labels, bool):
        example = "names like ['labels']"
        labels = arguments.names("mask_first_labels", labels or (), example)
    options: dict[str, Any] = {"pad": checked_pad(pad), "lengths": bool(lengths)}
    if not (aligned or cu_seqlens or labels):
        return Collator(to, **options)
    options |= {"left": side == "left", "multiple": multiple or 1, "checks_labels": labels is None}
    if not (cu_seqlens or labels):
        return AlignedCollator(to, **options)
    return VarlenCollator(
        to,
        cu_seqlens=bool(cu_seqlens),
        labels=None if labels is None or labels is True else labels or (),
        packs_pads=tuple(stage.pad for stage in upstream.chain() if isinstance(stage, Pack)),
        **options,
    )
