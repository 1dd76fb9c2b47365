"""Checks that turn a wrong argument into an error at the call that was given it."""

import codecs
import inspect
import math
import operator
import os
from collections.abc import Callable, Collection, Iterable, Mapping, Set, Sized
from functools import partial
from numbers import Real
from typing import Any


class MisuseError(TypeError):
    """A wrong argument that shows only in a call. It is never skipped or retried."""


def integer(name: str, value: Any, *, minimum: int | None = None) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r}.")
    number = operator.index(value)
    if minimum is not None and number < minimum:
        raise ValueError(f"{name} must be at least {minimum}, not {number}.")
    return number


def positive_or_none(name: str, value: Any) -> int | None:
    return None if value is None else integer(name, value, minimum=1)


def positive_number(name: str, value: Any, unit: str = "") -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number{unit and ' of'}{unit}, not {value!r}.")
    if not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be more than 0{unit}, and finite, not {value!r}.")
    return float(value)


def seconds(name: str, value: Any) -> float:
    return positive_number(name, value, " seconds")


def local_folder(name: str, value: Any) -> str:
    if not isinstance(value, (str, os.PathLike)):
        raise TypeError(f"{name} must be the path of a folder, not {type(value).__name__}.")
    path = os.fsdecode(value).removeprefix("file://")
    if not path or "://" in path:
        raise ValueError(f"{name} must be the path of a folder on this machine.")
    return os.path.abspath(os.path.expanduser(path))


def file_to_write(name: str, value: Any) -> str:
    if not isinstance(value, (str, os.PathLike)):
        raise TypeError(f"{name} must be a path, not {type(value).__name__}.")
    path = os.path.abspath(os.path.expanduser(os.fspath(value)))
    if os.path.isdir(path) or not os.path.isdir(os.path.dirname(path)):
        raise ValueError(f"{name}={value!r} must name a file in a local folder that exists.")
    return str(path)


def one_of(name: str, value: Any, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def function(name: str, value: Any, *, may_yield: bool = False) -> None:
    if not callable(value):
        raise TypeError(f"{name} must be a function, not {type(value).__name__}.")
    if not may_yield and inspect.isasyncgenfunction(body_of(value)):
        raise TypeError(
            f"{name} is an async generator, which would never be run. Return a value from it; "
            "only flat_map(), pipe() and source() take one that yields."
        )


def body_of(fn: Any) -> Any:
    """The function that calling `fn` runs, behind any partials and `__call__`."""
    while isinstance(fn, partial):
        fn = fn.func
    is_marked = inspect.iscoroutinefunction(fn)  # An object may be marked so, as AsyncMock is.
    return fn if is_marked or inspect.isroutine(fn) else type(fn).__call__


def error_policy(on_error: Any) -> None:
    if callable(on_error):
        function("on_error", on_error)
    elif on_error not in ("raise", "skip"):
        raise ValueError(f"on_error must be 'raise', 'skip' or a function, not {on_error!r}.")


def stage_name(name: Any) -> str:
    if name is not None and not isinstance(name, str):
        raise TypeError(f"name must be a string, not {name!r}.")
    return name or ""


def field(name: str, value: Any) -> None:
    if value is not None and not isinstance(value, (str, int)):
        raise TypeError(f"{name} must be a key or a position, not {value!r}.")


def encoding(name: object) -> str | None:
    if name is None:
        return None
    if not isinstance(name, str):
        raise TypeError(f'encoding must be a name such as "cp1252", not {name!r}.')
    try:
        "\n".encode(name)
    except LookupError:
        raise ValueError(f"{name!r} is not a text encoding that Python knows.") from None
    return codecs.lookup(name).name.removesuffix("-sig")


def names(
    name: str, value: Any, example: str, may_be_empty: bool = False
) -> tuple[str, ...] | None:
    if value is None:
        return None
    given = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else None
    if given is None or not all(isinstance(each, str) for each in given):
        raise TypeError(f"{name} must be a list of {example}, not {value!r}.")
    if not given and not may_be_empty:
        raise ValueError(f"{name} is empty. Give {example}, or leave it out.")
    return tuple(sorted(given)) if isinstance(value, Set) else given


def ordered_names(name: str, value: Any, example: str) -> tuple[str, ...] | None:
    """For names whose places matter. `names` would sort a dict's keys, as it does a set."""
    if isinstance(value, (set, frozenset)):
        raise TypeError(f"{name} go by position, and a set has no order. Give a list of {example}.")
    return names(name, list(value) if isinstance(value, Set) else value, example)


def is_number(value: Any) -> bool:
    return isinstance(value, Real) or type(value).__name__ == "bool"  # NumPy's bool is no Real.


def weights(name: str, values: Any) -> tuple[float, ...]:
    given = list(values) if isinstance(values, Iterable) else None
    if given is None or not all(map(is_number, given)):
        raise TypeError(f"{name} must be numbers, not {values!r}.")
    if not all(0 <= each < math.inf for each in given) or not any(given):
        raise ValueError(f"{name} must be finite, none negative and not all zero: {given}.")
    return tuple(map(float, given))


def plain_function(name: str, value: Any) -> None:
    function(name, value)
    if inspect.iscoroutinefunction(body_of(value)):
        raise TypeError(f"{name} must be a plain function. Await what it needs in a map() first.")


def plain_result(name: str, result: Any) -> Any:
    """Refuses an awaitable where nothing awaits. For a lambda, only its result can show that."""
    if (hasattr(result, "__await__") and inspect.isawaitable(result)) or inspect.isasyncgen(result):
        discard(result)
        raise MisuseError(
            f"{name} must give a plain value, and its {type(result).__name__} would never be "
            "awaited. Await what it needs in a map() first."
        )
    return result


def discard(*results: Any) -> None:
    """Closes coroutines, so that "never awaited" warnings don't follow our own error."""
    for result in results:
        if inspect.iscoroutine(result):
            result.close()


def key(name: str, value: Any) -> Callable[[Any], Any]:
    """A `key=` argument as a function. It may be given as one, or as a field to read."""
    if isinstance(value, (str, int)):
        return partial(_field, value)
    plain_function(name, value)
    return partial(_plain_call, name, value)


def key_text(getter: Any) -> str:
    """A key as it appears in a stage's signature. A function has no stable name to put there."""
    is_field = isinstance(getter, partial) and getter.func is _field
    return f"key={getter.args[0]!r}" if is_field else "key"


def _plain_call(name: str, fn: Callable[[Any], Any], item: Any) -> Any:
    return plain_result(name, fn(item))


def _field(name: str | int, item: Any) -> Any:
    if isinstance(item, Mapping) and name not in item and not hasattr(item, "__missing__"):
        raise KeyError(f"the sample has no field {name!r}, only {list(item)}")
    is_key = isinstance(name, int) or isinstance(item, Mapping)
    return item[name] if is_key else getattr(item, str(name))


def length(value: Any) -> float:
    """What a key gave as an item's length: a number, or something that has a length."""
    if getattr(value, "ndim", None) == 0:
        value = value.item()
    if isinstance(value, Sized) and not isinstance(value, str):
        return len(value)
    if not isinstance(value, (int, float)) or not 0 <= value < math.inf:
        hint = " Convert it with float(), or measure it with len()." * isinstance(value, str)
        raise TypeError(f"a length is a number from 0 up, not {value!r:.60}.{hint}")
    return value
