"""Keeps padding out of Lightning's evaluation.

Lightning may fetch a batch ahead, so each batch is first matched to the step that will use it.
"""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from dis import Instruction
from functools import lru_cache, partial
from itertools import pairwise
from types import CodeType
from typing import Any

from asyncpipe.adapters.evaluation.gate import MIXED, Gate, Purpose
from asyncpipe.adapters.evaluation.names import functions_reached
from asyncpipe.adapters.lightning.fit import evaluation_loop
from asyncpipe.adapters.lightning.snapshot import Snapshot
from asyncpipe.engine.bytecode import DottedName, instructions, span
from asyncpipe.errors import RankError

_GATHERS = ("all_gather", "all_gather_object", "all_gather_into_tensor", "gather_object")
# Not searched for gathers: their metrics are undone, and their gathers show in the caller.
_UNDOABLE = ("torch.", "torchmetrics.", "lightning.", "lightning_fabric.", "pytorch_lightning.")
_GATHERED = (
    "This step gathers or reduces the ranks' results, so the others would count this rank's "
    "padding as samples. Do that once, at the epoch's end, or use self.log or torchmetrics. Or "
    "read dataset.is_padding in each step, and leave the flagged batches out."
)


@dataclass
class Fetch:
    """What one dataset gave for one of Lightning's steps."""

    fetcher: "weakref.ref[Any]"
    number: int
    gate: Gate
    padding: bool
    mixed: bool
    previous: bool  # Whether the fetch before was padding.

    @classmethod
    def note(cls, fetcher: Any, gate: Gate, latest: "Fetch | None") -> "Fetch":
        """Record the batch that `gate` has just handed on. `latest` is the previous result."""
        if latest is not None and latest.fetcher() is not fetcher:
            latest = None
        if latest is not None and (latest.gate, latest.number) == (gate, fetcher.fetched):
            # Still the same fetch, so a wrapper is making one batch of several of ours.
            latest.mixed |= gate.padding != latest.padding
            return latest
        previous = latest is not None and latest.padding
        fetch = cls(weakref.ref(fetcher), fetcher.fetched, gate, gate.padding, gate.mixed, previous)
        if gate.report.purpose == Purpose.TRAINERS_EVALUATION:
            _EvaluationStep.of(evaluation_loop()).fetches.append(fetch)
        return fetch

    @property
    def step_is_padding(self) -> bool:
        fetcher = self.fetcher()
        if fetcher is None or not fetcher.fetched:  # The loop is over.
            return False
        stepping = fetcher.fetched - len(fetcher.batches) - 1
        if stepping > self.number and fetcher.combined_loader._mode == "sequential":
            return False  # It is another loader's turn.
        is_ahead = fetcher.batches and fetcher.fetched == self.number + 1
        return self.previous if is_ahead else self.padding


