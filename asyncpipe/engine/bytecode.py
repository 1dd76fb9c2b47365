"""Reads the user's bytecode and variables in one form, whatever the version of Python."""

import dis
import inspect
import sys
from bisect import bisect_right
from collections.abc import Iterable
from dis import Instruction
from functools import lru_cache
from itertools import pairwise
from types import CodeType, FrameType
from typing import Any, NamedTuple

DottedName = tuple[str, ...]  # `a.b` is ("a", "b"), and `f().b` is ("", "b").

ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")


class Import(NamedTuple):
    module: str  # With a dot in front for each level up.
    names: tuple[str, ...]  # Empty for `import module`.


@lru_cache(maxsize=64)
def instructions(code: CodeType) -> list[Instruction]:
    """Without `EXTENDED_ARG`, and with the pairs that Python 3.13 fuses split in two again."""
    found = []
    for each in dis.get_instructions(code):
        if each.opname.count("_FAST") == 2:
            first = "STORE_FAST" if each.opname.startswith("STORE") else "LOAD_FAST"
            second = "STORE_FAST" if each.opname.endswith("STORE_FAST") else "LOAD_FAST"
            halves = zip((first, second), each.argval, strict=True)
            found += [each._replace(opname=name, argval=value) for name, value in halves]
        elif each.opname == "KW_NAMES":  # Python 3.11 leaves its value out.
            found.append(each._replace(argval=code.co_consts[each.arg or 0]))
        elif each.opname != "EXTENDED_ARG":
            found.append(each)
    return found


def variables(frame: FrameType) -> dict[str, Any]:
    """A copy of its local ones, or none if reading them would change what its `locals()` gave."""
    return {} if hides_variables(frame.f_code) else {**frame.f_locals}


def release_variables(frame: FrameType) -> None:
    """Empties the frame's cached copy of them, which would keep deleted ones alive."""
    code = frame.f_code
    # After a trace function, Python writes that copy back into the variables.
    may_be_traced = frame.f_trace or running_at(code, frame.f_lasti).opname == "RESUME"
    if _caches_variables(code) and not (may_be_traced or hides_variables(code)):
        frame.f_locals.clear()


@lru_cache(maxsize=256)
def hides_variables(code: CodeType) -> bool:
    """Whether it calls `locals()` or `vars()`, and `f_locals` would rewrite that very dict."""
    if not _caches_variables(code) or {"locals", "vars"}.isdisjoint(code.co_names):
        return False
    pairs = pairwise(instructions(code))
    called = (a.argval for a, b in pairs if a.opname == "LOAD_GLOBAL" and "CALL" in b.opname)
    return any(name in ("locals", "vars") for name in called)


def _caches_variables(code: CodeType) -> bool:
    return sys.version_info < (3, 13) and bool(code.co_flags & inspect.CO_OPTIMIZED)


def running_at(code: CodeType, offset: int) -> Instruction:
    """The instruction that a frame's `f_lasti` means. It may point at a cache entry after it."""
    ops = instructions(code)
    return ops[max(bisect_right(ops, offset, key=lambda each: each.offset) - 1, 0)]


def span(instruction: Instruction) -> tuple[tuple[int, int], tuple[int, int]]:
    """The line and column at which its source begins, and those at which it ends."""
    line, last_line, column, last_column = (n or 0 for n in instruction.positions or (0,) * 4)
    return (line, column), (last_line, last_column)


def line_of(instruction: Instruction) -> int:
    return span(instruction)[0][0]


def dotted_names(code: Iterable[Instruction]) -> list[tuple[int, DottedName]]:
    """Each name that it loads, with the line on which that begins."""
    found: list[tuple[int, DottedName]] = []
    follows_a_name = False
    for each in code:
        is_name = "LOAD_" in each.opname and each.opname != "LOAD_CONST"
        if each.opname in ATTRIBUTE_LOADS:
            line, start = found.pop() if follows_a_name else (line_of(each), ("",))
            found.append((line, (*start, each.argval)))
        elif is_name:
            found.append((line_of(each), (str(each.argval),)))
        follows_a_name = is_name
    return found


def imports(code: CodeType) -> list[Import]:
    ops = instructions(code)
    return [
        Import("." * level.argval + each.argval, names.argval or ())
        for level, names, each in zip(ops, ops[1:], ops[2:], strict=False)
        if each.opname == "IMPORT_NAME"
    ]
