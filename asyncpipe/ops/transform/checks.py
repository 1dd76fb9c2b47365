"""The functions behind `select` and `expect`."""

import inspect
from collections.abc import Awaitable, Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import chain
from types import UnionType
from typing import Annotated, Any, TypeAlias, Union, get_args, get_origin

import numpy as np

from asyncpipe.engine.fields import Field, get_field

_Later: TypeAlias = tuple[Awaitable[Any], Callable[[], Exception]]  # An async test, and its error.


def selected(fields: tuple[Field, ...], item: Any) -> Any:
    if not isinstance(item, Mapping) and all(isinstance(field, int) for field in fields):
        return tuple(get_field(item, field) for field in fields)
    return {field: get_field(item, field) for field in fields}


@dataclass(frozen=True)
class Expect:
    spec: Any

    def __post_init__(self) -> None:
        _validate(self.spec)

    def __call__(self, item: Any) -> Any:
        later = _check(item, self.spec, "the item")
        first = next(later, None)
        return item if first is None else _after(chain([first], later), item)


async def _after(tests: Iterator[_Later], item: Any) -> Any:
    for verdict, error in tests:
        if not await verdict:
            raise error()
    return item


def _validate(spec: Any) -> None:
    if isinstance(spec, Mapping) or (isinstance(spec, tuple) and not _is_shape(spec)):
        for part in spec.values() if isinstance(spec, Mapping) else spec:
            _validate(part)
    elif not (
        _is_shape(spec) or _dtype_name(spec) or callable(spec) or isinstance(spec, UnionType)
    ):
        raise TypeError(
            f"A spec is a type, dtype, shape or function, or a dict or tuple of them, not {spec!r}."
        )


def _check(value: Any, spec: Any, path: str) -> Iterator[_Later]:
    """Raises if the value does not meet the spec. Async tests are yielded, to be awaited."""
    if isinstance(spec, Mapping):
        for field, part in spec.items():
            yield from _check(get_field(value, field), part, f"{path}[{field!r}]")
    elif _is_shape(spec):
        shape = tuple(value.shape if hasattr(value, "shape") else np.shape(value))
        pairs = zip(spec, shape, strict=False)
        if len(shape) != len(spec) or any(want not in (None, -1, got) for want, got in pairs):
            raise ValueError(f"{path} has the shape {shape}, not {spec}")
    elif isinstance(spec, tuple) and not all(map(_is_class, spec)):
        for part in spec:
            yield from _check(value, part, path)
    elif wanted := _dtype_name(spec):
        found = str(getattr(value, "dtype", type(value).__name__)).removeprefix("torch.")
        if found != wanted:
            raise TypeError(f"{path} is {found}, not {wanted}")
    elif isinstance(spec, tuple) or _is_class(spec):
        if not isinstance(value, _classes(spec)):
            raise TypeError(
                f"{path} is {type(value).__name__}, not {getattr(spec, '__name__', spec)}"
            )
    elif inspect.isawaitable(verdict := spec(value)):
        yield verdict, partial(_failed, value, spec, path)
    elif not verdict:
        raise _failed(value, spec, path)


def _failed(value: Any, test: Any, path: str) -> Exception:
    return ValueError(f"{path} fails {getattr(test, '__name__', 'its test')}: {value!r:.80}")


def _is_class(spec: Any) -> bool:
    is_class = isinstance(get_origin(spec) or spec, type) or get_origin(spec) in (Union, Annotated)
    return is_class and not _dtype_name(spec)


def _classes(spec: Any) -> Any:
    """As `isinstance` takes them: `list[int]` is `list`."""
    if isinstance(spec, tuple) or get_origin(spec) in (Union, UnionType):
        return tuple(map(_classes, get_args(spec) or spec))
    if get_origin(spec) is Annotated:
        return _classes(get_args(spec)[0])
    return get_origin(spec) or spec


def _is_shape(spec: Any) -> bool:
    return isinstance(spec, tuple) and all(side is None or type(side) is int for side in spec)


def _dtype_name(spec: Any) -> str | None:
    if type(spec).__module__ == "torch" and type(spec).__name__ == "dtype":
        return str(spec).removeprefix("torch.")
    is_scalar_type = isinstance(spec, type) and spec in np.sctypeDict.values()
    is_a_name = isinstance(spec, str) and spec in np.sctypeDict
    if is_scalar_type or is_a_name or isinstance(spec, np.dtype):
        return str(np.dtype(spec).name)
    return None
