"""Where code comes from, and the names that it uses."""

import dis
import os
import sys
from functools import cache, cached_property, lru_cache, partialmethod
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple, TypeGuard

from asyncpipe.bridge.analysis.paths import Path, captured, members
from asyncpipe.engine.bytecode import imports, instructions
from asyncpipe.engine.fields import namespace

_STANDARD_LIBRARY = os.path.join(os.path.dirname(dis.__file__), "")
_NAMING = set(dis.hasname) - {dis.opmap["IMPORT_NAME"]}
_NEVER_IMPORT_TORCH = {"", "__main__", "asyncpipe", "numpy", *sys.stdlib_module_names}
SPECIAL_METHODS = {"__call__", "__getitem__", "__getitems__", "__iter__"}


class Names(NamedTuple):
    """The names that a function's code uses, including its nested functions."""

    globals: frozenset[str]
    mentioned: frozenset[str]  # Loaded or stored. These include attributes and string constants.
    loaded: frozenset[str]
    stored: frozenset[str]
    imports: frozenset[str]  # A relative one begins with dots.


def is_script(module: object) -> bool:
    return module in ("__main__", "__mp_main__")


def is_user_module(module: object) -> TypeGuard[str]:
    """Whether it names an imported module that is neither installed nor in the standard library."""
    location = _location(module)
    return location is not None and not (
        location.startswith(_STANDARD_LIBRARY) or _is_installed(location)
    )


def is_third_party(module: object) -> TypeGuard[str]:
    return (location := _location(module)) is not None and _is_installed(location)


def _location(module: object) -> str | None:
    if not isinstance(module, str) or is_script(module) or module.split(".")[0] == "asyncpipe":
        return None
    held = namespace(sys.modules.get(module))
    location = held.get("__file__") or next(iter(held.get("__path__") or ()), None)
    return location if isinstance(location, str) else None


@cache
def _is_installed(location: str) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(location.split(os.sep))


@lru_cache(maxsize=4096)
def names_in(code: CodeType) -> Names:
    found: dict[str, set[str]] = {name: set() for name in Names._fields}
    for module, _ in imports(code):
        found["imports"] |= {module, module.partition(".")[0] or module}
    for each in instructions(code):
        value, operation = each.argval, each.opname
        if isinstance(value, CodeType):
            for kind, names in names_in(value)._asdict().items():
                found[kind] |= names
        elif operation in ("STORE_GLOBAL", "STORE_ATTR"):
            found["stored"].add(value)
        elif isinstance(value, str) and (each.opcode in _NAMING or operation == "LOAD_CONST"):
            found["loaded"].add(value)
            found["globals"].update([value] * (operation in ("LOAD_GLOBAL", "LOAD_NAME")))
    found["mentioned"] = found["loaded"] | found["stored"]
    return Names(**{kind: frozenset(names) for kind, names in found.items()})


def functions_in(value: Any) -> list[Any]:
    """The functions that a decorator or a descriptor wraps."""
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


def module_name_of(value: Any) -> str:
    """A module's own name, or that of the module which defines a function or class."""
    if issubclass(type(value), ModuleType):
        return str(namespace(value).get("__name__", ""))
    named = issubclass(type(value), (type, FunctionType, BuiltinFunctionType))
    return str(getattr(value, "__module__", "")) if named else ""


def imports_torch(modules: set[str]) -> bool:
    """Whether these modules, or any that they have imported names from, import torch."""
    left, seen = list(modules), set(modules)
    while left and "torch" in sys.modules:
        name = left.pop()
        if (package := name.partition(".")[0]) == "torch":
            return True
        if package not in _NEVER_IMPORT_TORCH:
            used = set(map(module_name_of, members(sys.modules.get(name)).values()))
            # Skip a package's own submodules, since anyone may have imported those.
            left += (other for other in used - seen if not other.startswith(f"{name}."))
            seen |= used
    return False
