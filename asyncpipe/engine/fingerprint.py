"""What tells one source of data from another, the same in every process."""

import os
import zlib
from collections.abc import Mapping
from functools import partial
from types import FunctionType, MethodType
from typing import Any

_MAX_DEPTH = 6


def fingerprint(value: Any, depth: int = _MAX_DEPTH) -> int:
    """Of plain data, all of it. Of a function or an object, its name and the text and flags that
    it holds, such as a path: its numbers and lists may be counters, which change as it is used."""
    parts: list[Any]
    if isinstance(value, (str, bytes, int, float, range, os.PathLike, type(None))):
        return zlib.crc32(value if isinstance(value, bytes) else ascii(value).encode())
    if hasattr(value, "tobytes") and not getattr(getattr(value, "dtype", None), "hasobject", False):
        return zlib.crc32(value.tobytes())
    if isinstance(value, Mapping):
        parts = list(value.items())
    elif isinstance(value, (list, tuple)) or hasattr(value, "tolist"):
        parts = [value.tolist()] if hasattr(value, "tolist") else list(value)
    elif isinstance(value, partial):
        parts = [value.func, _settings([*value.args, *value.keywords.values()])]
    elif isinstance(value, MethodType):
        parts = [value.__name__, value.__self__]
    elif isinstance(value, FunctionType):
        code, cells = value.__code__, [cell.cell_contents for cell in value.__closure__ or ()]
        parts = [value.__name__, code.co_names, _settings([*code.co_consts, *cells])]
    else:
        name = getattr(value, "__name__", None) or type(value).__name__
        parts = [
            name,
            getattr(value, "url", None),
            _settings(getattr(value, "__dict__", {}).values()),
        ]
    crc = 0
    for part in parts if depth else ():
        crc = zlib.crc32(fingerprint(part, depth - 1).to_bytes(4), crc)
    return crc


def _settings(values: Any) -> list[Any]:
    return [value for value in values if isinstance(value, (str, bool, os.PathLike))]
