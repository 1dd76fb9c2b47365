"""A DataLoader's state: saving it, and loading it on this rank. docs/migration.md has the rules."""

import base64
import json
import zlib
from collections.abc import Mapping, Sized
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils import data

from asyncpipe.adapters.dataloader import format_2
from asyncpipe.adapters.dataloader.discovery import (
    datasets_variables,
    is_torchs,
    nested_samplers,
    samplers_variables,
)
from asyncpipe.adapters.dataloader.position import Position, WorkerCursor
from asyncpipe.adapters.dataloader.recording import MOST_DRAWS
from asyncpipe.adapters.dataloader.variables import (
    GLOBALS,
    Generator,
    Values,
    assign,
    values_of,
)
from asyncpipe.checkpoint import state
from asyncpipe.distributed.ranks import Ranks
from asyncpipe.engine.dealing import ALONE
from asyncpipe.engine.randomness import derive
from asyncpipe.errors import StateError

_PIPELINE = "ap.source(dataset).shuffle().batch(n).collate().to_torch()"


@dataclass
class Saved:
    position: Position
    values: Values
    fingerprints: dict[str, int]  # Of those variables, as they were when the loader was made.
    rank: int | None
    world_size: int | None  # The sampler's. 1 if it does not divide the data.
    workers: int | None
    length: int | None  # The dataset's.


class Checkpoints:
    """Made with the loader, since it tells what has changed from what it saw then."""

    def __init__(self, loader: Any) -> None:
        dataset = loader.dataset
        self.variables = GLOBALS | samplers_variables(
            loader._index_sampler, loader.generator, dataset
        )
        if not loader.num_workers:
            self.variables |= datasets_variables(dataset, loader.collate_fn)
        self._initial = values_of(self.variables)
        self.used = False  # Whether a pass or a state may have changed them.

    def quick_values(self) -> Values:
        """Those that may change in any step, and are cheap to read."""
        return values_of({n: v for n, v in self.variables.items() if isinstance(v, Generator)})

    def save(self, loader: Any, position: Position, earlier: Values) -> dict[str, Any]:
        """`earlier` has the values that go with the position, where they are not today's."""
        now = values_of(self.variables) | earlier
        unused = GLOBALS.keys() - _globals_used_by(loader)
        values = {
            name: value
            for name, value in now.items()
            if name not in unused and (name in GLOBALS or value != self._initial[name])
        }
        at_start = {name: value for name, value in position.at_start.items() if value != now[name]}
        drawn = (name for _, name, _ in position.draws)
        saved = Saved(
            replace(position, at_start=at_start),
            values,
            {name: self._fingerprint(name) for name in {*values, *at_start, *drawn}},
            *_rank_info(loader),
            loader.num_workers,
            _length(loader),
        )
        # All that differs among ranks is one text. See state.save.
        outline = state.SavedState(
            state.Position(0, position.epoch, position.delivered), ALONE, {}, None
        )
        fields = vars(saved) | {"position": vars(saved.position) | {"due": [*position.due.items()]}}
        return state.save(outline, _plan(loader)) | {"cursor": _encoded(fields)}

    def read(self, loader: Any, given: Any) -> tuple[Saved, Any]:
        """Of a list of states, this rank's. It is given both read and as it was."""
        states, rank = given if isinstance(given, (list, tuple)) else [given], _rank_info(loader)[0]
        if not states:
            raise StateError("The list of states is empty.")
        pairs = [(self._read_one(loader, each), each) for each in states]
        return next((pair for pair in pairs if pair[0].rank == rank), pairs[0])

    def restore(self, loader: Any, saved: Saved) -> tuple[Position, str | None]:
        """Sets the variables. Gives the position, and why its epoch can't go on, if it can't."""
        position, (rank, world_size) = saved.position, _rank_info(loader)
        own = saved.rank in (None, rank)
        drawn = {name for _, name, _ in position.draws}
        unlike = {
            name
            for name, fingerprint in saved.fingerprints.items()
            if name not in self.variables
            or (
                fingerprint != self._fingerprint(name)
                and not (own and isinstance(self.variables[name], Generator))
            )
        }
        if self.used and position.format_2_seed is None:  # Back to an earlier state.
            assign(self.variables, {n: v for n, v in self._initial.items() if n not in GLOBALS})
        assign(self.variables, {n: v for n, v in saved.values.items() if n not in unlike})
        self.used = True
        for name in unlike & self.variables.keys() - GLOBALS.keys():
            if isinstance(variable := self.variables[name], Generator):  # Or epoch 0 would repeat.
                variable.reseed(derive(self._fingerprint(name), position.epoch))

        why = None
        # Ranks can divide an order that they draw only if they draw it alike.
        lost = unlike & (
            {*drawn, *position.at_start} - (GLOBALS.keys() if world_size > 1 else set())
        )
        is_iterable = isinstance(loader.dataset, data.IterableDataset)
        if saved.world_size not in (None, world_size):
            why = (
                f"The state is of {saved.world_size} ranks, and there are now {world_size}. To "
                f"resume within an epoch on another number, use {_PIPELINE}."
            )
        elif saved.length not in (None, _length(loader)):
            why = (
                f"The state was saved over a dataset of {saved.length} items, and it now has "
                f"{_length(loader)}. Restore that data, or call set_epoch() for the next epoch."
            )
        elif not own and not is_iterable and (lost or len(position.draws) > MOST_DRAWS):
            why = (
                f"The state is rank {saved.rank}'s, and this rank's sampler has random numbers of "
                "its own. Give each rank the state that it saved, or seed the sampler in its "
                "set_epoch()."
            )
        position.at_start = {n: v for n, v in position.at_start.items() if n not in unlike}
        if not own and world_size > 1:
            position.checksum = None
        same_workers = own and saved.workers in (None, loader.num_workers)
        if not same_workers and not (is_iterable and position.begun):
            _deal_again(position, loader.num_workers, rank)
        return position, why if position.begun else None

    def _fingerprint(self, name: str) -> int:
        if name == "torch":  # Whatever was drawn since.
            return torch.initial_seed()
        return self.variables[name].fingerprint(self._initial[name]) if name in self._initial else 0

    def _read_one(self, loader: Any, given: Any) -> Saved:
        text = given.get("cursor") if isinstance(given, Mapping) else None
        if not isinstance(text, str):
            old = state.load(given, _plan(loader))
            position, rank_info = format_2.migrated(old.position)
            rank = rank_info[0] if rank_info and rank_info[1] > 1 else None
            length = next((int(summary.split()[3]) for summary in old.inputs.values()), None)
            return Saved(position, {}, {}, rank, rank_info and rank_info[1], None, length)
        state.load({**given, "cursor": None}, _plan(loader))
        try:
            fields = _decoded(text)
        except (ValueError, zlib.error) as error:
            raise StateError("The state is damaged, or was edited.") from error
        position = Position(**fields["position"])
        position.workers = [WorkerCursor(*each) for each in position.workers]
        position.draws, position.due = list(position.draws), dict(position.due)
        fields["position"] = position
        return Saved(**fields)


