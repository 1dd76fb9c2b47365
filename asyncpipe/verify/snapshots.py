"""Immutable copies of items, which can be compared, counted and shown whatever the items are.

`==` on the items would not do: it is elementwise on arrays, false on NaN, by identity on most
objects, and true of `1` and `1.0`.
"""

import dataclasses
import math
import sys
from collections.abc import Hashable, Iterable, Mapping, Set
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from asyncpipe.engine.hashing import blake2
from asyncpipe.errors import escaped

_MAX_KEPT_BYTES = 1 << 20  # Of a larger array, only a hash is kept.
_MAX_TEXT = 160
_ROUNDING = 1e-4
_TABLE_LIBRARIES = ("pandas", "polars", "pyarrow")


@dataclass(frozen=True, slots=True)
class Node:
    """A value other than an int, str, bytes or None."""

    kind: str  # The type, with an array's dtype and shape.
    data: Hashable = None
    members: tuple[tuple[str, "Snapshot"], ...] = ()  # Each with its accessor: `[0]`, `.name`.
    text: str = field(default="", compare=False)  # For display. Containers have none.
    array: Any = field(default=None, compare=False)  # A view of `data`.


Snapshot: TypeAlias = Node | int | str | bytes | None


def snapshot(value: Any, parents: tuple[int, ...] = ()) -> Snapshot:
    if value is None or type(value) in (int, str, bytes):
        return value  # type: ignore[no-any-return]
    kind = type(value).__name__
    if type(value) in (bool, float, complex):
        return Node(kind, repr(value), text=repr(value))
    if id(value) in parents:
        return Node("cycle", text="...")
    parents = (*parents, id(value))

    def node(members: Iterable[tuple[str, Any]], text: str = "") -> Node:
        parts = tuple((accessor, snapshot(member, parents)) for accessor, member in members)
        return Node(kind, members=parts, text=text)

    if isinstance(value, (list, tuple)):
        return node((f"[{index}]", member) for index, member in enumerate(value))
    if isinstance(value, Mapping):
        return node((f"[{key!r}]", value[key]) for key in sorted(value, key=repr))
    if isinstance(value, Set):
        return Node(kind, frozenset(snapshot(each, parents) for each in value), text=repr(value))
    if isinstance(value, memoryview):
        return _of_array(kind, np.asarray(value))
    if isinstance(value, (np.ndarray, np.generic)):
        if value.dtype.hasobject or np.ma.isMaskedArray(value):
            return node([(".tolist()", value.tolist())], repr(value))
        # A memory map is a plain array once it has come back from a worker.
        return _of_array("ndarray" if isinstance(value, np.memmap) else kind, np.asarray(value))
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        return _of_tensor(value, parents)
    if hasattr(value, "getbands") and not isinstance(value, type):  # A Pillow image.
        pixels = value.convert("RGBA") if value.mode == "P" else value
        return _of_array(f"Image in mode {value.mode}", np.asarray(pixels))
    return node(_contents(value), repr(value)[: _MAX_TEXT + 1])


def _contents(value: Any) -> list[tuple[str, Any]]:
    if hasattr(value, "__qualname__"):  # A class or a function.
        return [(".__qualname__", value.__qualname__)]
    if dataclasses.is_dataclass(value):
        names = [each.name for each in dataclasses.fields(value) if each.compare]
        return [(f".{name}", getattr(value, name)) for name in names]
    if type(value).__module__.partition(".")[0] in _TABLE_LIBRARIES:
        # Equal tables may lay out their memory differently.
        for method in ("to_pylist", "to_list", "to_dicts", "to_records"):
            if hasattr(value, method):
                return [(f".{method}()", getattr(value, method)())]
    try:
        reduced = value.__reduce_ex__(4)
    except Exception:  # It can't be pickled, so only its attributes can be seen.
        reduced = None, (), getattr(value, "__dict__", None)
    if isinstance(reduced, str):
        return [("", reduced)]
    _, args, state, items, pairs = (*reduced, None, None, None)[:5]
    attributes = state if isinstance(state, dict) else {"__getstate__()": state}
    return [
        *((f".{name}", attributes[name]) for name in sorted(attributes, key=str)),
        (".__reduce__()", (args, list(items or ()), list(pairs or ()))),
    ]


