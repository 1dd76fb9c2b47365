"""A DataLoader's state: saving it, and loading it on this rank. docs/migration.md has the rules."""

import base64
import json
import zlib
from collections.abc import Mapping, Sized
from dataclasses import dataclass, replace
from typing import Any, cast

import torch
from torch.utils.data import DataLoader

from asyncpipe.adapters.dataloader import discovery, format_2
from asyncpipe.adapters.dataloader.discovery import is_iterable, nested_samplers
from asyncpipe.adapters.dataloader.position import BatchPosition, WorkerCursor
from asyncpipe.adapters.dataloader.recording import MAX_DRAWS
from asyncpipe.adapters.dataloader.variables import GLOBALS, RngVariable, Values, assign, values_of
from asyncpipe.checkpoint import state
from asyncpipe.distributed.ranks import Ranks
from asyncpipe.engine.dealing import ALONE
from asyncpipe.engine.randomness import derive
from asyncpipe.errors import StateError

_PIPELINE = "ap.source(dataset).shuffle().batch(n).collate().to_torch()"


@dataclass
class DataLoaderState:
    """The contents of a state's "cursor", which stores these fields by name."""

    position: BatchPosition
    values: Values
    fingerprints: dict[str, int]  # Of the variables' values when the loader was made.
    rank: int | None
    world_size: int | None  # The sampler's. 1 if it does not divide the data.
    workers: int | None
    length: int | None  # The dataset's.


class Checkpointer:
    """Made with the loader, to note the initial values. A state holds only what has changed."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._loader = loader
        dataset, sampler = loader.dataset, loader._index_sampler
        self.variables = GLOBALS | discovery.sampler_variables(sampler, loader.generator, dataset)
        if not loader.num_workers:
            self.variables |= discovery.dataset_variables(dataset, loader.collate_fn)
        self._initial = values_of(self.variables)
        self.used = False  # Whether a pass or a loaded state may have changed the variables.

    def save(self, position: BatchPosition, earlier: Values) -> dict[str, Any]:
        """`earlier` overrides the current values, if `position` is from before a read-ahead."""
        loader, now = self._loader, values_of(self.variables) | earlier
        unused = GLOBALS.keys() - _globals_used_by(loader)
        values = {
            name: value
            for name, value in now.items()
            if name not in unused and (name in GLOBALS or value != self._initial[name])
        }
        at_start = {name: value for name, value in position.at_start.items() if value != now[name]}
        drawn = (name for _, name, _ in position.draws)
        saved = DataLoaderState(
            replace(position, at_start=at_start),
            values,
            {name: self._fingerprint(name) for name in {*values, *at_start, *drawn}},
            *_rank_info(loader),
            loader.num_workers,
            _length(loader),
        )
        # What differs among ranks goes into one string. `state.save` says why.
        outline = state.SavedState(
            state.Position(0, position.epoch, position.delivered), ALONE, {}, None
        )
        fields = vars(saved) | {"position": vars(saved.position) | {"due": [*position.due.items()]}}
        return state.save(outline, _plan(loader)) | {"cursor": _encoded(fields)}

    def read(self, given: Any) -> tuple[DataLoaderState, Any]:
        """Picks this rank's state from a list, and returns it both parsed and as it was given."""
        states = given if isinstance(given, (list, tuple)) else [given]
        if not states:
            raise StateError("The list of states is empty.")
        pairs = [(self._read_one(each), each) for each in states]
        rank, _ = _rank_info(self._loader)
        return next((pair for pair in pairs if pair[0].rank == rank), pairs[0])

    def restore(self, saved: DataLoaderState) -> tuple[BatchPosition, str | None]:
        """Sets the variables. Returns the position, and any reason why it can't be resumed."""
        loader, position = self._loader, saved.position
        rank, world_size = _rank_info(loader)
        own = saved.rank in (None, rank)
        drawn = {name for _, name, _ in position.draws}
        # These were set up differently in the saved loader, so their saved values don't apply.
        mismatched = {
            name
            for name, fingerprint in saved.fingerprints.items()
            if name not in self.variables
            or (
                fingerprint != self._fingerprint(name)
                and not (own and isinstance(self.variables[name], RngVariable))
            )
        }
        if self.used and position.format_2_seed is None:  # Undo what has changed since.
            assign(self.variables, {n: v for n, v in self._initial.items() if n not in GLOBALS})
        assign(self.variables, {n: v for n, v in saved.values.items() if n not in mismatched})
        self.used = True
        for name in mismatched & self.variables.keys() - GLOBALS.keys():
            # Left as it is, a generator would repeat the numbers of epoch 0.
            if isinstance(variable := self.variables[name], RngVariable):
                variable.reseed(derive(self._fingerprint(name), position.epoch))

        why = None
        # A sampler that divides a random order among ranks must draw the same one on each, so
        # another rank's global generators serve for its replay.
        shared = GLOBALS.keys() if world_size > 1 else set()
        lost = mismatched & ({*drawn, *position.at_start} - shared)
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
        elif not own and not is_iterable(loader) and (lost or len(position.draws) > MAX_DRAWS):
            why = (
                f"The state is rank {saved.rank}'s, and this rank's sampler has random numbers of "
                "its own. Give each rank the state that it saved, or seed the sampler in its "
                "set_epoch()."
            )
        position.at_start = {n: v for n, v in position.at_start.items() if n not in mismatched}
        if not own and world_size > 1:
            position.checksum = None
        same_workers = own and saved.workers in (None, loader.num_workers)
        if not same_workers and not (is_iterable(loader) and position.begun):
            _reassign_workers(position, loader.num_workers, rank)
        return position, why if position.begun else None

    def _fingerprint(self, name: str) -> int:
        if name == "torch":  # The model's set-up draws from it too, so only its seed counts.
            return torch.initial_seed()
        return self.variables[name].fingerprint(self._initial[name]) if name in self._initial else 0

    def _read_one(self, given: Any) -> DataLoaderState:
        text = given.get("cursor") if isinstance(given, Mapping) else None
        if not isinstance(text, str):
            old = state.load(given, _plan(self._loader))
            position, rank_info = format_2.migrated(old.position)
            rank = rank_info[0] if rank_info and rank_info[1] > 1 else None
            length = next((int(summary.split()[3]) for summary in old.inputs.values()), None)
            return DataLoaderState(position, {}, {}, rank, rank_info and rank_info[1], None, length)
        state.load({**given, "cursor": None}, _plan(self._loader))
        try:
            fields = _decoded(text)
        except (ValueError, zlib.error) as error:
            raise StateError("The state is damaged, or was edited.") from error
        position = BatchPosition(**fields["position"])
        position.workers = [WorkerCursor(*each) for each in position.workers]
        position.draws, position.due = list(position.draws), dict(position.due)
        fields["position"] = position
        return DataLoaderState(**fields)


