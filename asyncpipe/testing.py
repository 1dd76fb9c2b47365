"""Test that a pipeline, with your own functions, readers and operators, keeps its promises."""

from collections.abc import Iterable
from typing import Final, Literal, TypeVar, Unpack

from asyncpipe import arguments
from asyncpipe.pipeline import LoaderOptions, Pipeline
from asyncpipe.verify import stages
from asyncpipe.verify.checks import run_checks
from asyncpipe.verify.report import BrokenPromiseError
from asyncpipe.verify.subject import Subject

__all__ = ["BrokenPromiseError", "check_pipeline"]

T = TypeVar("T")

_EXECUTORS: Final = ("inline", "thread", "process")


def check_pipeline(
    pipe: Pipeline[T],
    *,
    executors: Iterable[Literal["inline", "thread", "process"]] = _EXECUTORS,
    world_sizes: Iterable[int] = (2, 3),
    resume: bool = True,
    max_items: int = 1000,
    **loader_options: Unpack[LoaderOptions],
) -> list[T]:
    """Run `pipe` in many ways that must agree, and return the items of its epoch 0.

    It compares two epochs under `for`, under `async for` and on each executor, resumes from the
    state at each step, divides the data among ranks, and changes the world size within an epoch.
    Your functions are called many times, so give it little data: tens of items are enough.

        windows = ap.testing.check_pipeline(ap.source(range(10)).apply(Windows(3)))
        assert windows[0] == [0, 1, 2]

    Args:
        executors: Where to move each plain function. With `()`, all stay where they are.
        world_sizes: The numbers of ranks to simulate. `()` is for data that is never divided.
        resume: False is for a pipeline that has no state.
        max_items: The longest epoch to accept.
        loader_options: Passed to `pipe.loader()`, as `seed` and `max_skips` are.

    Raises:
        BrokenPromiseError: It names the promise, the run, the first wrong item and the stage.
        ValueError: The pipeline is too long, or refuses a check that was not turned off.
    """
    __tracebackhide__ = True  # Pytest then shows the caller's line and the message.
    if not isinstance(pipe, Pipeline):
        raise TypeError(
            f"check_pipeline() takes a Pipeline, not {type(pipe).__name__}. It makes the loaders."
        )
    for name, given in ("executors", executors), ("world_sizes", world_sizes):
        if isinstance(given, str) or not isinstance(given, Iterable):
            raise TypeError(f"{name} must be a list, not {given!r}.")
    executors = list(executors)
    for executor in executors:
        arguments.one_of("executors", executor, _EXECUTORS)
    sizes = {arguments.integer("world_sizes", size, minimum=1) for size in world_sizes} - {1}
    if sizes and loader_options.keys() & {"rank", "world_size"}:
        raise ValueError(
            "check_pipeline() runs every rank of world_sizes=. To check one rank alone, pass "
            "world_sizes=() with its rank= and world_size=."
        )
    subject = Subject(
        pipe,
        stages.copier(pipe),
        executors=[executor for executor in _EXECUTORS if executor in executors],
        world_sizes=sorted(sizes),
        resume=bool(resume),
        max_items=arguments.integer("max_items", max_items, minimum=1),
        loader_options={"seed": 0, "rank": 0, "world_size": 1, **loader_options},
    )
    try:
        return run_checks(subject)
    except BrokenPromiseError as error:
        raise error.with_traceback(None) from error.__cause__  # The checker's frames don't help.