def _of_tensor(tensor: Any, parents: tuple[int, ...]) -> Snapshot:
    if tensor.is_nested:
        return snapshot(tensor.unbind(), parents)
    kind = f"{type(tensor).__name__} of {tensor.dtype}"
    tensor = tensor.dequantize() if tensor.is_quantized else tensor.detach().to_dense()
    try:
        return _of_array(kind, tensor.numpy(force=True), with_dtype=False)
    except TypeError:  # NumPy lacks bfloat16 and the 8-bit floats.
        return _of_array(kind, tensor.float().numpy(force=True), with_dtype=False)


def _of_array(kind: str, array: Any, with_dtype: bool = True) -> Node:
    kind = f"{kind}{f' of {array.dtype}' * with_dtype}, shape {array.shape}"
    if array.dtype.kind == "f":  # NaN has many bit patterns.
        array = np.where(np.isnan(array), array.dtype.type("nan"), array)
    if array.dtype.names or array.dtype == np.longdouble:  # Their padding bytes are arbitrary.
        return Node(kind, repr(array.tolist()), text=f"<{kind}>")
    data = array.tobytes()
    values = f": {array.tolist()}" if array.size <= 12 else ""
    if len(data) > _MAX_KEPT_BYTES or not data:
        return Node(kind, blake2(data, size=16).digest(), text=f"<{kind}>")
    view = np.frombuffer(data, array.dtype).reshape(array.shape)
    return Node(kind, data, text=f"<{kind}{values}>", array=view)


def show(value: Snapshot) -> str:
    """One short line."""
    if not isinstance(value, Node):
        text = repr(value[: _MAX_TEXT + 1] if isinstance(value, (str, bytes)) else value)
    elif not (text := value.text):
        members = value.members[: _MAX_TEXT // 3]
        if all(accessor == f"[{index}]" for index, (accessor, _) in enumerate(members)):
            text = ", ".join(show(member) for _, member in members)
        else:
            text = ", ".join(f"{accessor[1:-1]}: {show(member)}" for accessor, member in members)
        forms = {"list": "[{}]", "tuple": "({})", "dict": "{{{}}}"}
        text = forms.get(value.kind, value.kind + "({})").format(text)
    text = escaped(text)
    return text if len(text) <= _MAX_TEXT else f"{text[:_MAX_TEXT]}..."


@dataclass(frozen=True)
class Mismatch:
    path: str  # As in `["image"][0, 3]`.
    expected: str
    got: str
    is_rounding: bool = False


def first_difference(expected: Snapshot, got: Snapshot, path: str = "") -> Mismatch:
    """The innermost place at which two unequal snapshots first differ."""
    if isinstance(expected, (str, bytes)) and isinstance(got, type(expected)):
        pairs = enumerate(zip(expected, got, strict=False))
        start = next((index for index, (a, b) in pairs if a != b), min(len(expected), len(got)))
        if start > _MAX_TEXT // 8:
            return Mismatch(f"{path}[{start}:]", show(expected[start:]), show(got[start:]))
    if not (isinstance(expected, Node) and isinstance(got, Node) and expected.kind == got.kind):
        return Mismatch(path, show(expected), show(got))
    ours, theirs = dict(expected.members), dict(got.members)
    for accessor in ours | theirs:
        if accessor not in ours or accessor not in theirs:
            sides = (
                show(side[accessor]) if accessor in side else "nothing" for side in (ours, theirs)
            )
            return Mismatch(path + accessor, next(sides), next(sides))
        if ours[accessor] != theirs[accessor]:
            return first_difference(ours[accessor], theirs[accessor], path + accessor)
    if (a := expected.array) is not None and (b := got.array) is not None and a.ndim:
        unequal = np.argwhere((a != b) & ((a == a) | (b == b)))
        if len(unequal):
            at = tuple(unequal[0].tolist())
            close = a.dtype.kind == "f" and np.allclose(a, b, _ROUNDING, equal_nan=True)
            return Mismatch(f"{path}{list(at)}", str(a[at]), str(b[at]), close)
    close = expected.kind == "float" and math.isclose(
        float(expected.text), float(got.text), rel_tol=_ROUNDING
    )
    shown = show(expected), show(got)
    return Mismatch(path, shown[0], shown[1] + " with other data" * (shown[0] == shown[1]), close)
