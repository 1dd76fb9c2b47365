"""Refuses random crops or clips of one sample that are drawn in different stages."""

from collections.abc import Callable, Iterable
from functools import partial
from inspect import getattr_static
from itertools import islice
from types import FunctionType, MethodType
from typing import Any, TypeAlias

from asyncpipe.bridge.analysis.names import names_in
from asyncpipe.bridge.analysis.paths import captured
from asyncpipe.decoders import _image
from asyncpipe.decoders._fields import Decode
from asyncpipe.decoders._video import VideoDecoder
from asyncpipe.engine.fields import namespace
from asyncpipe.engine.stage import Stage
from asyncpipe.engine.traits import Flow
from asyncpipe.errors import UsageError
from asyncpipe.ops.readers.fetch_clips import ClipFetcher
from asyncpipe.ops.transform.mapping import Map

_Test: TypeAlias = Callable[[Any], bool]

_DEEPEST, _MOST_MEMBERS = 4, 16


def check_crops(stage: Stage[Any]) -> None:
    _drawing_stage(stage, _is_random_crop, "crop or flip", "a photo and its mask or target")
    _drawing_stage(stage, _is_random_clip, "choose clips", "two videos of one scene")


def _drawing_stage(stage: Stage[Any], draws: _Test, what: str, pair: str) -> str | None:
    """The name of a stage, up to this one, with a decoder that `draws`."""
    found = (_drawing_stage(above, draws, what, pair) for above in stage.inputs)
    names = [name for name in found if name is not None]
    # The inputs of a mix or a concat are other samples, as are those of an unpaired zip.
    if stage.traits.flow is Flow.MERGE or not getattr(stage, "paired", True):
        del names[1:]
    if isinstance(stage, Map) and _calls(stage.fn, draws):
        names.append(stage.name)
    if len(names) > 1:
        raise UsageError(
            f"'{names[0]}' and '{names[1]}' both {what} at random. Each stage has its own "
            f"draws, so {pair} would not line up. Give both decoders to one decode(), after any "
            "zip(). For two views, call the decoder twice in one function. If they are unrelated, "
            "give the zip paired=False."
        )
    return names[0] if names else None


def _is_random_crop(fn: Any) -> bool:
    return type(fn) is partial and fn.func is _image.decode and fn.keywords["recipe"].is_random


def _is_random_clip(fn: Any) -> bool:
    return type(fn) is VideoDecoder and fn.is_random


def _calls(fn: Any, draws: _Test, depth: int = _DEEPEST) -> bool:
    if draws(fn):
        return True
    if type(fn) is ClipFetcher:  # It draws for the `decode` that follows it.
        return False
    return depth > 0 and any(_calls(each, draws, depth - 1) for each in _called_by(fn))


def _called_by(fn: Any) -> list[Any]:
    """The callables that it holds, or that its code names."""
    held: list[Any] = []
    if type(fn) is Decode:
        held = fn.decoders
    elif type(fn) is partial:
        held = [fn.func, *fn.args, *fn.keywords.values()]
    elif type(fn) is FunctionType:
        held = [*captured(fn).values(), *map(fn.__globals__.get, names_in(fn.__code__).globals)]
    elif type(fn) is MethodType and type(fn.__func__) is FunctionType:
        names = names_in(fn.__func__.__code__).loaded
        held = [fn.__func__, *map(namespace(fn.__self__).get, names)]
    elif type(call := getattr_static(type(fn), "__call__", None)) is FunctionType:
        return _called_by(MethodType(call, fn))
    return [each for value in held for each in _members(value) if callable(each)]


def _members(value: Any) -> Iterable[Any]:
    """Those of a list or dict of transforms, or else the value itself."""
    if type(value) in (list, tuple, dict):
        return islice(value.values() if type(value) is dict else value, _MOST_MEMBERS)
    return (value,)
