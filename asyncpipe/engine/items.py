"""What stages yield: `(value, cursor, origin)`, all plain tuples because they are made per sample.

A cursor is a scalar or nested tuples, and only the stage that made it can read it. Opening that
stage with it gives what follows the item. `None` is the start.

An origin says where a sample came from: `(url, version, input, index, *records)`.
- `url` and `version`, which may be empty, are those of the file that it was read from.
- `input` is its source's number in the pipeline, and `index` the place there of it or its file.
- `records` has a number for each stage that made several items of one, such as a reader. Negative
  ones tell apart the laps of a `repeat`, or the times that `sample` drew the same item.

The numbers alone identify the sample, and seed its randomness. A batch's origin is the tuple of
its samples' origins, or a `RowOrigins` that stands for it. Where those numbers don't lead back to
the records, as for a packed row, the origin is a `PackedOrigin`, which also says what does.
"""

import zlib
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import AsyncGenerator, Iterable, Iterator
from contextlib import aclosing
from dataclasses import dataclass, replace
from typing import Any, Self, TypeAlias, TypeVar

from asyncpipe import errors
from asyncpipe.engine.sizes import estimate_size

T = TypeVar("T")

_GATHERED_BYTES = 1 << 20

Cursor: TypeAlias = Any
Origin: TypeAlias = tuple[Any, ...]
Item: TypeAlias = tuple[T, Cursor, Origin]
Items: TypeAlias = AsyncGenerator[tuple[T, Cursor, Origin], None]


@dataclass(slots=True, eq=False)
class RowOrigins:
    """The origins of a batch of an array's rows. Making them would cost more than the rows do."""

    input: int
    positions: Any  # This and `draws` are arrays that several batches share.
    draws: Any
    laps: tuple[int, ...]
    start: int
    count: int
    # For a `zip`: each later input's number, and its positions and draws unless they are the same.
    partners: tuple[tuple[int, Any], ...] = ()

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return tuple(self)[index]
        at = self.start + range(self.count)[index]
        own = self.positions, self.draws
        first = self._origin(at, self.input, *own)
        if not self.partners:
            return first
        others = (self._origin(at, input, *picks or own) for input, picks in self.partners)
        return PackedOrigin(first, (first, *others))

    def _origin(self, at: int, input: int, positions: Any, draws: Any) -> Origin:
        draw = () if draws is None else (-1 - int(draws[at]),)
        return "", "", input, int(positions[at]), *self.laps, *draw

    def __iter__(self) -> Iterator[Origin]:
        if self.draws is not None or self.partners:
            return map(self.__getitem__, range(self.count))
        numbers = self.positions[self.start : self.start + self.count].tolist()
        return (("", "", self.input, number, *self.laps) for number in numbers)

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, (tuple(self),)  # Workers and caches get the plain origin.

    def compact(self) -> tuple[Any, ...]:
        """As `__reduce__`, for a pickle that is not stored."""
        own = slice(self.start, self.start + self.count)

        def cut(positions: Any, draws: Any) -> tuple[Any, Any]:
            return positions[own], None if draws is None else draws[own].tolist()

        partners = tuple((input, picks and cut(*picks)) for input, picks in self.partners)
        picks = cut(self.positions, self.draws)
        return RowOrigins, (self.input, *picks, self.laps, 0, self.count, partners)


class Lineage(ABC):
    """Stands for the origins behind an item, which are worked out only if something reads them."""

    __slots__ = ()

    @abstractmethod
    def origins(self) -> tuple[Origin, ...]: ...

    def split(self, count: int) -> list["Lineage"]:
        """For each of the `count` rows that the item is cut into."""
        return [self] * count


@dataclass(slots=True, eq=False)
class _MovedLineage(Lineage):
    lineage: Lineage
    shift: int

    def origins(self) -> tuple[Origin, ...]:
        return with_input_moved(self.lineage.origins(), self.shift)

    def split(self, count: int) -> list[Lineage]:
        return [_MovedLineage(each, self.shift) for each in self.lineage.split(count)]


Sequences: TypeAlias = tuple[Origin, ...] | Lineage


class PackedOrigin(tuple[Any, ...]):
    """The origin of an item that holds other samples, as a packed row or a `zip`'s tuple does.

    It equals a plain one. Only `loader.origins` reads `sequences`, the origins of those samples.
    """

    sequences: Sequences

    def __new__(cls, origin: Origin, sequences: Sequences) -> Self:
        self = tuple.__new__(cls, origin)
        self.sequences = sequences
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return PackedOrigin, (tuple(self), self.sequences)


def is_batch(origin: Origin) -> bool:
    return type(origin[0]) is not str


def sequences_of(origin: Origin) -> Sequences | None:
    return None if type(origin) is tuple else getattr(origin, "sequences", None)


def parts_of(origin: Origin) -> tuple[Origin, ...] | None:
    """The origins of the samples that this item holds, or None if it is a single one."""
    if (sequences := sequences_of(origin)) is None:
        return origin if is_batch(origin) else None
    return sequences.origins() if isinstance(sequences, Lineage) else sequences


def with_members(origin: Origin, members: Iterable[Any]) -> Origin:
    """A tuple of these, with the sequences of `origin`."""
    sequences = sequences_of(origin)
    return tuple(members) if sequences is None else PackedOrigin(tuple(members), sequences)


