"""Makes DALI pipelines of a user's graph, and runs them so that they keep no state.

All that is not DALI's public API is used in this file.
"""

import ctypes
import importlib
import inspect
import os
import re
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

from asyncpipe import arguments
from asyncpipe.engine import machine
from asyncpipe.engine.fields import Field
from asyncpipe.errors import MissingPackageError, UsageError

_INSTALL = "pip install --upgrade nvidia-dali-cuda120, or the build for your version of CUDA"

try:
    nvidia_dali: Any = importlib.import_module("nvidia.dali")
except ImportError as error:
    raise MissingPackageError(f"asyncpipe.adapters.dali needs a package: {_INSTALL}") from error

Name: TypeAlias = Field | None  # None is the whole batch.

# A batch goes in and comes out before the next, since the loader's own queues do the prefetching.
# The seed only gives each operator its key: the loader's seed goes into the counters.
_FIXED = {
    "seed": 0,
    "prefetch_queue_depth": 1,
    "exec_async": True,
    "exec_pipelined": True,
    "exec_dynamic": True,
    "enable_checkpointing": True,
    "checkpoint": None,
}
_OURS = (*_FIXED, "batch_size", "device_id", "num_threads")
# In a checkpoint, the counter that follows a random operator's key.
_COUNTER = re.compile(rb"(?<=Philox_[0-9A-F]{16}_)[0-9A-F]{16}:[0-9A-F]{16}")


@dataclass(frozen=True)
class DaliGraph:
    """The user's function, and what it is fed."""

    function: Callable[..., Any]
    fields: tuple[Name, ...]
    num_threads: int | None

    def check(self, has_gpu: bool) -> tuple[Name, ...]:
        """Refuses what can't run or can't be resumed, and returns its outputs. It uses no CUDA."""
        if isinstance(self.function, nvidia_dali.Pipeline):
            raise TypeError("Pass the function that defines DALI's pipeline, without calling it.")
        arguments.plain_function("graph", self.function)
        signature = inspect.signature(self.function)
        try:
            signature.bind(*self.fields)
        except TypeError as error:
            raise TypeError(
                f"The graph must take a node for each field, here {len(self.fields)}: {error}. "
                "Bind its other arguments with functools.partial."
            ) from None
        if self._is_decorated and (
            taken := [name for name in _OURS if name in signature.parameters]
        ):
            raise TypeError(f"The graph's parameter {taken[0]!r} hides DALI's option. Rename it.")
        pipeline, _, outputs = self.define(1, None)
        nodes = [*pipeline._graph_out, *(n for op in pipeline._ops for n in op.inputs + op.outputs)]
        if not has_gpu and any(node.device == "gpu" for node in nodes):
            raise ValueError('The graph has "mixed" or "gpu" operators, so pass device="cuda".')
        return outputs

    def define(self, size: int, gpu: int | None) -> tuple[Any, dict[str, int], tuple[Name, ...]]:
        """A pipeline that is not yet built, the field's number by each input, and its outputs."""
        names = [f"asyncpipe_{number}" for number in range(len(self.fields))]
        nodes = [nvidia_dali.fn.external_source(name=name, no_copy=True) for name in names]
        factory = self.function
        if not self._is_decorated:
            factory = nvidia_dali.pipeline_def(lambda *given: self.function(*given))
        threads = {} if self.num_threads is None else {"num_threads": self.num_threads}
        pipeline = factory(*nodes, batch_size=size, device_id=gpu, **threads, **_FIXED)
        if (pipeline.num_threads or 0) < 1:
            pipeline._num_threads = machine.cores()
        with pipeline:  # Asking for its id makes a node this pipeline's, as a checkpoint requires.
            _ = [node.source.id for node in nodes]
        outputs = self._named(pipeline._graph_out)
        pipeline.set_outputs(*outputs.values())
        pipeline._build_graph()
        for op in pipeline._ops:
            if op.name not in names:
                _require_no_state(op._op)
        used = {op.name for op in pipeline._ops}
        if not (inputs := {name: n for n, name in enumerate(names) if name in used}):
            raise ValueError("The graph's outputs must be made from the nodes that it is given.")
        return pipeline, inputs, tuple(outputs)

    @property
    def _is_decorated(self) -> bool:
        function = self.function
        while isinstance(function, partial):
            function = function.func
        return hasattr(function, "_is_pipeline_def")

    def _named(self, results: Sequence[Any]) -> dict[Name, Any]:
        if len(results) == 1 and isinstance(results[0], list):
            results = results[0]
        if len(results) == 1 and isinstance(results[0], Mapping):
            outputs = dict(results[0])
        elif len(results) == len(self.fields):
            outputs = dict(zip(self.fields, results, strict=True))
        else:
            raise ValueError(
                f"The graph takes {len(self.fields)} and returns {len(results)} nodes. Return one "
                "for each field, or a dict of them by the field to set."
            )
        for node in outputs.values():
            if not isinstance(node, nvidia_dali.data_node.DataNode):
                raise TypeError(f"The graph must return DALI's nodes, not a {type(node).__name__}.")
        return outputs


