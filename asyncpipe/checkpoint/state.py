"""A loader's position, and its saved form. docs/resume.md describes the format."""

import json
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import groupby, zip_longest
from typing import Any

from asyncpipe.distributed.shares import RankProgress, Share
from asyncpipe.engine.bands import Band
from asyncpipe.engine.context import STATE_FORMAT
from asyncpipe.engine.cursors import cursor_from_json, cursor_to_json, settled, trim_journals
from asyncpipe.engine.dealing import ALONE, WHOLE, RankInfo, Stripe
from asyncpipe.engine.items import Cursor
from asyncpipe.engine.journal import Excerpt
from asyncpipe.errors import StateError

_FIELDS = ("plan", "inputs", "seed", "epoch", "rank", "world_size", "delivered", "cursor")
_OF_ALL_RANKS = ("plan", "seed", "epoch", "world_size")
_OUTLINE = "outline"  # It is among the inputs, since a state can have no more keys than it has.
_DAMAGED = "The state is damaged, or was edited: its checksum does not match."


@dataclass(slots=True)
class Position:
    seed: int
    epoch: int
    delivered: int = 0
    cursor: Cursor = None  # A `RankProgress`, in a divided pass.
    # This rank's shares of the previous epoch, if it was dealt anew or has a mix. Ranks that were
    # saved before they finished that epoch need them, to divide its rest once more.
    finished: RankProgress | None = None
    format: int = STATE_FORMAT  # An epoch keeps the format that it was first saved in.
    outline: str | None = None  # Packed, if this epoch's numbers may not be the pipeline's own.

    @property
    def progress(self) -> RankProgress | None:
        """The cursor, if the pass is divided among ranks."""
        return self.cursor if isinstance(self.cursor, RankProgress) else None

    @property
    def dealt(self) -> bool:
        """Whether the rest of this epoch was divided anew, after a change of the world size."""
        return self.progress is not None and self.progress.dealt

    @property
    def is_padding(self) -> bool:
        return self.progress is not None and self.progress.padded > 0

    @property
    def fresh(self) -> bool:
        """Whether this is an epoch's start, so that any number of ranks can divide it."""
        return not self.delivered and not self.dealt

    def trim_journals(self) -> None:
        """Frees what only the states of earlier positions need."""
        if (progress := self.progress) is None:
            trim_journals(self.cursor)
        else:
            progress.trim_journals()

    def settle(self) -> None:
        """Make the cursor of a running pass one that another can start from."""
        progress = _progress_from_json(_progress_to_json(self.progress))
        self.cursor = progress or settled(self.cursor)


@dataclass(frozen=True)
class SavedState:
    position: Position
    rank_info: RankInfo
    inputs: dict[str, str]  # A summary of each source's data, to notice if it has changed.
    division: str | None  # Where the shards were. None if the data was not divided.
    in_step: bool | None = None  # Whether all ranks were at this step. Format 2 does not say.


def save(saved: SavedState, plan: list[str]) -> dict[str, Any]:
    """The state as JSON data. `plan` is the signatures of the pipeline's stages.

    torch.distributed.checkpoint loads only the keys that a new loader's state has, at any depth,
    and may take each key from any rank. So no value is a dict, and all that differs among ranks is
    in one string, `shares`.
    """
    position = saved.position
    alone = saved.division is None
    inputs = saved.inputs | ({} if position.outline is None else {_OUTLINE: position.outline})
    state: dict[str, Any] = {
        "version": position.format,
        "plan": list(plan),
        "inputs": [list(pair) for pair in sorted(inputs.items()) if alone],
        "seed": position.seed,
        "epoch": position.epoch,
        "rank": saved.rank_info.rank,
        "world_size": saved.rank_info.world_size,
        "delivered": position.delivered,
        "cursor": cursor_to_json(position.cursor) if alone else None,
    }
    if alone:
        return state | {"shares": None, "checksum": _checksum(state, _FIELDS)}
    own = {
        "rank": saved.rank_info.rank,
        "delivered": position.delivered,
        "division": saved.division,
        "inputs": inputs,
        "in_step": saved.in_step,
        "progress": _progress_to_json(None if position.fresh else position.cursor),
        "finished": _progress_to_json(position.finished if position.fresh else None),
    }
    text = json.dumps(own, separators=(",", ":"), sort_keys=True)
    checksum = _checksum(state, _OF_ALL_RANKS)
    return state | {"shares": _signed(text, checksum), "checksum": checksum}


