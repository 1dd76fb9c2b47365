"""The pipeline under test: its reference run, and the means to compare other runs with that."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Any

from asyncpipe.errors import StateError
from asyncpipe.pipeline import Pipeline
from asyncpipe.runtime.loader import Loader
from asyncpipe.verify import stages
from asyncpipe.verify.recording import Recording
from asyncpipe.verify.report import BrokenPromiseError, Causes, Scenario, refusal


@dataclass(frozen=True)
class Subject:
    pipe: Pipeline[Any]  # Gives the reference run.
    copy: Callable[[], Pipeline[Any]]  # Gives a copy that has never been run.
    executors: Sequence[str]  # The cheapest to start comes first.
    world_sizes: Sequence[int]
    resume: bool
    max_items: int
    loader_options: dict[str, Any]
    ordered: bool = True  # Whether the order of the items is promised too.
    is_part: bool = False  # Whether it stops short of the user's last stage.
    # The stages that turned out not to run on an executor, as (stage, executor). Parts share it.
    pinned: set[tuple[str, str]] = field(default_factory=set)

    @property
    def name(self) -> str:
        return stages.name_of(self.pipe)

    def part(self, name: str, of: Callable[[], Pipeline[Any]] | None = None) -> Subject:
        """The pipeline up to this stage, cut from `self.copy()` or else from `of()`."""
        if name == self.name and of is None:
            return self

        def copy() -> Pipeline[Any]:
            return stages.up_to((of or self.copy)(), name)

        # It may have far more items than the last stage, which may give batches of them.
        limit = max(self.max_items, self.epochs[0].stats[name].items)
        is_part = self.is_part or name != self.name
        return replace(self, pipe=copy(), copy=copy, max_items=limit, is_part=is_part)

    @cached_property
    def epochs(self) -> list[Recording]:
        """The reference: two epochs on one rank. An error in them is raised as it is."""
        if (name := stages.endless_stage(self.pipe)) is not None:
            raise self._too_long(f"has no end, because of '{name}'")
        epochs = []
        with self.pipe.loader(**self.loader_options) as loader:
            for _ in range(2):
                epoch = self.recording(keeps_states=self.resume).measure(loader)
                if (epoch.length or 0) > self.max_items:
                    raise self._too_long(f"has {epoch.length:,} items")
                if (error := epoch.read_with_sources(loader).error) is not None:
                    raise error
                if len(epoch.items) > self.max_items:
                    raise self._too_long(f"has over {self.max_items:,} items")
                if isinstance(epoch.state_error, StateError) and not epoch.states:
                    raise refusal("resumed", epoch.state_error, "resume=False")
                epoch.stats = loader.stats()
                epochs.append(epoch)
        return epochs

    def check(self, check: Callable[..., None], *args: Any) -> None:
        """Call `check(self, *args)`. If it fails, find the stage by checking ever shorter parts."""
        try:
            check(self, *args)
        except BrokenPromiseError as error:
            try:
                culprit = self._first_to_fail(lambda part: check(part, *args))
            except Exception:  # A part may be too long, or refuse the check.
                error.explain(None, "other")
            else:
                error.explain(culprit.name, stages.kind_of(culprit.pipe))
            raise

    def _first_to_fail(self, check: Callable[[Subject], None]) -> Subject:
        for part in map(self.part, stages.input_names(self.pipe)):
            try:
                check(part)
            except BrokenPromiseError:
                return part._first_to_fail(check)
        return self

    def movable(self, executor: str) -> set[str]:
        names = stages.movable(self.pipe, executor)
        return {name for name in names if (name, executor) not in self.pinned}

    def on(self, executor: str) -> Pipeline[Any]:
        return stages.moved(self.copy(), self.movable(executor), executor)

    @contextmanager
    def loaders(self, **options: Any) -> Iterator[Callable[[], Loader[Any]]]:
        """A function that closes its last loader and makes a new one, on the cheapest executor.

        Workers are slow to start, so if there are any, it gives the same loader each time.
        """
        # Another seed than the reference's, since a state has to bring its own.
        options = self.loader_options | {"seed": self.loader_options["seed"] + 1} | options

        def new_pipeline() -> Pipeline[Any]:
            return self.on(self.executors[0]) if self.executors else self.copy()

        def new_loader() -> Loader[Any]:
            stack.close()
            return stack.enter_context(new_pipeline().loader(**options))

        with ExitStack() as stack:
            yield cache(new_loader) if stages.uses_workers(new_pipeline()) else new_loader

    def recording(self, limit: int | None = None, **options: Any) -> Recording:
        """The limit stops a run that would never end."""
        return Recording(limit or self.max_items + 1, **options)

    def scenario(self, promise: str, description: str, causes: Causes) -> Scenario:
        scenario = Scenario(promise, description, causes)
        return scenario.also(f"in the output of '{self.name}'") if self.is_part else scenario

    def require(self, scenario: Scenario, epoch: Recording, got: Recording) -> None:
        """That `got` is the stretch of `epoch` that it set out to read."""
        expected = epoch.items[got.start : got.start + got.limit]
        if self.ordered:  # A wrong item that came before an error is reported first.
            compared = expected if got.error is None else expected[: len(got.items)]
            scenario.require_same_order(compared, got.items, epoch.items)
        got.require_no_error(scenario)
        if not self.ordered:
            scenario.require_same_items(expected, got.items)

    def _too_long(self, problem: str) -> ValueError:
        if self.is_part:
            return ValueError(
                f"check_pipeline() compares all the samples of '{self.name}', whose epoch "
                f"{problem}. Cut the data short at its source, give repeat() a number, or pass "
                "world_sizes=()."
            )
        return ValueError(
            f"check_pipeline() reads the epoch many times, and this one {problem}. Give it less "
            "data, as with take() on the source or a number in repeat(). The limit is "
            f"max_items={self.max_items}."
        )