def without_sequences(origin: Origin) -> Origin:
    """The plain origin, which costs less to pickle. The same object if it is one already.

    A batch is judged by its first sample, so a mixed one may keep some.
    """
    first: Any = origin
    while type(first) is tuple:
        first = first[0]
    if type(first) is str:
        return origin
    if type(first) is RowOrigins and first is origin:
        return replace(first, partners=()) if first.partners else origin  # type: ignore[return-value]
    if not is_batch(origin):
        return tuple(origin)
    return tuple(map(without_sequences, origin) if is_batch(origin[0]) else map(tuple, origin))


def identity(origin: Origin) -> tuple[int, ...]:
    """The numbers that identify a sample or batch, wherever its data is stored."""
    return (*identity(origin[0]), -len(origin)) if is_batch(origin) else origin[2:]


def child(origin: Origin, number: int) -> Origin:
    """The origin of one of the items that are made from this sample or batch."""
    if is_batch(origin):
        return PackedOrigin(("", "", *identity(origin), number), sequences_of(origin) or origin)
    return (*origin, number) if type(origin) is tuple else with_members(origin, (*origin, number))


def record_of(origin: Origin, number: int) -> Origin:
    """For a record of a file that was itself made of another item, as a line of a manifest is.

    `describe` would take that item's number for the record's.
    """
    return PackedOrigin(origin, ((*origin[:4], number),))


def was_made_of_another(file: tuple[int, ...]) -> bool:
    """Whether the records of the file with this identity need `record_of`."""
    return max(file[2:], default=-1) >= 0


def origins_within(origin: Origin, count: int) -> Origin:
    """For the members of a list: their own origins if it is still their batch, or else new ones."""
    sequences = sequences_of(origin)
    if is_batch(origin) and len(origin) == count:
        if sequences is None:
            return origin
        # A `zip` of batches. Nothing says how its rows were made of those, so each has them all.
        return tuple(PackedOrigin(member, sequences) for member in origin)
    if isinstance(sequences, Lineage):
        own = ("", "", *identity(origin)) if is_batch(origin) else origin
        rows = enumerate(sequences.split(count))
        return tuple(PackedOrigin((*own, number), lineage) for number, lineage in rows)
    return tuple(child(origin, number) for number in range(count))


def in_any_input(origin: Origin) -> Origin:
    """Without its source's number, for a seed that must not change when pipelines are combined."""
    return ("", "", 0, *identity(origin)[1:])


def marked(origin: Origin, marks: tuple[int, ...]) -> Origin:
    """With these numbers added to each sample's records."""
    if not marks:
        return origin
    if is_batch(origin):
        return with_members(origin, (marked(sample, marks) for sample in origin))
    return origin + marks if type(origin) is tuple else with_members(origin, origin + marks)


def numbers_within(origin: Origin, first_input: int) -> Origin:
    """Its numbers, with sources counted from `first_input`: equal in all copies of a pipeline."""
    if is_batch(origin):
        return tuple(numbers_within(sample, first_input) for sample in origin)
    return (origin[2] - first_input, *origin[3:])


def with_input_moved(origin: Origin, shift: int) -> Origin:
    if is_batch(origin):
        moved = tuple(with_input_moved(sample, shift) for sample in origin)
    else:
        moved = (origin[0], origin[1], origin[2] + shift, *origin[3:])
    if (sequences := sequences_of(origin)) is None:
        return moved
    if isinstance(sequences, Lineage):
        return PackedOrigin(moved, _MovedLineage(sequences, shift))
    return PackedOrigin(moved, with_input_moved(sequences, shift))


def version_of(origin: Origin) -> str:
    """For a batch, that of its first sample."""
    return version_of(origin[0]) if is_batch(origin) else str(origin[1])


def stamped(origin: Origin, version: str) -> Origin:
    """With the version of another file appended to its own, or to that of its first sample."""
    if is_batch(origin):
        return with_members(origin, (stamped(origin[0], version), *origin[1:]))
    plain = (origin[0], origin[1] + version, *origin[2:])
    return plain if type(origin) is tuple else with_members(origin, plain)


async def gather(items: Items[T], into: deque[Item[T]], count: int) -> bool:
    """Read enough items to be worth sending to a thread. Returns whether they have ended."""
    size = 0
    async for item in items:
        into.append(item)
        if len(into) >= count or (size := size + estimate_size(item[0])) >= _GATHERED_BYTES:
            return False
    return True


async def prepend(first: Item[T], items: Items[T]) -> Items[T]:
    async with aclosing(items):
        yield first
        del first
        async for item in items:
            yield item


def checksum(origin: Origin, crc: int) -> int:
    """`crc`, extended by these samples and the versions of their files."""
    if not is_batch(origin):
        return zlib.crc32(repr(origin[1:]).encode(), crc)
    for sample in origin:
        crc = checksum(sample, crc)
    return crc


def describe(origin: Origin) -> errors.Origin:
    if is_batch(origin):
        samples = tuple(map(describe, origin))
        return replace(samples[0], samples=samples)
    url, _, input_number, index, *records = origin
    record = next((n for n in records if n >= 0), None)
    return errors.Origin(input_number, index, record, url or None)


def locate(
    error: BaseException, stage: str, origin: Origin | None = None, item: Any = None
) -> errors.Error:
    """`error` as the user should meet it: one of ours, naming the stage and the sample."""
    if isinstance(error, errors.Error) and type(error) is not errors.Error and not error.stage:
        located = error
    else:
        message = f"{type(error).__name__}: {error}".removesuffix(": ")
        if isinstance(item, dict) and "__key__" in item:
            message += f" (the sample's key is {item['__key__']!r})"
        located = errors.StageError(message)
        located.__cause__ = error
    located.stage = stage
    located.item = item
    located.origin = None if origin is None else describe(origin)
    return located
