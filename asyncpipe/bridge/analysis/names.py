"""Where code comes from, and the names that it uses."""

import dis
import os
import sys
from functools import cache, cached_property, lru_cache, partialmethod
from types import CodeType, FunctionType
from typing import Any, NamedTuple, TypeGuard

from asyncpipe.bridge.analysis.paths import Path, captured, namespace

_STANDARD_LIBRARY = os.path.join(os.path.dirname(dis.__file__), "")
SPECIAL_METHODS = {"__call__", "__getitem__", "__getitems__", "__iter__"}


class Names(NamedTuple):
    """Those in a function's code, and in the functions inside it."""

    globals: frozenset[str]
    mentioned: frozenset[str]  # With attributes and strings.
    loaded: frozenset[str]
    stored: frozenset[str]
    imports: frozenset[str]  # A relative one begins with dots.


def is_script(module: object) -> bool:
    return module in ("__main__", "__mp_main__")


def is_users(module: object) -> TypeGuard[str]:
    """Whether it can be imported, and is neither installed nor Python's own."""
    place = _place(module)
    return place is not None and not (place.startswith(_STANDARD_LIBRARY) or _is_installed(place))


def is_third_party(module: object) -> TypeGuard[str]:
    return (place := _place(module)) is not None and _is_installed(place)


def _place(module: object) -> str | None:
    if not isinstance(module, str) or is_script(module) or module.split(".")[0] == "asyncpipe":
        return None
    held = namespace(sys.modules.get(module))
    place = held.get("__file__") or next(iter(held.get("__path__") or ()), None)
    return place if isinstance(place, str) else None


@cache
def _is_installed(place: str) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(place.split(os.sep))


@lru_cache(maxsize=4096)
def names_in(code: CodeType) -> Names:
    found: dict[str, set[str]] = {name: set() for name in Names._fields}
    recent: list[Any] = [0, None]  # An import's level and list come just before it.
    for each in dis.get_instructions(code):
        value, operation = each.argval, each.opname
        if isinstance(value, CodeType):
            for kind, names in names_in(value)._asdict().items():
                found[kind] |= names
        elif operation == "IMPORT_NAME":
            found["imports"].add("." * recent[0] + value)
            found["imports"].update([value.split(".")[0]] * (not recent[0]))
        elif operation in ("STORE_GLOBAL", "STORE_ATTR"):
            found["stored"].add(value)
        elif isinstance(value, str) and (each.opcode in dis.hasname or operation == "LOAD_CONST"):
            found["loaded"].add(value)
            found["globals"].update([value] * (operation in ("LOAD_GLOBAL", "LOAD_NAME")))
        if operation != "EXTENDED_ARG":
            recent = [recent[1], value]
    found["mentioned"] = found["loaded"] | found["stored"]
    return Names(**{kind: frozenset(names) for kind, names in found.items()})


def functions_in(value: Any) -> list[Any]:
    """Those that a decorator or a descriptor holds."""
    inner: list[Any] = []
    if issubclass(type(value), (staticmethod, classmethod)):
        inner = [value.__func__]
    elif issubclass(type(value), property):
        inner = [value.fget]
    elif issubclass(type(value), (cached_property, partialmethod)):
        inner = [value.func]
    elif callable(value) and not issubclass(type(value), type):
        inner = [namespace(value).get("__wrapped__")]
        inner += (each for each in captured(value).values() if type(each) is FunctionType)
    return [each for each in inner if each is not None]


def path_of(value: Any) -> Path | None:
    """Where a function or class is defined, if it can be looked up there."""
    if not issubclass(type(value), (type, FunctionType)):
        value = namespace(value).get("__wrapped__") if callable(value) else None
    name = getattr(value, "__qualname__", "<")
    return None if "<" in name else (value.__module__, *name.split("."))
