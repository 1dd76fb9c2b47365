"""The parts of functions, methods, classes and modules."""

import importlib
import importlib.util
import os
import queue
import sys
from abc import ABCMeta
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Hashable
from functools import cached_property
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, TypeGuard

from asyncpipe.engine.bytecode import Import
from asyncpipe.engine.fields import namespace
from asyncpipe.engine.local_ranks import dataloader_worker, distributed
from asyncpipe.ops.cache.fingerprinting.bytecode import Access, CodeSummary, Use, summarize
from asyncpipe.ops.cache.fingerprinting.libraries import library_name, library_of
from asyncpipe.ops.cache.fingerprinting.parts import (
    SCALARS,
    HashInput,
    HashInputs,
    OpaqueError,
    WalkNotes,
)

_ABSENT: Any = object()

_COLLECTIONS = (list, set, dict, deque, Counter, defaultdict, queue.Queue, queue.SimpleQueue)
_ADDING = ("append", "appendleft", "extend", "add", "update", "put", "put_nowait")
_TORCH_MEMBERS = ("_modules", "_parameters", "_buffers")


def of_function(fn: FunctionType, notes: WalkNotes) -> HashInputs:
    if (name := library_name(fn)) is not None:
        yield name
        return
    if (eager := vars(fn).get("_torchdynamo_orig_callable")) is not None:  # `torch.compile`.
        yield HashInput("", eager)
        return
    code, summary = fn.__code__, summarize(fn.__code__)
    yield summary.digest
    yield HashInput("its defaults", (fn.__defaults__, fn.__kwdefaults__), (fn, "defaults"))
    notes.names |= summary.names
    initialises = code.co_name in ("__init__", "__post_init__")
    (notes.initialised if initialises else notes.assigned).update(summary.assigned)
    for name, cell in zip(code.co_freevars, fn.__closure__ or (), strict=True):
        try:
            value = cell.cell_contents
        except ValueError:  # It is not assigned yet.
            continue
        uses = summary.variables.get(name) or [Use((), False)]
        yield from _used(name, value, cell, uses, notes)
    if (library := library_of(fn.__globals__.get("__name__"))) is not None:
        yield library
        return
    yield from _from_outside(fn, summary, notes)
    yield HashInput("its attributes", {k: v for k, v in vars(fn).items() if not _is_special(k)})


def _from_outside(fn: FunctionType, summary: CodeSummary, notes: WalkNotes) -> HashInputs:
    scope = fn.__globals__
    module = sys.modules.get(scope.get("__name__", ""))
    holder = module if namespace(module) is scope else scope
    for name, uses in summary.globals.items():
        if name in scope:
            yield from _used(name, scope[name], holder, uses, notes)
        elif name == "globals":
            raise OpaqueError("it calls globals()")
    for statement in summary.imports:
        yield from _imported(statement, scope.get("__package__"), summary)
    notes.leaves.append(summary.strings)
    yield from _from_the_process(summary)


def of_environment(notes: WalkNotes) -> HashInputs:
    """The environment variables that are named. It runs last, as any string may be a name."""
    if {"environ", "getenv"} & notes.names:
        for name in sorted((os.environ.keys() - {"_"}).intersection(notes.strings(few=True))):
            yield ascii((name, os.environ.get(name)))


def _from_the_process(summary: CodeSummary) -> HashInputs:
    """The command line, the rank and the worker's id, if the function asks for them."""
    if "argv" in summary.names:
        yield HashInput("", sys.argv[1:])
    if {"get_rank", "get_world_size"} & summary.names and (dist := distributed()):
        yield f"rank {dist.get_rank()} of {dist.get_world_size()}"
    if "get_worker_info" in summary.names and (worker := dataloader_worker()):
        yield f"worker {worker.id} of {worker.num_workers}"


def _used(name: str, root: Any, holder: Any, uses: list[Use], notes: WalkNotes) -> HashInputs:
    """If the code uses `config.size` or `config["size"]`, hashes only that member."""
    for use in {repr(use): use for use in uses}.values():
        value, owner, label = root, holder, name
        keys: list[Hashable] = [name]
        writes = use.writes
        for access in use.path:
            if (found := _member(value, access)) is _ABSENT:
                writes = _only_appends(value, access)
                break
            owner, value = value, found
            keys.append(access.key)
            label += f"[{access.key!r}]" if access.is_item else f".{access.key}"
        if writes:  # What is only written to, such as a count of calls, can't affect the items.
            notes.exposed.add(id(value))
        else:
            yield HashInput(repr(label), value, (holder, (name, repr(use))), (owner, tuple(keys)))


