"""Finds the names that some bytecode uses, following calls into other functions and methods."""

import inspect
from collections import ChainMap
from collections.abc import Iterator, Mapping
from dis import Instruction
from functools import lru_cache, partial, reduce
from types import CodeType, FunctionType, MethodType
from typing import Any

import torch

from asyncpipe.bridge.analysis.paths import captured
from asyncpipe.engine.bytecode import DottedName, dotted_names, instructions

DECORATED = torch.no_grad()(lambda: None).__code__  # The wrapper of @no_grad() and its like.


def paths_in(code: list[Instruction]) -> set[DottedName]:
    """With those of its lambdas and comprehensions."""
    nested = (_paths_of(each.argval) for each in code if type(each.argval) is CodeType)
    return {path for _, path in dotted_names(code)}.union(*nested)


def names_reached(paths: set[DottedName], scope: Mapping[str, Any]) -> set[str]:
    found = {name for path in paths for name in path}
    for fn in functions_reached(paths, scope):
        inner = {("no_grad",)} if fn.__code__ is DECORATED else _paths_of(fn.__code__)
        found.update(name for path in inner for name in path)
    return found


def functions_reached(
    paths: set[DottedName],
    scope: Mapping[str, Any],
    closed: tuple[str, ...] = ("torch.",),
    depth: int = 3,
) -> Iterator[FunctionType]:
    """The functions that `paths` may call, outside the `closed` packages. No user code is run."""
    for path in paths if depth else ():
        owner, callee = _callee(path, scope)
        while type(callee) is FunctionType and not str(callee.__module__).startswith(closed):
            yield callee
            if callee.__code__ is not DECORATED:
                inner = ChainMap({"self": owner} | captured(callee), callee.__globals__)
                yield from functions_reached(_paths_of(callee.__code__), inner, closed, depth - 1)
            callee = vars(callee).get("__wrapped__")


@lru_cache(maxsize=1024)
def _paths_of(code: CodeType) -> set[DottedName]:
    return paths_in(instructions(code))


def value_at(path: DottedName, scope: Mapping[str, Any]) -> Any:
    return reduce(_attribute, path[1:], scope.get(path[0])) if path else None


def _callee(path: DottedName, scope: Mapping[str, Any]) -> tuple[Any, Any]:
    """The `self` and the function of a call to `path`."""
    owner, value = value_at(path[:-1], scope), value_at(path, scope)
    while type(value) is partial:
        value = value.func
    if type(value) is MethodType:
        return value.__self__, value.__func__
    if type(value) is staticmethod:
        return None, value.__func__
    if type(value) is FunctionType:
        return owner, value
    if issubclass(type(value), torch.nn.parallel.DistributedDataParallel):
        value = _attribute(value, "module")
    is_module = issubclass(type(value), torch.nn.Module)
    return value, inspect.getattr_static(type(value), "forward" if is_module else "__call__", None)


def _attribute(owner: Any, name: str) -> Any:
    found = inspect.getattr_static(owner, name, None)
    if found is None and issubclass(type(owner), torch.nn.Module):
        return vars(owner).get("_modules", {}).get(name)
    return found
