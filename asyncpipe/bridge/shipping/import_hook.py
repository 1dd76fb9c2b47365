"""Lets a worker act on a module as soon as it is imported, without importing it."""

import copy
import importlib.util
import sys
from collections.abc import Callable, Container
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, TypeAlias

Execute: TypeAlias = Callable[[ModuleType], None]


class ImportHook:
    """When one of `names` is imported, calls `around(execute, module)`, which must execute it."""

    def __init__(
        self, names: Container[str], around: Callable[[Execute, ModuleType], None]
    ) -> None:
        self._names = names
        self._around = around
        self._importing: set[str] = set()
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name not in self._names or name in self._importing:
            return None
        self._importing.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._importing.remove(name)
        if spec is not None and (loader := spec.loader) is not None:
            spec.loader = loader = copy.copy(loader)  # One zip importer serves many modules.
            execute = loader.exec_module
            loader.exec_module = lambda module: self._around(execute, module)  # type: ignore[method-assign]
        return spec