def _imported(statement: Import, package: str | None, summary: CodeSummary) -> HashInputs:
    """An import inside a function. A library is hashed by name, without importing it."""
    try:
        name = importlib.util.resolve_name(statement.module, package)
        if (library := library_of(name)) is not None:
            yield library
            return
        module = __import__(name, fromlist=statement.names)
    except ImportError:
        return  # An optional package.
    yield from _named_in(module, summary.names, set())


def _named_in(module: ModuleType, names: set[str], seen: set[int]) -> HashInputs:
    seen.add(id(module))
    members = namespace(module)
    wanted = sorted(names & members.keys())
    if not wanted or "getattr" in names or library_of(members.get("__name__")):
        yield HashInput(repr(members.get("__name__")), module)
        return
    for name in wanted:
        if not isinstance(value := members[name], ModuleType):
            yield name
            yield HashInput(repr(name), value, (module, name), (module, (name,)))
        elif id(value) not in seen:
            yield from _named_in(value, names, seen)


def of_method(method: MethodType, notes: WalkNotes) -> HashInputs:
    """For the user's method, the attributes that it uses. For any other, its whole object."""
    fn, owner = method.__func__, method.__self__
    yield HashInput("", fn)
    summary = summarize(fn.__code__) if _is_own_function(fn) and fn.__code__.co_argcount else None
    if summary is not None and "super" not in summary.names:
        name = fn.__code__.co_varnames[0]
        yield from _used(name, owner, owner, summary.variables.get(name, []), notes)
    else:
        yield HashInput("'self'", owner)


def of_class(kind: type) -> HashInputs:
    if (name := library_name(kind)) is not None:
        yield name
        return
    yield f"{library_of(kind.__module__)} {kind.__qualname__}"
    yield HashInput("", kind.__bases__)
    for name, value in sorted(namespace(kind).items()):
        is_code = isinstance(value, (FunctionType, staticmethod, classmethod, property))
        # The other special names are bookkeeping, such as a line number or what `copy` caches.
        if is_code or not _is_special(name) or name == "__pydantic_fields__":
            yield name
            yield HashInput(f"{kind.__name__}.{name}", value, (kind, name))


def of_module(module: ModuleType) -> HashInputs:
    members = namespace(module)
    if (library := library_of(members.get("__name__"))) is not None:
        yield f"{library} {members['__name__']}"
        return
    for name, value in sorted(members.items()):
        if not _is_special(name):
            yield name
            yield HashInput(repr(name), value, (module, name))


def _is_special(name: str) -> bool:
    return (name.startswith("__") and name.endswith("__")) or name == "_abc_impl"


def _is_own_function(value: Any) -> TypeGuard[FunctionType]:
    return type(value) is FunctionType and library_of(value.__globals__.get("__name__")) is None


def _only_appends(value: Any, access: Access) -> bool:
    """Whether this is a method such as a list's `append`, which writes and returns nothing."""
    return type(value) in _COLLECTIONS and not access.is_item and access.key in _ADDING


def _member(value: Any, access: Access) -> Any:
    """Looks up an attribute or a key without running the user's code, so a property is given as a
    method. `_ABSENT` if the whole value must be hashed."""
    kind, key = type(value), access.key
    if access.is_item:
        is_plain = kind in (dict, OrderedDict) and type(key) in SCALARS
        return value.get(key, _ABSENT) if is_plain else _ABSENT
    own = namespace(value)
    if issubclass(kind, ModuleType):
        return _ABSENT if library_of(own.get("__name__")) else own.get(key, _ABSENT)
    if issubclass(kind, type):
        is_plain = kind in (type, ABCMeta) and library_of(value.__module__) is None
        return _bound(_in_class(value, key), None, value) if is_plain else _ABSENT
    if type(_in_class(kind, "__getattribute__")) is FunctionType:
        return _ABSENT
    shared = _in_class(kind, key)
    if type(shared) is MemberDescriptorType:
        return getattr(value, key, _ABSENT)
    if not hasattr(type(shared), "__set__"):
        for members in (own, *(own[n] for n in _TORCH_MEMBERS if type(own.get(n)) is dict)):
            if key in members:
                return members[key]
    return _bound(shared, value, kind)


def _in_class(kind: type, name: str) -> Any:
    return next((vars(each)[name] for each in kind.__mro__ if name in vars(each)), _ABSENT)


def _bound(found: Any, instance: Any, kind: type) -> Any:
    if type(found) is staticmethod:
        return found.__func__
    if type(found) is classmethod:
        found, instance = found.__func__, kind
    elif type(found) in (property, cached_property):
        found = found.fget if type(found) is property else found.func
    elif not hasattr(type(found), "__get__"):
        return found
    if not _is_own_function(found):
        return _ABSENT
    return found if instance is None else MethodType(found, instance)
