"""Decodes and augments a pipeline's batches with NVIDIA DALI, on the GPU or the CPU."""

from collections.abc import Callable, Sequence
from typing import Any

from asyncpipe import arguments
from asyncpipe.adapters.dali.graph import DaliGraph
from asyncpipe.adapters.dali.stage import DaliStep, batch_size_of, is_uncollated
from asyncpipe.adapters.torch.dataset import TorchDataset
from asyncpipe.adapters.torch.device import parsed_device
from asyncpipe.engine.fields import Field
from asyncpipe.engine.skips import OnError
from asyncpipe.engine.stage import Stage

__all__ = ["to_torch"]


def to_torch(
    pipe: Any,
    graph: Callable[..., Any],
    *,
    field: Field | Sequence[Field] | None = None,
    ragged: bool | Field | Sequence[Field] = False,
    num_threads: int | None = None,
    on_error: OnError = "raise",
    **options: Any,
) -> TorchDataset[Any]:
    """`pipe.to_torch(**options)`, with each batch run through DALI on its way to the loop.

        def decode(jpegs):
            return fn.resize(fn.decoders.image(jpegs, device="mixed"), size=(224, 224))

        dataset = dali.to_torch(pipe.batch(256).collate(), decode, field="image", device="cuda")

    Args:
        graph: A function of DALI operators, with or without `@pipeline_def`. It is given a node
            for each `field`, and returns one for each, or a dict of nodes by the field to set.
        field: The field or fields that DALI is fed. With None it is fed the whole batch.
        ragged: The outputs whose samples may differ in shape, or True for all. Each arrives as a
            list of tensors.
        num_threads: DALI's threads. By default `@pipeline_def`'s, or this rank's cores.
        on_error: As in `map`. A sample that is skipped is taken out of its batch, in every field.
    """
    if not isinstance(stage := getattr(pipe, "_stage", None), Stage):
        raise TypeError(f"dali.to_torch() takes an ap.Pipeline first, not a {type(pipe).__name__}.")
    fields = (None,) if field is None else _fields("field", field)
    if field is not None and is_uncollated(stage):
        raise ValueError("field= names a field of a collated batch. Put collate() after batch().")
    arguments.error_policy(on_error)
    device = options.get("device")
    checked = DaliGraph(graph, fields, arguments.positive_or_none("num_threads", num_threads))
    outputs = checked.check(has_gpu=device is not None and parsed_device(device).type == "cuda")
    lists = (outputs if ragged else ()) if isinstance(ragged, bool) else _fields("ragged", ragged)
    if unknown := [name for name in lists if name not in outputs]:
        raise ValueError(f"ragged= names {unknown[0]!r}, but the graph gives {list(outputs)}.")
    step = DaliStep(checked, frozenset(lists), batch_size_of(stage), on_error)
    dataset: TorchDataset[Any] = pipe.to_torch(**options, last_step=step)
    return dataset


def _fields(argument: str, value: Any) -> tuple[Field, ...]:
    fields = tuple(value) if isinstance(value, (list, tuple)) else (value,)
    if any(isinstance(each, bool) or not isinstance(each, (str, int)) for each in fields):
        raise TypeError(f"{argument} must be a name, a position or a list of them, not {value!r}.")
    if not fields or len(set(fields)) < len(fields):
        raise ValueError(f"{argument} must name one or more different fields, not {value!r}.")
    return fields
