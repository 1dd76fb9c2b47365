"""Picks a field's decoder by its name, its extension or its content."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from asyncpipe import arguments, decoders
from asyncpipe.engine.mapping.steps import is_async
from asyncpipe.formats import codecs
from asyncpipe.formats.kinds import KINDS

Decoder: TypeAlias = Callable[[bytes], Any]
Decoders: TypeAlias = Mapping[str, Decoder | None] | Decoder | None

EVERY_FIELD = "*"  # The key for a single function that is passed in place of a dict.
NOT_ASYNC = "A decoder must be a plain function. For an async one, use map(fn, field=...)."


class DecoderTable:
    def __init__(self, chosen: Decoders, max_bytes: int) -> None:
        if not (chosen is None or callable(chosen) or isinstance(chosen, Mapping)):
            raise TypeError(
                'decoders must be a dict such as {"jpg": ap.decoders.image("L")}, or a function, '
                f"not {type(chosen).__name__}."
            )
        self.asked: dict[str, Decoder | None] = {}
        if callable(chosen):
            self.asked[EVERY_FIELD] = _checked("decoders", chosen)
        for name, decoder in chosen.items() if isinstance(chosen, Mapping) else ():
            if not isinstance(name, str):
                raise TypeError(f"The keys of decoders are extensions or fields, not {name!r}.")
            key = name.lower().removeprefix(".")
            if self.asked.setdefault(key, _checked(name, decoder)) is not decoder:
                raise ValueError(f"decoders has two functions for {key!r}, since case is ignored.")
        self._defaults: dict[str, Decoder] = {
            kind: getattr(decoders, kind)() for kind in sorted(set(KINDS.values()))
        } | {"npz": decoders.npz(max_bytes=max_bytes)}

    def keys_for(self, name: str) -> tuple[str, ...]:
        """The user's keys that match this field, most exact first: `seg.png`, `png`, `image`."""
        if not self.asked:
            return ()
        names = [name, *_extensions(name)]
        if is_compressed(name):
            names += name.rpartition(".")[0], *_extensions(name.rpartition(".")[0])
        return tuple(key for key in (*names, kind_of(name)) if key in self.asked)

    def default_for(self, name: str) -> Decoder | None:
        return self._defaults.get(kind_of(name))


def is_compressed(name: str) -> bool:
    return "." in name and codecs.by_name(name) is not None


def kind_of(name: str) -> str:
    plain = name.rpartition(".")[0] if is_compressed(name) else name
    return KINDS.get(plain.rpartition(".")[2], "")


def _extensions(name: str) -> list[str]:
    return [name[at + 1 :] for at, char in enumerate(name) if char == "."] if "." in name else []


def _checked(name: str, decoder: Any) -> Any:
    if any(decoder is getattr(decoders, maker) for maker in decoders.__all__):
        raise TypeError(f"Call it to get the decoder: ap.decoders.{decoder.__name__}().")
    if decoder is not None:
        arguments.function(f"The decoder for {name!r}", decoder)
        if is_async(decoder):
            raise TypeError(NOT_ASYNC)
    return decoder