def _require_no_state(operator: Any) -> None:
    schema = operator.schema
    if not hasattr(schema, "HasRandomStateArg"):
        raise MissingPackageError(f"DALI {nvidia_dali.__version__} is too old: {_INSTALL}")
    if schema.IsStateful() and not schema.HasRandomStateArg():
        raise ValueError(
            f"DALI's {schema.OperatorName()} operator has a position of its own, which no state "
            "would hold. Read that data in the asyncpipe pipeline, and name it in field=."
        )


def _states_of(operator: str, checkpoint: bytes) -> list[bytes]:
    """There is none for one that DALI has merged with its twin. A checkpoint is a protobuf."""
    name = operator.encode()
    start = re.escape(b"\n%c%s\x12" % (min(len(name), 255), name))
    found = re.finditer(start + b"(.)", checkpoint, re.DOTALL)
    return [checkpoint[each.end() :][: each[1][0]] for each in found]


class BuiltGraph:
    """A DALI pipeline for batches of up to `size`. It can't be run again after an error."""

    def __init__(self, graph: DaliGraph, size: int, gpu: int | None) -> None:
        self.size = size
        self._pipeline, self._inputs, self._outputs = graph.define(size, gpu)
        _built.add(self)
        try:
            self._checkpoint = _COUNTER.split(saved := self._pipeline.checkpoint())
            # An operator whose counter is not found would repeat its draws in every batch.
            names = [op.name for op in self._pipeline._ops if op._op.schema.HasRandomStateArg()]
            states = [state for name in names for state in _states_of(name, saved)]
            if names and (len(self._checkpoint) == 1 or not all(map(_COUNTER.search, states))):
                raise UsageError(
                    f"The random operators of DALI {nvidia_dali.__version__} can't be seeded for "
                    "each batch, so a resume would not be exact. Install DALI 2.4."
                )
        except BaseException:
            self.close()
            raise

    def run(self, columns: Sequence[Any], seed: int) -> dict[Name, Any]:
        """Its finished outputs, which may share memory with `columns` or with later outputs.

        Each random operator's counter is set to `seed`, of 128 bits. Their keys are left as they
        are, so two that the user has given one seed still draw alike.
        """
        if len(self._checkpoint) > 1:
            counter = b"%016X:%016X" % divmod(seed, 1 << 64)
            self._pipeline._pipe.RestoreFromSerializedCheckpoint(counter.join(self._checkpoint))
        outputs = self._pipeline.run(**{name: columns[n] for name, n in self._inputs.items()})
        return dict(zip(self._outputs, outputs, strict=True))

    def close(self) -> None:
        """Ends its threads now, even if a traceback still refers to it."""
        self._pipeline._shutdown()

    def forget(self) -> None:
        """For a fork, which lacks the threads that freeing it would wait for."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._pipeline._pipe))
        self._pipeline._pipe = None


def _after_fork() -> None:
    for built in list(_built):
        built.forget()


_built: weakref.WeakSet[BuiltGraph] = weakref.WeakSet()
os.register_at_fork(after_in_child=_after_fork)
