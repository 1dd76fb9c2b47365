"""Finds what in a value can't be pickled, and where it is held."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

from asyncpipe.bridge.analysis.names import names_in
from asyncpipe.bridge.analysis.paths import captured, members

_MAX_VISITED = 10_000


def culprit(parts: Iterable[tuple[str, Any]], dump: Callable[[Any], object]) -> str | None:
    """Describes the innermost object in these named values that `dump` refuses, with its path."""
    seen: dict[int, Any] = {}

    def search(value: Any, path: str) -> str | None:
        if id(value) in seen or len(seen) > _MAX_VISITED:
            return None
        try:
            dump(value)
            return None
        except Exception as error:
            reason = f"{path} is a {type(value).__name__} ({error})."
        seen[id(value)] = value
        inner = (search(part, f"{path} > {name}") for name, part in _parts(value))
        return next(filter(None, inner), reason)

    return next(filter(None, (search(value, name) for name, value in parts)), None)


def _parts(value: Any) -> Iterable[tuple[str, Any]]:
    if type(value).__module__.startswith("multiprocessing."):
        return []
    if inspect.isfunction(value):
        used = set(names_in(value.__code__).globals) & value.__globals__.keys()
        held = captured(value) | {name: value.__globals__[name] for name in sorted(used)}
        return [(f"its variable {name!r}", part) for name, part in held.items()]
    if isinstance(value, partial):
        return [("func", value.func), ("args", value.args), *value.keywords.items()]
    if inspect.ismethod(value):
        return [("self", value.__self__), ("its function", value.__func__)]
    if isinstance(value, (Mapping, list, tuple)):
        pairs = value.items() if isinstance(value, Mapping) else enumerate(value)
        return ((f"[{key!r}]", part) for key, part in pairs)
    own = [(f".{name}", part) for name, part in members(value).items() if name[-2:] != "__"]
    return own if isinstance(value, type) else [*own, ("its class", type(value))]
