"""Undoes what a step on padding has added to metrics, and to the user's own lists and totals."""

import copy
import inspect
import operator
import sys
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from types import FunctionType
from typing import Any

import numpy as np
import torch

from asyncpipe.bridge.analysis.names import is_script, is_user_module
from asyncpipe.bridge.analysis.paths import captured

_LARGEST_TOTAL = 1 << 20  # Elements. A larger array is the model's, and costly to copy.
_HOOKS = ("_step", "_batch_start", "_batch_end")
_DEPTH = 5
_NOT_THE_USERS = {*vars(torch.nn.Module()), "_trainer", "_current_fx_name", "_metric_attributes"}


class Snapshot:
    """Covers what `roots` hold, and the global and captured variables that their step hooks use."""

    def __init__(self, roots: Iterable[Any], only_metrics: bool) -> None:
        self._undo: list[Callable[[], object]] = []
        self._seen: set[int] = set()
        self._only_metrics = only_metrics
        self._metric: Any = getattr(sys.modules.get("torchmetrics"), "Metric", ())
        for root in roots:
            # Lightning's own callbacks count steps, not results, so they are left alone.
            if not type(root).__module__.startswith(("lightning.", "pytorch_lightning.")):
                self._visit_attributes(root, _DEPTH)
                for value in _named_by_hooks(root):
                    self._visit(value, _DEPTH)

    def add_metrics(self, metrics: Iterable[Any], empty: bool = False) -> None:
        for metric in metrics:
            self._undo.append(partial(setattr, metric, "_computed", None))
            for name, default in metric._defaults.items():
                state = getattr(metric, name)
                if isinstance(state, list):
                    self._undo.append(partial(_cut_state, metric, name, len(state)))
                else:
                    before = default.to(state.device) if empty else state
                    self._undo.append(partial(setattr, metric, name, before.clone()))

    def add_lists(self, *lists: list[Any]) -> None:
        self._undo += [partial(_refill, each, list(each)) for each in lists]

    def restore(self) -> None:
        for undo in self._undo:
            undo()

    def _visit(self, value: Any, depth: int) -> None:
        if id(value) in self._seen or not depth or isinstance(value, (str, bytes, int, float)):
            return
        self._seen.add(id(value))
        if isinstance(value, self._metric):
            self.add_metrics([value])
        if isinstance(value, (torch.Tensor, np.ndarray)):
            self._keep_array(value)
        elif isinstance(value, (list, deque, set, dict, tuple)):
            if not self._only_metrics and not isinstance(value, tuple):
                self._undo.append(partial(_refill, value, copy.copy(value)))
            for member in value.values() if isinstance(value, dict) else value:
                # Don't copy arrays in a list: they don't change, and may be all the outputs.
                if not isinstance(value, (list, deque)) or not hasattr(member, "shape"):
                    self._visit(member, depth - 1)
        elif isinstance(value, torch.nn.Module):
            for child in value.children():
                self._visit(child, depth)
        # Not a library's objects: they may hold connections and locks, which must not be put back.
        elif is_script(module := type(value).__module__) or is_user_module(module):
            self._visit_attributes(value, depth)

    def _visit_attributes(self, owner: Any, depth: int) -> None:
        self._seen.add(id(owner))
        held = getattr(owner, "__dict__", {})
        own = {name: value for name, value in held.items() if name not in _NOT_THE_USERS}
        for place, values in ((held, own), (held.get("_buffers", {}),) * 2):
            if not self._only_metrics:
                self._undo.append(partial(_rebind, place, dict(values)))
            for value in values.values():
                self._visit(value, depth - 1)
        for child in held.get("_modules", {}).values():
            self._visit(child, depth - 1)

    def _keep_array(self, value: Any) -> None:
        if self._only_metrics or np.prod(value.shape) > _LARGEST_TOTAL:
            return
        if type(value) is torch.Tensor and value.layout is torch.strided:
            if value.requires_grad or not value.untyped_storage().nbytes():
                return  # A parameter, which FSDP shows as a tensor and frees between steps.
            self._undo.append(partial(_refill_tensor, value, value.clone()))
        elif type(value) is np.ndarray and value.flags.writeable:
            self._undo.append(partial(np.copyto, value, value.copy()))


def _named_by_hooks(owner: Any) -> Iterable[Any]:
    for name in dir(type(owner)):
        hook = inspect.getattr_static(type(owner), name, None) if name.endswith(_HOOKS) else None
        if isinstance(hook, FunctionType):
            hook = inspect.unwrap(hook)
            yield from map(hook.__globals__.get, hook.__code__.co_names)
            yield from captured(hook).values()


def _rebind(attributes: dict[str, Any], before: dict[str, Any]) -> None:
    added = attributes.keys() - before.keys() - _NOT_THE_USERS
    for name in added:
        if not name.startswith("_"):  # Libraries set private ones, once, at a first call.
            del attributes[name]
    attributes.update(before)


def _refill(container: Any, before: Any) -> None:
    now, then = (c.values() if isinstance(c, dict) else c for c in (container, before))
    if len(now) == len(then) and all(map(operator.is_, now, then)):
        return  # Unchanged. Leave it alone, since another thread may be reading it.
    container.clear()
    (container.extend if isinstance(container, (list, deque)) else container.update)(before)


def _refill_tensor(tensor: torch.Tensor, before: torch.Tensor) -> None:
    if tensor.shape == before.shape and not torch.equal(tensor, before):
        tensor.detach().copy_(before)


def _cut_state(metric: Any, name: str, length: int) -> None:
    state = getattr(metric, name)
    # A rank with no samples needs an empty tensor of the right type and shape, to join the gather.
    joined = getattr(metric._reductions[name], "__name__", "") == "dim_zero_cat"
    empty = [each.new_empty((0, *each.shape[1:])) for each in state[:1] if joined and not length]
    setattr(metric, name, state[:length] + empty)