def load(state: Any, plan: list[str] | None) -> SavedState:
    """Without a `plan`, the caller has to compare the state's."""
    if not isinstance(state, Mapping):
        raise TypeError(
            "A state is the dict that state_dict() gave, or a list of every rank's, not "
            f"{type(state).__name__}."
        )
    if state.get("version", STATE_FORMAT) not in (2, STATE_FORMAT):
        raise StateError(
            f"The state has format version {state['version']!r}, but this release reads 2 to "
            f"{STATE_FORMAT}. Upgrade asyncpipe, or start without the state and call set_epoch()."
        )
    if missing := [name for name in ("version", *_FIELDS, "checksum") if name not in state]:
        raise StateError(f"This is not a loader's state: it lacks {', '.join(missing)}.")
    text = state.get("shares")
    if state["checksum"] != _checksum(state, _FIELDS if text is None else _OF_ALL_RANKS):
        raise StateError(_DAMAGED)
    stages = zip_longest(state["plan"], plan or state["plan"], fillvalue="nothing")
    for number, (saved, now) in enumerate(stages, 1):
        if saved != now:
            raise StateError(
                f"The state is of another pipeline: stage {number} was {saved} and is now {now}. "
                "Restore the pipeline, or start without the state and call set_epoch()."
            )
    seed, epoch, format = state["seed"], state["epoch"], state["version"]
    if text is None:
        cursor = cursor_from_json(state["cursor"])
        inputs = dict(state["inputs"])
        outline = inputs.pop(_OUTLINE, None)
        position = Position(seed, epoch, state["delivered"], cursor, None, format, outline)
        return SavedState(position, ALONE, inputs, None)
    if not isinstance(text, str) or text != _signed(text[9:], state["checksum"]):
        raise StateError(_DAMAGED)
    own = json.loads(text[9:])
    progress, finished = _progress_from_json(own["progress"]), _progress_from_json(own["finished"])
    outline = own["inputs"].pop(_OUTLINE, None)
    position = Position(seed, epoch, own["delivered"], progress, finished, format, outline)
    rank_info = RankInfo(own["rank"], state["world_size"])
    return SavedState(position, rank_info, own["inputs"], own["division"], own.get("in_step"))


def _checksum(state: Mapping[str, Any], names: tuple[str, ...]) -> int:
    """Without it, a damaged cursor would silently resume at the wrong sample."""
    text = json.dumps([state[name] for name in names], sort_keys=True, default=repr)
    return zlib.crc32(text.encode(), state["version"] - 2)  # The version is checked too.


def _signed(text: str, checksum: int) -> str:
    return f"{zlib.crc32(text.encode(), checksum):08x} {text}"


def _progress_to_json(progress: RankProgress | None) -> Any:
    if progress is None:
        return None
    taken = _runs(progress.taken)
    shares = [
        [s.rank, dict(s.inputs), cursor_to_json(s.cursor), *s[3:6], f"{s.gone:x}", s.stripe]
        for s in progress.shares
    ]
    padding = cursor_to_json(progress.padding)
    data: list[Any] = [progress.world_size, shares, taken, progress.padded, padding]
    if progress.banded:
        data.append([[share.band, share.earlier] for share in progress.shares])
    trails = [
        None if share.trail is None else [[end, each.text] for end, each in share.whole_trail()]
        for share in progress.shares
    ]
    if progress.before is not None or any(trails) or any(s.is_shared for s in progress.shares):
        data.append({"before": _runs(progress.before), "trails": trails})
    return data


def _runs(counts: tuple[Any, ...] | None) -> Any:
    return counts and [[count, len(list(run))] for count, run in groupby(counts)]


def _from_runs(runs: Any) -> Any:
    return None if runs is None else tuple(count for count, times in runs for _ in range(times))


def _progress_from_json(data: Any) -> RankProgress | None:
    if data is None:
        return None
    world_size, rows, runs, padded, padding, *bands = data
    shares = tuple(
        Share(rank, inputs, cursor_from_json(cursor), at, ended, since, int(gone, 16), Stripe(*bar))
        for rank, inputs, cursor, at, ended, since, gone, bar in rows
    )
    more = bands.pop() if bands and isinstance(bands[-1], dict) else None
    trails = more["trails"] if more else [[] if s.stripe == WHOLE else None for s in shares]
    shares = tuple(
        share._replace(trail=None if trail is None else tuple((n, Excerpt(t)) for n, t in trail))
        for share, trail in zip(shares, trails, strict=True)
    )
    if bands:
        shares = tuple(
            share._replace(band=Band(*band), earlier=tuple((row, Band(*b)) for row, b in earlier))
            for share, (band, earlier) in zip(shares, bands[0], strict=True)
        )
    taken, before = _from_runs(runs), _from_runs(more and more["before"])
    padding = cursor_from_json(padding)
    return RankProgress(world_size, shares, taken, padded, padding, bool(bands), before)
