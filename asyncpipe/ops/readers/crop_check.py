"""Refuses images of one sample whose random crops are drawn in different stages."""

from functools import partial
from typing import Any

from asyncpipe.decoders import _image
from asyncpipe.decoders._fields import Decode
from asyncpipe.engine.stage import Stage
from asyncpipe.engine.traits import Flow
from asyncpipe.errors import UsageError
from asyncpipe.ops.transform.mapping import Map


def check_crops(stage: Stage[Any]) -> str | None:
    """The name of a stage, up to this one, that crops or flips at random."""
    names = [name for name in map(check_crops, stage.inputs) if name is not None]
    # The inputs of a mix or a concat are other samples, as are those of an unpaired zip.
    if stage.traits.flow is Flow.MERGE or not getattr(stage, "paired", True):
        del names[1:]
    if isinstance(stage, Map) and _crops_at_random(stage.fn):
        names.append(stage.name)
    if len(names) > 1:
        raise UsageError(
            f"'{names[0]}' and '{names[1]}' both crop or flip at random. Each stage has its own "
            "draws, so a photo and its mask or target would not line up. Give both decoders to one "
            "decode(), after any zip(). If the images are unrelated, give the zip paired=False, or "
            "call one decoder from a function of your own, as in map(lambda data: decoder(data))."
        )
    return names[0] if names else None


def _crops_at_random(fn: Any) -> bool:
    if isinstance(fn, Decode):
        return any(map(_crops_at_random, fn.decoders))
    if isinstance(fn, partial) and fn.func is _image.as_tensor:
        return _crops_at_random(fn.args[0])
    return isinstance(fn, partial) and fn.func is _image.decode and fn.keywords["recipe"].is_random
