"""Recognises the random generators of Python, NumPy and torch, and reads and sets their states."""

import _random
import pickle
import sys
import weakref
from pkgutil import resolve_name
from typing import Any

from asyncpipe.engine.hashing import blake2

_KINDS = {
    "_random.Random": "random",
    "numpy.random._generator.Generator": "numpy",
    "numpy.random.mtrand.RandomState": "numpy",
    "torch._C.Generator": "torch",
}
_GLOBAL = {"random": "_inst", "numpy.random.mtrand": "_rand", "torch": "default_generator"}

_libraries: weakref.WeakKeyDictionary[type, str] = weakref.WeakKeyDictionary()


def library_of(cls: type) -> str:
    """Empty if its instances are not generators."""
    if (library := _libraries.get(cls)) is None:
        names = (f"{base.__module__}.{base.__name__}" for base in cls.__mro__)
        library = _libraries[cls] = next((_KINDS[name] for name in names if name in _KINDS), "")
    return library


def reduce_global(generator: Any) -> Any:
    """By name, if it is a global one: `from random import randint` binds a method of it, and a copy
    would not be seeded for each call."""
    for module, name in _GLOBAL.items():
        if getattr(sys.modules.get(module), name, None) is generator:
            return resolve_name, (f"{module}:{name}",)
    return NotImplemented


def digest_of_state(generator: Any) -> int:
    state = _state_of(generator)
    if library_of(type(generator)) == "torch":
        state = state.numpy().tobytes()
    return int.from_bytes(blake2(pickle.dumps(state, 5), size=16).digest())


def copy_state(source: Any, target: Any) -> None:
    library, state = library_of(type(target)), _state_of(source)
    if library == "random":
        _random.Random.setstate(target, state)
    elif library == "torch":
        target.set_state(state)
    else:
        _bits_of(target).state = state


def reseed(generator: Any, seed: int) -> None:
    library = library_of(type(generator))
    if library == "random":
        _random.Random.seed(generator, seed)
    elif library == "torch":
        generator.manual_seed(seed % 2**63)
    else:
        bits = _bits_of(generator)
        bits.state = type(bits)(seed).state


def _state_of(generator: Any) -> Any:
    library = library_of(type(generator))
    if library == "random":  # Through the base class, since a subclass's methods may be anything.
        return _random.Random.getstate(generator)
    return generator.get_state() if library == "torch" else _bits_of(generator).state


def _bits_of(generator: Any) -> Any:
    return getattr(generator, "bit_generator", None) or generator._bit_generator
