"""How a value is described to the walk: as text or bytes to hash, and as other values."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

SCALARS = frozenset({str, bytes, int, float, bool, complex, type(None)})


class HashInput(NamedTuple):
    label: str  # For errors. It is not hashed.
    value: Any
    # The holder and name under which the value is kept, so that a later walk can see a change.
    slot: tuple[Any, Hashable] | None = None
    # If code could assign to it: the object that has it, and the path of names to it.
    setting: tuple[Any, tuple[Hashable, ...]] | None = None
    excused: bool = False  # If so, `version=` vouches for whatever in it can't be fingerprinted.


HashInputs: TypeAlias = Iterator[HashInput | str | bytes | memoryview]


class OpaqueError(Exception):
    """The value can't be fingerprinted."""


@dataclass
class WalkNotes:
    """What a walk learns about the code and data, besides their hash."""

    leaves: list[list[Any]] = field(default_factory=lambda: [[]])  # Lists that hold its strings.
    names: set[str] = field(default_factory=set)  # The globals and attributes that its code names.
    assigned: set[str] = field(default_factory=set)  # Those that the code assigns to.
    initialised: set[str] = field(default_factory=set)  # Those that an `__init__` assigns to.
    exposed: set[int] = field(default_factory=set)  # Ids of the objects that the code could change.

    def strings(self, few: bool = False) -> Iterator[str]:
        """The strings found. `few` leaves out those in long lists of plain data."""
        groups = (each for n, each in enumerate(self.leaves) if not (few and n and len(each) > 64))
        return (leaf for leaves in groups for leaf in leaves if type(leaf) is str)