def _globals_used_by(loader: DataLoader[Any]) -> set[str]:
    """The global generators that the loader may draw from in this process."""
    if not loader.num_workers or discovery.has_custom_sampler(loader):
        return set(GLOBALS)
    samplers = [] if is_iterable(loader) else nested_samplers(loader._index_sampler)
    return {"torch" for each in (loader, *samplers) if getattr(each, "generator", 0) is None}


def _reassign_workers(position: BatchPosition, workers: int, rank: int) -> None:
    """For another rank or number of workers: shares out the due steps, with fresh seeds."""
    position.workers = [WorkerCursor.starting_with({})] * workers
    if position.seed is not None:
        position.seed = derive(position.seed, position.delivered, rank) % 2**62
    workers = max(1, workers)
    position.due = {step: number % workers for number, step in enumerate(position.due)}
    position.turn = len(position.due) % workers


def _plan(loader: DataLoader[Any]) -> list[str]:
    """What must be the same in the loader that a state is loaded into."""
    size, drop_last, workers = loader.batch_size, loader.drop_last, loader.num_workers
    if not is_iterable(loader):
        return [f"sampler({'batches' * loader._auto_collation})", "map()"]
    if workers:
        return [f"iterable(batch_size={size}, drop_last={drop_last}, num_workers={workers})"]
    return [f"iterable(batch_size={size})", "map()"]


def _length(loader: DataLoader[Any]) -> int | None:
    try:
        return None if is_iterable(loader) else len(cast(Sized, loader.dataset))
    except (TypeError, NotImplementedError):
        return None


def _rank_info(loader: DataLoader[Any]) -> tuple[int, int]:
    samplers = nested_samplers(loader._index_sampler)
    divider = next((each for each in samplers if hasattr(each, "num_replicas")), None)
    rank, world_size = getattr(divider, "rank", None), int(getattr(divider, "num_replicas", 1) or 1)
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
