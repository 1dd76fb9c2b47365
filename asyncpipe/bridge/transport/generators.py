"""Recognises random generators as they are pickled, and imports none of their modules."""

import sys
import weakref
from pkgutil import resolve_name
from typing import Any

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
