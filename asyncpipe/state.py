"""A loader's position, and its saved form. docs/resume.md describes the format."""

import json
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

from asyncpipe.engine.items import Cursor
from asyncpipe.engine.skips import cursor_from_json, cursor_to_json
from asyncpipe.errors import StateError

FORMAT_VERSION = 2
_READABLE = (1, 2)  # They differ only in the tar reader's cursor, which takes either form.
_FIELDS = ("plan", "inputs", "seed", "epoch", "rank", "world_size", "delivered", "cursor")


@dataclass(slots=True)
class Position:
    seed: int
    epoch: int
    delivered: int = 0
    cursor: Cursor = None


def save(position: Position, plan: list[str], inputs: Mapping[str, str]) -> dict[str, Any]:
    state: dict[str, Any] = {
        "version": FORMAT_VERSION,
        "plan": list(plan),
        "inputs": dict(inputs),
        "seed": position.seed,
        "epoch": position.epoch,
        "rank": 0,
        "world_size": 1,
        "delivered": position.delivered,
        "cursor": cursor_to_json(position.cursor),
    }
    return state | {"checksum": _checksum(state)}


def load(state: Any, plan: list[str]) -> tuple[Position, dict[str, str]]:
    """The position, and what each input held when it was saved."""
    if not isinstance(state, Mapping):
        raise TypeError(f"A state is the dict that state_dict() gave, not {type(state).__name__}.")
    if "version" in state and state["version"] not in _READABLE:
        raise StateError(
            f"The state has format version {state['version']!r}, but this release of asyncpipe "
            f"reads up to version {FORMAT_VERSION}. Upgrade asyncpipe."
        )
    if missing := [name for name in ("version", *_FIELDS, "checksum") if name not in state]:
        raise StateError(f"This is not a loader's state: it lacks {', '.join(missing)}.")
    if state["checksum"] != _checksum(state):
        raise StateError("The state is damaged, or was edited: its checksum does not match.")
    for number, (saved, now) in enumerate(zip_longest(state["plan"], plan, fillvalue="nothing"), 1):
        if saved != now:
            raise StateError(
                f"The state is of another pipeline: stage {number} was {saved} and is now {now}. "
                "Restore the pipeline, or start without the state and call set_epoch()."
            )
    cursor = cursor_from_json(state["cursor"])
    return Position(state["seed"], state["epoch"], state["delivered"], cursor), dict(
        state["inputs"]
    )


def _checksum(state: Mapping[str, Any]) -> int:
    """A cursor that was changed by a bit would otherwise resume at another sample in silence."""
    text = json.dumps([state[name] for name in _FIELDS], sort_keys=True, default=repr)
    return zlib.crc32(text.encode())
