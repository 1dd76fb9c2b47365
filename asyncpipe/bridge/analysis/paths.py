"""Names a variable by its path from a module, so that another process can find and set it."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from types import FunctionType
from typing import Any, TypeAlias

from asyncpipe.engine.fields import namespace

MISSING = object()

Path: TypeAlias = tuple[Any, ...]  # A module's name, and the steps from there.


@dataclass(frozen=True)
class Key:
    """A step into a dict or a list. A plain string is a step to an attribute."""

    name: Any


@dataclass(frozen=True)
class Captured:
    """A step to a function's default argument, or to a variable of its closure."""

    name: str


def members(owner: Any) -> dict[str, Any]:
    """A copy of its own attributes."""
    return dict(namespace(owner))


def captured(fn: Any) -> dict[str, Any]:
    """A function's default arguments and closure variables."""
    if type(fn) is not FunctionType:
        return {}
    found = _defaults(fn) | (fn.__kwdefaults__ or {})
    for name, cell in zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True):
        with suppress(ValueError):  # The cell is empty.
            found[name] = cell.cell_contents
    return found


def steps(owner: Any) -> list[tuple[Any, Any]]:
    """The steps to its items or else its attributes, each with the value that it leads to."""
    if issubclass(type(owner), dict):
        return [(Key(k), part) for k, part in list(dict.items(owner)) if type(k) in (str, int)]
    if issubclass(type(owner), list):
        return [(Key(number), part) for number, part in enumerate(list(owner))]
    return list(members(owner).items())


def look_up(path: Path, module_of: Callable[[str], Any]) -> Any:
    value = module_of(path[0])
    for step in path[1:]:
        if type(step) is str:
            value = namespace(value).get(step, MISSING)
        elif type(step) is Captured:
            value = captured(value).get(step.name, MISSING)
        elif isinstance(value, dict):
            value = dict.get(value, step.name, MISSING)
        elif isinstance(value, list) and step.name < len(value):
            value = value[step.name]
        else:
            return MISSING
    return value


def assign(owner: Any, step: Any, value: Any) -> None:
    """Set what `step` leads to from `owner`. A `value` of `MISSING` deletes it."""
    if type(step) is Captured:
        _capture(owner, step.name, value)
    elif issubclass(type(owner), type):
        delattr(owner, step) if value is MISSING else setattr(owner, step, value)
    elif type(step) is Key and isinstance(owner, list):
        after = [] if value is MISSING else [value, *owner[step.name + 1 :]]
        owner[step.name :] = after
    else:
        held = owner if type(step) is Key else vars(owner)
        if value is MISSING:
            del held[name_of(step)]
        else:
            held[name_of(step)] = value


def name_of(step: Any) -> Any:
    return step if type(step) is str else step.name


def format_path(path: Path) -> str:
    shown = (f"[{s.name!r}]" if type(s) is Key else f".{name_of(s)}" for s in path[1:])
    return f"{path[0]}{''.join(shown)}"


def _defaults(fn: FunctionType) -> dict[str, Any]:
    names, values = fn.__code__.co_varnames[: fn.__code__.co_argcount], fn.__defaults__ or ()
    return dict(zip(names[len(names) - len(values) :], values, strict=False))


def _capture(fn: FunctionType, name: str, value: Any) -> None:
    if name in fn.__code__.co_freevars and fn.__closure__:
        fn.__closure__[fn.__code__.co_freevars.index(name)].cell_contents = value
    elif name in (defaults := _defaults(fn)):
        fn.__defaults__ = tuple((defaults | {name: value}).values())
    else:
        fn.__kwdefaults__ = (fn.__kwdefaults__ or {}) | {name: value}
