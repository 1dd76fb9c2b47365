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
    members: list["DumpedException"]  # Of a group.


def dump_exception(error: BaseException, try_dump: Callable[[Any], bytes]) -> DumpedException:
    """Without its cause. `try_dump` gives no bytes for what it can't pickle."""
    attributes = {name: try_dump(value) for name, value in vars(error).items()}
    kind = try_dump(type(error))
    if isinstance(error, BaseExceptionGroup):
        members = [dump_exception(each, try_dump) for each in error.exceptions]
        message = try_dump(error.message)
        return DumpedException(_summary(error), b"", kind, message, attributes, members)
    args = try_dump(error.args) or try_dump(tuple(map(str, error.args)))
    return DumpedException(_summary(error), try_dump(error), kind, args, attributes, [])


def load_exception(dumped: DumpedException) -> BaseException:
    error = try_load(dumped.whole)
    # Unpickling calls `__init__` with `args`, which goes wrong if it takes other arguments.
    if _summary(error) != dumped.summary:
        with suppress(Exception):
            kind, args = try_load(dumped.kind), try_load(dumped.args)
            if dumped.members:
                args = args, list(map(load_exception, dumped.members))
                rebuilt = BaseExceptionGroup.__new__(kind or BaseExceptionGroup, *args)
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
