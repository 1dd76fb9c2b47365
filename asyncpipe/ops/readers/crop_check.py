"""Refuses a photo and a mask whose random crops are drawn in different stages."""

from functools import partial
from typing import Any

from asyncpipe.decoders import _image
from asyncpipe.decoders._fields import Decode
from asyncpipe.engine.stage import Stage
from asyncpipe.engine.traits import Flow
from asyncpipe.errors import UsageError
from asyncpipe.ops.transform.mapping import Map


def check_crops(stage: Stage[Any]) -> dict[str, str]:
    """For "photo" and "mask", a stage up to this one that crops that kind without the other."""
    parts = [check_crops(part) for part in stage.inputs]
    if isinstance(stage, Map) and len(kinds := _cropped_by(stage.fn)) == 1:
        parts.append({kinds.pop(): stage.name})
    found: dict[str, str] = {}
    for part in parts:
        # The inputs of a mix or a concat are other samples, as are those of an unpaired zip.
        meet = stage.traits.flow is not Flow.MERGE and getattr(stage, "paired", True)
        for one, other in (found, part), (part, found):
            if meet and "photo" in one and "mask" in other:
                raise UsageError(
                    f"'{one['photo']}' crops or flips a photo at random, and '{other['mask']}' an "
                    "image with mode=None, such as its mask. Each stage has its own draws, so they "
                    "would not line up. Give both decoders to one decode(), after any zip(). If "
                    "they are unrelated, call one of them from a function of your own."
                )
        found |= part
    return found


def _cropped_by(fn: Any) -> set[str]:
    if isinstance(fn, Decode):
        return {kind for decoder in fn.decoders for kind in _cropped_by(decoder)}
    if isinstance(fn, partial) and fn.func is _image.as_tensor:
        return _cropped_by(fn.args[0])
    if isinstance(fn, partial) and fn.func is _image.decode and fn.keywords["recipe"].is_random:
        return {"photo" if fn.keywords["mode"] else "mask"}
    return set()