class _EvaluationStep:
    """Replaces the loop's method that runs one step of a validation, a test or a prediction.

    A step on padding is left out. But if the other ranks may wait for it in a collective, or the
    step reads `is_padding`, it is run and what it has recorded is undone.
    """

    def __init__(self, loop: Any, name: str) -> None:
        self._loop = loop
        self._name = name
        self.fetches: list[Fetch] = []

    @classmethod
    def of(cls, loop: Any) -> "_EvaluationStep":
        name = "_predict_step" if hasattr(loop, "_predict_step") else "_evaluation_step"
        if not isinstance(step := getattr(loop, name), cls):
            setattr(loop, name, step := cls(loop, name))
            if loop._results is not None:
                loop._store_dataloader_outputs = partial(_reduce_exactly, loop)
        return step

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._loop, self._name)

    def __call__(self, batch: Any, batch_idx: int, dataloader_idx: int, *rest: Any) -> None:
        due = self._due()
        step = getattr(type(self._loop), self._name)
        padding = any(fetch.padding for fetch in due)
        flag_was_read = all(fetch.gate.flag_was_read for fetch in due if fetch.padding)
        loaders = self._loop._combined_loader
        # With several loaders in one step, one may give padding while another gives samples.
        side_by_side = loaders._mode != "sequential" and len(loaders.flattened) > 1
        if any(fetch.mixed for fetch in due) or (side_by_side and not flag_was_read):
            raise RankError(MIXED)
        if padding and not flag_was_read and not any(fetch.gate.needs_padding() for fetch in due):
            return
        if padding and not flag_was_read and _uses_gathered_results(self._loop.trainer):
            raise RankError(_GATHERED)
        for fetch in due:
            fetch.gate.begin_step()
        if not padding or side_by_side:
            step(self._loop, batch, batch_idx, dataloader_idx, *rest)
            return
        with self._undone(dataloader_idx, only_metrics=flag_was_read):
            step(self._loop, batch, batch_idx, dataloader_idx, *rest)

    def _due(self) -> list[Fetch]:
        """Remove and return the fetches that the coming step uses."""
        fetcher = self._loop._data_fetcher
        stepped = fetcher.fetched - len(getattr(fetcher, "batches", ()))
        current = [fetch for fetch in self.fetches if fetch.fetcher() is fetcher]
        self.fetches = [fetch for fetch in current if fetch.number >= stepped]
        return [fetch for fetch in current if fetch.number < stepped]

    @contextmanager
    def _undone(self, loader: int, only_metrics: bool) -> Iterator[None]:
        loop, trainer = self._loop, self._loop.trainer
        callbacks = trainer.callbacks
        snapshot = Snapshot([trainer.lightning_module, *callbacks], only_metrics)
        logged = {} if loop._results is None else loop._results
        snapshot.add_metrics(logged.values())
        known = set(logged)
        if hasattr(loop, "_predictions"):
            snapshot.add_lists(loop._predictions[loader], loop.epoch_batch_indices[loader])
        trainer.callbacks = [each for each in callbacks if not hasattr(each, "write_on_batch_end")]
        try:
            yield
        finally:
            trainer.callbacks = callbacks
        # Metrics that this step created are kept, but emptied: every rank must join their reduce.
        snapshot.add_metrics((logged[key] for key in logged.keys() - known), empty=True)
        snapshot.restore()


def _uses_gathered_results(trainer: Any) -> bool:
    """If so, this rank's padding would reach the other ranks, where it can't be undone."""
    kind = "predict" if trainer.predicting else "test" if trainer.testing else "validation"
    step: set[DottedName] = {("self", f"{kind}_step")}
    reached = functions_reached(step, {"self": trainer.lightning_module}, _UNDOABLE, depth=5)
    return any(_gathers(fn.__code__) for fn in reached)


@lru_cache(maxsize=1024)
def _gathers(function: CodeType) -> bool:
    if any(_gathers(each) for each in function.co_consts if type(each) is CodeType):
        return True
    code = instructions(function)
    arguments = function.co_varnames[: function.co_argcount + function.co_kwonlyargcount]
    # `self.all_gather(x)` whose result is discarded only synchronises, and is harmless.
    discarded = {span(call)[0] for call, then in pairwise(code) if then.opname == "POP_TOP"}
    for place, (owner, each) in enumerate(pairwise(code), 1):
        if "LOAD_" not in each.opname:
            continue
        if each.argval in _GATHERS or (owner.argval, each.argval) == ("strategy", "reduce"):
            if not (owner.argval in ("self", "strategy") and span(each)[0] in discarded):
                return True
        elif each.argval == "all_reduce" and _outlives_call(code[place + 1 :], arguments):
            return True
    return False


def _outlives_call(code: list[Instruction], callers: tuple[str, ...]) -> bool:
    """Whether the first argument, which `all_reduce` changes in place, may be read afterwards."""
    first, *rest = (each for each in code if each.opname != "PUSH_NULL")
    read_later = (each.argval for each in rest if "LOAD_FAST" in each.opname)
    return "LOAD_FAST" in first.opname and first.argval in (*callers, *read_later)


def _reduce_exactly(loop: Any) -> None:
    """Make the sample counts floats before Lightning averages them over the ranks.

    As integers they would be rounded down: 13 samples on two ranks would count as 12.
    """
    for logged in loop._results.values():
        if hasattr(logged, "cumulated_batch_size"):
            logged.cumulated_batch_size = logged.cumulated_batch_size.to(logged.value.dtype)
    type(loop)._store_dataloader_outputs(loop)