def _globals_used_by(loader: Any) -> set[str]:
    """Those that it may draw from in this process."""
    is_iterable = isinstance(loader.dataset, data.IterableDataset)
    samplers = [] if is_iterable else list(nested_samplers(loader._index_sampler))
    if not loader.num_workers or not all(map(is_torchs, samplers)):
        return set(GLOBALS)
    return {"torch" for each in (loader, *samplers) if getattr(each, "generator", 0) is None}


def _deal_again(position: Position, workers: int, rank: int) -> None:
    """For workers that are not those of the state. They get seeds that no others have had."""
    position.workers = [WorkerCursor.before({})] * workers
    if position.seed is not None:
        position.seed = derive(position.seed, position.delivered, rank) % 2**62
    workers = max(1, workers)
    position.due = {step: number % workers for number, step in enumerate(position.due)}
    position.turn = len(position.due) % workers


def _plan(loader: Any) -> list[str]:
    """What must be the same in the loader that a state is loaded into."""
    size, workers = loader.batch_size, loader.num_workers
    if not isinstance(loader.dataset, data.IterableDataset):
        return [f"sampler({'batches' * loader._auto_collation})", "map()"]
    if workers:
        return [f"iterable(batch_size={size}, drop_last={loader.drop_last}, num_workers={workers})"]
    return [f"iterable(batch_size={size})", "map()"]


def _length(loader: Any) -> int | None:
    dataset = loader.dataset
    is_sized = isinstance(dataset, Sized) and not isinstance(dataset, data.IterableDataset)
    try:
        return len(dataset) if is_sized else None
    except (TypeError, NotImplementedError):
        return None


def _rank_info(loader: Any) -> tuple[int, int]:
    rank, world_size = None, 1
    for sampler in nested_samplers(loader._index_sampler):
        if hasattr(sampler, "num_replicas"):
            rank, world_size = getattr(sampler, "rank", None), int(sampler.num_replicas or 1)
            break
    return int((Ranks().found()[0] if rank is None else rank) or 0), world_size


def _encoded(fields: dict[str, Any]) -> str:
    text = json.dumps(fields, default=lambda raw: {"": base64.b64encode(raw).decode()})
    return base64.b64encode(zlib.compress(text.encode(), 1)).decode()


def _decoded(text: str) -> dict[str, Any]:
    def restored(value: Any) -> Any:
        if isinstance(value, dict):
            if "" in value:
                return base64.b64decode(value[""])
            return {key: restored(member) for key, member in value.items()}
        return tuple(map(restored, value)) if isinstance(value, list) else value

    fields: dict[str, Any] = restored(json.loads(zlib.decompress(base64.b64decode(text))))
    return fields
