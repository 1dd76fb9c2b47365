"""Looks up an attribute or a key without running any of the user's code."""

import queue
from abc import ABCMeta
from collections import Counter, OrderedDict, defaultdict, deque
from functools import cached_property
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, TypeGuard

from asyncpipe.engine.fields import members_of
from asyncpipe.ops.cache.fingerprinting.bytecode import Access
from asyncpipe.ops.cache.fingerprinting.libraries import library_of
from asyncpipe.ops.cache.fingerprinting.parts import SCALARS

ABSENT: Any = object()

_COLLECTIONS = (list, set, dict, deque, Counter, defaultdict, queue.Queue, queue.SimpleQueue)
_ADDING = ("append", "appendleft", "extend", "add", "update", "put", "put_nowait")
_TORCH_MEMBERS = ("_modules", "_parameters", "_buffers")


def is_own_function(value: Any) -> TypeGuard[FunctionType]:
    return type(value) is FunctionType and library_of(value.__globals__.get("__name__")) is None


def only_appends(value: Any, access: Access) -> bool:
    """Whether this is a method such as a list's `append`, which writes and returns nothing."""
    return type(value) in _COLLECTIONS and not access.is_item and access.key in _ADDING


def member(value: Any, access: Access) -> Any:
    """The member, with a property as a method. `ABSENT` if the whole value must be hashed."""
    kind, key = type(value), access.key
    if access.is_item:
        is_plain = kind in (dict, OrderedDict) and type(key) in SCALARS
        return value.get(key, ABSENT) if is_plain else ABSENT
    own = members_of(value)
    if issubclass(kind, ModuleType):
        return ABSENT if library_of(own.get("__name__")) else own.get(key, ABSENT)
    if issubclass(kind, type):
        is_plain = kind in (type, ABCMeta) and library_of(value.__module__) is None
        return _bound(_in_class(value, key), None, value) if is_plain else ABSENT
    if type(_in_class(kind, "__getattribute__")) is FunctionType:
        return ABSENT
    shared = _in_class(kind, key)
    if type(shared) is MemberDescriptorType:
        return getattr(value, key, ABSENT)
    if not hasattr(type(shared), "__set__"):
        for members in (own, *(own[n] for n in _TORCH_MEMBERS if type(own.get(n)) is dict)):
            if key in members:
                return members[key]
    return _bound(shared, value, kind)


def _in_class(kind: type, name: str) -> Any:
    return next((vars(each)[name] for each in kind.__mro__ if name in vars(each)), ABSENT)


def _bound(found: Any, instance: Any, kind: type) -> Any:
    if type(found) is staticmethod:
        return found.__func__
    if type(found) is classmethod:
        found, instance = found.__func__, kind
    elif type(found) in (property, cached_property):
        found = found.fget if type(found) is property else found.func
    elif not hasattr(type(found), "__get__"):
        return found
    if not is_own_function(found):
        return ABSENT
    return found if instance is None else MethodType(found, instance)
