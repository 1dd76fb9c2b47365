"""The parts of any value. A type with no rule here is hashed as it would be pickled."""

import asyncio
import copyreg
import enum
import functools
import io
import itertools
import json
import logging
import os
import pickle
import queue
import stat
import struct
import sys
import threading
import types
import weakref
from collections.abc import ItemsView, KeysView, ValuesView
from concurrent.futures import Executor
from contextvars import ContextVar
from pathlib import PurePath
from typing import Any

import numpy as np

from asyncpipe.bridge.transport.generators import global_name_of
from asyncpipe.engine.fields import namespace
from asyncpipe.ops.cache.fingerprinting import code, data
from asyncpipe.ops.cache.fingerprinting.bytecode import summarize
from asyncpipe.ops.cache.fingerprinting.libraries import library_of
from asyncpipe.ops.cache.fingerprinting.parts import HashInput, HashInputs, OpaqueError, WalkNotes

# These hold no data that items depend on. `code.of_environment` hashes the variables that are used.
_INERT = (
    *map(type, (threading.Lock(), threading.RLock(), os.environ)),
    *(threading.Event, threading.Semaphore, threading.Condition, threading.Barrier),
    *(asyncio.Event, asyncio.Semaphore, asyncio.Condition, asyncio.Lock),
    *(threading.local, ContextVar, Executor, weakref.WeakKeyDictionary),
    *(logging.Logger, logging.LoggerAdapter),
)
_INERT_ELSEWHERE = (("tqdm.std", "tqdm"), ("multiprocessing.synchronize", "SemLock"))
_DESCRIPTORS = (
    types.GetSetDescriptorType,
    types.MemberDescriptorType,
    types.MethodDescriptorType,
    types.WrapperDescriptorType,
    types.ClassMethodDescriptorType,
)
_FILES = (io.TextIOWrapper, io.BufferedReader, io.BufferedWriter, io.BufferedRandom, io.FileIO)
# Attributes of a Hugging Face stream that differ between processes.
_CONNECTIONS = {"_IterableDataset__hffs_cache", "_token_per_repo_id"}
_CACHED_FUNCTION = type(functools.cache(len))


def parts_of(value: Any, notes: WalkNotes) -> HashInputs:
    kind = type(value)
    if kind in (list, tuple):
        yield from data.of_members(value, notes)
    elif kind in (dict, types.MappingProxyType):
        yield from data.of_dict(value, notes)
    elif kind in (bytearray, memoryview):
        yield value if memoryview(value).contiguous else bytes(value)
    elif kind in (np.ndarray, np.memmap):
        yield from data.of_array(value, notes)
    elif kind is types.FunctionType:
        yield from code.of_function(value, notes)
    elif kind is types.MethodType:
        yield from code.of_method(value, notes)
    elif issubclass(kind, type):
        yield from code.of_class(value)
    elif issubclass(kind, types.ModuleType):
        yield from code.of_module(value)
    elif _is_a(value, "torch", "Tensor"):
        yield from data.of_tensor(value)
    elif not _is_inert(value):
        yield from _of_object(value, notes)


def _of_object(value: Any, notes: WalkNotes) -> HashInputs:
    kind = type(value)
    if kind in (types.BuiltinFunctionType, types.MethodWrapperType):
        yield from _of_builtin(value)
    elif kind in _DESCRIPTORS:
        yield value.__name__
        yield HashInput("", value.__objclass__)
    elif kind in (staticmethod, classmethod, _CACHED_FUNCTION):
        yield HashInput("", value.__wrapped__)
    elif issubclass(kind, property):
        yield HashInput("", (value.fget, value.fset))
    elif kind is types.CodeType:
        yield summarize(value).digest
    elif issubclass(kind, weakref.ref):
        yield HashInput("", value())
    elif issubclass(kind, PurePath):
        yield HashInput("", str(value))
    elif issubclass(kind, enum.Enum):
        yield HashInput("", (kind, value._name_, value._value_))
    elif issubclass(kind, (KeysView, ValuesView, ItemsView)):
        yield HashInput("", list(value))
    elif kind in (itertools.count, struct.Struct):
        yield repr(getattr(value, "format", value))
    elif issubclass(kind, _FILES):
        yield from _of_file(value)
    elif issubclass(kind, (queue.Queue, asyncio.Queue)):
        raise OpaqueError("what it will hold is not known")
    elif _is_a(value, "numba.core.dispatcher", "Dispatcher"):
        yield HashInput("", value.py_func)
    else:
        yield from _as_pickled(value, notes)


def _of_builtin(value: Any) -> HashInputs:
    module = getattr(value, "__module__", None)
    yield f"{library_of(module)} {module}.{value.__qualname__}"
    if module is not None and library_of(module) is None:  # The user's own extension.
        yield HashInput("", namespace(sys.modules.get(module)).get("__file__"))
    owner = value.__self__
    is_plumbing = type(owner).__name__.startswith(("PyCapsule", "pybind11_"))
    if not isinstance(owner, types.ModuleType) and not is_plumbing:
        yield HashInput("'self'", owner)


def _of_file(file: Any) -> HashInputs:
    mode = getattr(file, "mode", "")  # A text file over `gzip` has none.
    if not isinstance(mode, str) or not mode or "r" in mode or "+" in mode:  # Readable.
        if not stat.S_ISREG((status := os.fstat(file.fileno())).st_mode):
            raise OpaqueError("it is a stream")
        position = os.lseek(file.fileno(), 0, os.SEEK_CUR)
        form = mode, getattr(file, "encoding", None)
        yield ascii((file.name, form, status.st_size, status.st_mtime_ns, position))


def _as_pickled(value: Any, notes: WalkNotes) -> HashInputs:
    yield HashInput("", type(value))
    reducer = copyreg.dispatch_table.get(type(value))
    reduced = value.__reduce_ex__(4) if reducer is None else reducer(value)
    if isinstance(reduced, str):
        pickle.dumps(value)  # Raises unless that name leads to it.
        yield reduced
        return
    make, arguments, state, members, pairs = (*reduced, None, None, None)[:5]
    yield HashInput("", (make, arguments))
    if type(state) is dict and all(type(name) is str for name in state):
        if _is_a(value, "transformers.tokenization_utils_base", "PreTrainedTokenizerBase"):
            state = _without_last_call(state)
        for name in sorted(state.keys() - _CONNECTIONS):
            yield name
            yield HashInput(f".{name}", state[name], (value, name), (value, (name,)))
    else:
        yield HashInput("", state)
    yield from data.of_members(members or (), notes)
    yield from data.of_dict(dict(pairs or ()), notes)


def _without_last_call(tokenizer: dict[str, Any]) -> dict[str, Any]:
    """Without the padding and truncation, which each call to the tokenizer leaves behind."""
    state = tokenizer | {"deprecation_warnings": None}
    if hasattr(backend := state.get("_tokenizer"), "to_str"):
        settings = json.loads(backend.to_str())  # type: ignore[union-attr]
        state["_tokenizer"] = json.dumps(settings | {"padding": None, "truncation": None})
    return state


def _is_inert(value: Any) -> bool:
    # A global generator's state differs from run to run, and workers seed it for each call.
    return (
        issubclass(type(value), _INERT)
        or global_name_of(value) is not None
        or any(value is each for each in (sys.stdout, sys.stderr))
        or any(_is_a(value, *names) for names in _INERT_ELSEWHERE)
    )


def _is_a(value: Any, module: str, name: str) -> bool:
    return issubclass(type(value), namespace(sys.modules.get(module)).get(name, ()))
