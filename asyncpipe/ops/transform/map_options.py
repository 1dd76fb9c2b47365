"""The options that every stage with a user's function takes."""

from collections.abc import Callable
from concurrent.futures import Executor
from typing import Any, Literal, TypeAlias, TypedDict

from asyncpipe import arguments
from asyncpipe.engine.fields import Field
from asyncpipe.engine.mapping.steps import is_async
from asyncpipe.engine.skips import OnError

Placement: TypeAlias = Literal["inline", "thread", "process"] | Executor


class MapOptions(TypedDict, total=False):
    executor: Placement
    concurrency: int | None
    ordered: bool
    on_error: OnError
    retries: int
    timeout: float | None
    rate: float | None
    name: str | None


def check_map(
    fn: Callable[[Any], Any],
    may_yield: bool = False,
    /,
    *,
    executor: str | Executor = "inline",
    concurrency: int | None = None,
    ordered: bool = True,
    field: Field | None = None,
    batch_size: int | None = None,
    on_error: OnError = "raise",
    retries: int = 0,
    timeout: float | None = None,
    rate: float | None = None,
    name: str | None = None,
    **unknown: Any,
) -> dict[str, Any]:
    """`map`'s options as `Map` takes them."""
    if unknown:
        known = ", ".join(MapOptions.__annotations__)
        raise TypeError(f"There is no option {min(unknown)}=. Those of map() include {known}.")
    arguments.function("fn", fn, may_yield=may_yield)
    if not isinstance(executor, Executor):
        arguments.one_of("executor", executor, ("inline", "thread", "process"))
    arguments.error_policy(on_error)
    if is_async(fn) and executor != "inline":
        raise ValueError(f"An async function runs on the loop. Leave out executor={executor!r}.")
    arguments.field("field", field)
    return {
        "executor": executor,
        "concurrency": arguments.positive_or_none("concurrency", concurrency),
        "ordered": bool(ordered),
        "field": field,
        "batch_size": arguments.positive_or_none("batch_size", batch_size),
        "on_error": on_error,
        "retries": arguments.integer("retries", retries, minimum=0),
        "timeout": None if timeout is None else arguments.seconds("timeout", timeout),
        "must_await": timeout is not None and executor == "inline",
        "rate": None if rate is None else arguments.positive_number("rate", rate),
        "name": arguments.stage_name(name),
    }
