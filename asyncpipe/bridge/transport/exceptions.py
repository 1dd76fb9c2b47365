"""Exceptions in parts that are pickled separately, so that the rest arrive if one can't."""

import pickle
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

IN_WORKER = "In the worker process:"  # Begins the note that holds a traceback.


class DumpedException(NamedTuple):
    summary: str
    whole: bytes
    kind: bytes
    args: bytes
    attributes: dict[str, bytes]
    group: tuple[str, list["DumpedException"]] | None  # A group's message and members.


def dump_exception(error: BaseException, try_dump: Callable[[Any], bytes]) -> DumpedException:
    """Without its cause. `try_dump` gives no bytes for what it can't pickle."""
    attributes = {name: try_dump(value) for name, value in vars(error).items()}
    args, group = error.args, None
    if isinstance(error, BaseExceptionGroup):  # Each member apart, with `...` for them in `args`.
        group = error.message, [dump_exception(each, try_dump) for each in error.exceptions]
        args = tuple(... if _are_members(each, error) else each for each in args)
    whole, kind = b"" if group else try_dump(error), try_dump(type(error))
    dumped_args = try_dump(args) or try_dump(tuple(map(str, args)))
    return DumpedException(_summary(error), whole, kind, dumped_args, attributes, group)


def _are_members(value: Any, group: BaseExceptionGroup[Any]) -> bool:
    return type(value) in (list, tuple) and [*map(id, value)] == [*map(id, group.exceptions)]


def load_exception(dumped: DumpedException) -> BaseException:
    error = try_load(dumped.whole)
    # Unpickling calls `__init__` with `args`, which goes wrong if it takes other arguments.
    if _summary(error) != dumped.summary:
        with suppress(Exception):
            kind, args = try_load(dumped.kind), try_load(dumped.args)
            if dumped.group:
                message, members = dumped.group[0], list(map(load_exception, dumped.group[1]))
                rebuilt = BaseExceptionGroup.__new__(kind or BaseExceptionGroup, message, members)
                args = tuple(members if each is ... else each for each in args)
            else:
                rebuilt = kind.__new__(kind)
            rebuilt.args = args
            vars(rebuilt).update({name: try_load(part) for name, part in dumped.attributes.items()})
            error = rebuilt
    return error if isinstance(error, BaseException) else RuntimeError(dumped.summary)


def try_load(body: bytes) -> Any:
    try:
        return pickle.loads(body)
    except Exception:
        return None


def _summary(error: object) -> str:
    return f"{type(error).__name__}: {error}"
