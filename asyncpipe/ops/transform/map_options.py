"""The options that every stage with a user's function takes."""

from collections.abc import Callable
from concurrent.futures import Executor
from typing import Any, Literal, TypeAlias, TypedDict

from asyncpipe import arguments
from asyncpipe.engine.mapping.steps import is_async
from asyncpipe.engine.skips import OnError
from asyncpipe.ops.transform.mapping import Map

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


_DEFAULTS = {
    name: getattr(Map, name) for name in (*MapOptions.__annotations__, "field", "batch_size")
}


def check_map(fn: Callable[[Any], Any], may_yield: bool = False, /, **given: Any) -> dict[str, Any]:
    """`map`'s options as `Map` takes them."""
    if unknown := given.keys() - _DEFAULTS:
        known = ", ".join(MapOptions.__annotations__)
        raise TypeError(f"There is no option {min(unknown)}=. Those of map() include {known}.")
    options = _DEFAULTS | given
    executor, timeout, rate = options["executor"], options["timeout"], options["rate"]
    arguments.function("fn", fn, may_yield=may_yield)
    if not isinstance(executor, Executor):
        arguments.one_of("executor", executor, ("inline", "thread", "process"))
    arguments.error_policy(options["on_error"])
    if is_async(fn) and executor != "inline":
        raise ValueError(f"An async function runs on the loop. Leave out executor={executor!r}.")
    arguments.field("field", options["field"])
    return options | {
        "concurrency": arguments.positive_or_none("concurrency", options["concurrency"]),
        "ordered": bool(options["ordered"]),
        "batch_size": arguments.positive_or_none("batch_size", options["batch_size"]),
        "retries": arguments.integer("retries", options["retries"], minimum=0),
        "timeout": None if timeout is None else arguments.seconds("timeout", timeout),
        "must_await": timeout is not None and executor == "inline",
        "rate": None if rate is None else arguments.positive_number("rate", rate),
        "name": arguments.stage_name(options["name"]),
    }
