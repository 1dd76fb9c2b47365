"""Reads a module's source, to learn what values its variables get when it is imported.

If a variable differs between the parent and a worker, either the program has set it, and it must
be sent, or each import gives another value, as with `os.getpid()`. The source tells which.
"""

import ast
import sys
import tokenize
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

from asyncpipe.bridge.analysis.names import is_user_module

_DIFFER_BY_PROCESS = frozenset(
    {"getpid", "getppid", "current_process", "get_ident", "id", "modules", "_xoptions"}
    | {"os.open", "fileno", "mkdtemp", "mkstemp", "TemporaryDirectory", "NamedTemporaryFile"}
    | {"random", "rand", "randn", "randint", "default_rng", "secrets", "urandom", "uuid1", "uuid4"}
    | {"time", "time_ns", "monotonic", "perf_counter", "now", "get_num_threads"}
)
_DIFFER_BY_HOST = frozenset({"__file__", "gethostname", "getcwd", "cwd", "home", "expanduser"})


class ImportTime(NamedTuple):
    literal: frozenset[str] = frozenset()  # Names that are set to a literal, such as None or {}.
    varying: frozenset[str] = frozenset()  # Set to what differs by process, such as its id.
    borrowed: frozenset[str] = frozenset()  # Imported from an installed package.


def import_time(module: str, other_host: bool) -> ImportTime:
    return _read(getattr(sys.modules.get(module), "__file__", None), other_host)


@lru_cache(maxsize=256)
def _read(file: str | None, other_host: bool) -> ImportTime:
    statements: list[ast.AST] = []
    with suppress(OSError, SyntaxError, ValueError), tokenize.open(file or "") as source:
        statements = list(ast.parse(source.read()).body)
    sources = _DIFFER_BY_PROCESS | _DIFFER_BY_HOST if other_host else _DIFFER_BY_PROCESS
    literal: set[str] = set()
    varying: set[str] = set()
    borrowed: set[str] = set()
    while statements:
        match node := statements.pop(0):
            case ast.ImportFrom(module=home, level=0) if not is_user_module(home):
                borrowed.update(each.asname or each.name for each in node.names)
            case ast.FunctionDef(name=name):
                varying.update([name] * bool(_names(node) & (sources | varying)))
            case ast.Assign([ast.Tuple(left)], ast.Tuple(right)) if len(left) == len(right):
                statements[:0] = [ast.Assign([a], b) for a, b in zip(left, right, strict=True)]
            case ast.Assign(value=value) | ast.AnnAssign(value=value) if value is not None:
                sides = node.targets if isinstance(node, ast.Assign) else [node.target]
                targets = {
                    each.id
                    for side in sides
                    for each in ast.walk(side)
                    if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store)
                }
                literal.update(() if _names(value) else targets)
                varying.update(targets if _names(value) & (sources | varying) else ())
            case _:  # Look inside blocks and classes. A class's attributes go by their bare names.
                inner = ast.iter_child_nodes(node)
                statements[:0] = [n for n in inner if isinstance(n, (ast.stmt, ast.ExceptHandler))]
    return ImportTime(frozenset(literal), frozenset(varying), frozenset(borrowed))


def _names(tree: ast.AST) -> set[str]:
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Name):
            names.add(node.id)
        elif isinstance(node, ast.Attribute):
            names |= {node.attr, f"{getattr(node.value, 'id', '')}.{node.attr}"}
    return names
