"""Recognises the random generators of Python, NumPy and torch, and reads and sets their states."""

import _random
import pickle
import sys
import weakref
from typing import Any

from asyncpipe.engine.fields import namespace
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


def global_name_of(value: Any) -> str | None:
    """If it is one of the global generators, its name for `pkgutil.resolve_name`."""
    for module, name in _GLOBAL.items():
        if namespace(sys.modules.get(module)).get(name) is value is not None:
            return f"{module}:{name}"
    return None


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
        bits = _bits_of(target)
        bits.state, spawner = state
        if spawner is not None:
            bits.seed_seq.__init__(**spawner)


def reseed(generator: Any, seed: int) -> None:
    library = library_of(type(generator))
    if library == "random":
        _random.Random.seed(generator, seed)
    elif library == "torch":
        generator.manual_seed(seed % 2**63)
    else:
        bits = _bits_of(generator)
        bits.state = type(bits)(seed).state
        if hasattr(bits.seed_seq, "state"):
            bits.seed_seq.__init__(seed)  # In place, since it can't be replaced.


def _state_of(generator: Any) -> Any:
    library = library_of(type(generator))
    if library == "random":  # Through the base class, since a subclass's methods may be anything.
        return _random.Random.getstate(generator)
    if library == "torch":
        return generator.get_state()
    bits = _bits_of(generator)
    return bits.state, getattr(bits.seed_seq, "state", None)  # `spawn()` draws from the second.


def _bits_of(generator: Any) -> Any:
    return getattr(generator, "bit_generator", None) or generator._bit_generator
