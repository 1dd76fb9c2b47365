"""What a code object does, and how it uses the names that it takes from outside.

Any pattern that is not recognised counts as a use of the whole value, which is always safe.
"""

import hashlib
from collections import defaultdict
from functools import lru_cache
from types import CodeType
from typing import Any, NamedTuple

from asyncpipe.engine.bytecode import ATTRIBUTE_LOADS, Import, imports, instructions

_GLOBAL_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
_SIMPLE_LOADS = ("LOAD_CONST", "LOAD_SMALL_INT", "LOAD_FAST", "LOAD_GLOBAL", "LOAD_DEREF")
_ASSIGNMENTS = ("STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR")


class Access(NamedTuple):
    is_item: bool  # `["key"]`, and not `.key`.
    key: Any


class Use(NamedTuple):
    path: tuple[Access, ...]
    writes: bool  # Whether it only assigns to that path, as in `counts["calls"] += 1`.


class CodeSummary(NamedTuple):
    digest: bytes  # Ignores the name, the file, line numbers and the docstring.
    globals: dict[str, list[Use]]
    variables: dict[str, list[Use]]  # Its arguments, locals and closure variables.
    imports: list[Import]
    strings: list[str]
    names: set[str]
    assigned: set[str]


class _Op(NamedTuple):
    name: str
    argument: Any
    text: str = ""


@lru_cache(maxsize=4096)
def summarize(code: CodeType) -> CodeSummary:
    """Includes the functions and comprehensions that are nested in it."""
    ops = [_Op(each.opname, each.argval, each.argrepr) for each in instructions(code)]
    counts = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount
    flags = code.co_flags & 0x2AC  # Star arguments, and the kinds of generator and coroutine.
    shape = counts, flags, code.co_varnames, code.co_exceptiontable
    hasher = hashlib.sha256(repr(shape).encode())
    found = CodeSummary(
        b"", defaultdict(list), defaultdict(list), imports(code), [], set(code.co_names), set()
    )
    for at, op in enumerate(ops):
        if isinstance(op.argument, CodeType):
            hasher.update(_include(found, op.argument))
            continue
        hasher.update(ascii((op.name, _canonical(op.argument))).encode())
        if op.name in _GLOBAL_LOADS:
            found.globals[op.argument].append(_use(ops, at))
        elif op.name.startswith(("LOAD_FAST", "LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT")):
            found.variables[op.argument].append(_use(ops, at))
        elif op.name in _ASSIGNMENTS:
            found.assigned.add(op.argument)
        elif op.name == "LOAD_CONST":
            members = op.argument if type(op.argument) is tuple else [op.argument]
            found.strings.extend(each for each in members if type(each) is str)
    return found._replace(digest=hasher.digest())


def _include(found: CodeSummary, nested: CodeType) -> bytes:
    inner = summarize(nested)
    for name, uses in inner.globals.items():
        found.globals[name] += uses
    for name in nested.co_freevars:
        found.variables[name] += inner.variables.get(name, [])
    found.imports.extend(inner.imports)
    found.strings.extend(inner.strings)
    found.names.update(inner.names)
    found.assigned.update(inner.assigned)
    return inner.digest


def _canonical(constant: Any) -> Any:
    if isinstance(constant, frozenset):
        return sorted(ascii(_canonical(each)) for each in constant)
    return tuple(map(_canonical, constant)) if type(constant) is tuple else constant


def _use(ops: list[_Op], at: int) -> Use:
    """How the variable that is loaded at `ops[at]` is used."""
    variable, path = ops[at].argument, []
    while True:
        first, second, third = [*ops[at + 1 : at + 4], *[_Op("", None)] * 3][:3]
        if first.name in ATTRIBUTE_LOADS:
            path.append(Access(False, first.argument))
            at += 1
        elif first.name == "LOAD_CONST" and (second.name == "BINARY_SUBSCR" or second.text == "[]"):
            path.append(Access(True, first.argument))
            at += 2
        else:
            break
    copies_pair = second[:2] == third[:2] == ("COPY", 2)
    counts = second.text == "+=" and third.name in _ASSIGNMENTS[:2] and third.argument == variable
    writes = (
        first.name == "STORE_ATTR"
        or (first[:2] == ("COPY", 1) and second.name == "LOAD_ATTR")
        or (first.name in _SIMPLE_LOADS and (second.name == "STORE_SUBSCR" or copies_pair))
        or (first.name in _SIMPLE_LOADS and counts and not path)
    )
    return Use(tuple(path), writes)
