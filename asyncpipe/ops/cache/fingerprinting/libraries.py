"""Tells installed libraries, which are hashed by name and version, from the user's own modules."""

import hashlib
import importlib.util
import os
import sys
import sysconfig
from contextlib import suppress
from functools import cache
from types import ModuleType
from typing import Any

from asyncpipe.engine.fields import namespace

_PYTHON = f"{sys.implementation.name} {sys.version_info.major}.{sys.version_info.minor}"
_INSTALLED = ("site-packages", "dist-packages")


def library_of(module: object) -> str | None:
    """The name and version of the library that has the module of this name."""
    if not isinstance(module, str) or module in ("__main__", "__mp_main__", ""):
        return None
    package = module.partition(".")[0]
    path = _path_of(module) or _path_of(package)
    return _library(package, path)


def library_name(value: Any) -> str | None:
    """The versioned name of a function or class, if a library has it under that name."""
    module, name = getattr(value, "__module__", None), getattr(value, "__qualname__", "")
    if (library := library_of(module)) is None:
        return None
    found: Any = sys.modules.get(str(module))
    for part in name.split("."):
        found = namespace(found).get(part)
    return f"{library} {module}.{name}" if getattr(found, "__func__", found) is value else None


def _path_of(name: str) -> str | None:
    """A module's path, which is the same whether or not it has been imported yet."""
    if isinstance(module := sys.modules.get(name), ModuleType):
        members = namespace(module)
        return members.get("__file__") or next(iter(members.get("__path__") or ()), None)
    with suppress(ImportError, ValueError):
        if "." not in name and (spec := importlib.util.find_spec(name)) is not None:
            folders = spec.submodule_search_locations or ()
            return spec.origin if spec.has_location else next(iter(folders), None)
    return None


@cache
def _library(package: str, path: str | None) -> str | None:
    if package == "asyncpipe":  # However it is installed.
        return _release(package, None)
    folders = (path or "").split(os.sep)
    for name in _INSTALLED:
        if name in folders:
            return _release(package, os.sep.join(folders[: folders.index(name) + 1]))
    in_python = path is None or os.path.realpath(path).startswith(_standard_library())
    return _PYTHON if in_python and package in sys.stdlib_module_names else None


def _standard_library() -> tuple[str, ...]:
    bases = {"base": sys.base_prefix, "platbase": sys.base_exec_prefix}
    paths = sysconfig.get_paths(vars=bases)
    return tuple(os.path.realpath(paths[name]) + os.sep for name in ("stdlib", "platstdlib"))


@cache
def _release(package: str, folder: str | None) -> str | None:
    """The package's name and version. None if it was copied into site-packages by hand."""
    from importlib import metadata  # Slow, and workers import this module.

    if folder is None:
        return " ".join([package, *{each.version for each in metadata.distributions(name=package)}])
    owners = list(metadata.distributions(name=package, path=[folder])) or [
        each
        for each in metadata.distributions(path=[folder])
        if _lines_of(package, each.read_text("RECORD"))
        or package in (each.read_text("top_level.txt") or "").split()
    ]
    versions = []
    for owner in owners:
        versions.append(owner.version)
        if owner.read_text("direct_url.json"):  # From a checkout: its files change more often.
            lines = _lines_of(package, owner.read_text("RECORD"))
            versions.append(hashlib.sha256(repr(lines).encode()).hexdigest())
    return " ".join([package, *sorted(versions)]) if owners else None


def _lines_of(package: str, record: str | None) -> list[str]:
    if record is None or package not in record:
        return []
    starts = f"{package}/", f"{package}."
    return sorted(x for x in record.splitlines() if x.startswith(starts) and ".pyc," not in x)
