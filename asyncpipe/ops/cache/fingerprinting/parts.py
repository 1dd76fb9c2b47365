"""How a value is described to the walk: as text or bytes to hash, and as other values."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

SCALARS = frozenset({str, bytes, int, float, bool, complex, type(None)})


class Part(NamedTuple):
    label: str  # For errors. It is not hashed.
    value: Any
    # Where the value is kept, for a later walk to tell that it has changed: a holder and a name.
    slot: tuple[Any, Hashable] | None = None
    # If code could assign to it: the object that has it, and the names on the way there.
    setting: tuple[Any, tuple[Hashable, ...]] | None = None
    excused: bool = False  # Whether it may hold what can't be fingerprinted.


Parts: TypeAlias = Iterator[Part | str | bytes | memoryview]


class OpaqueError(Exception):
    """The value can't be fingerprinted."""


@dataclass
class Notes:
    """What a walk comes across, beside what it hashes."""

    leaves: list[list[Any]] = field(default_factory=lambda: [[]])  # Its strings, among others.
    names: set[str] = field(default_factory=set)  # The globals and attributes that its code names.
    assigned: set[str] = field(default_factory=set)  # Those that the code assigns to.
    initialised: set[str] = field(default_factory=set)  # The same, by an `__init__`.
    exposed: set[int] = field(default_factory=set)  # The objects that the code could change.

    def strings(self, few: bool = False) -> Iterator[str]:
        """With `few`, not those in long lists of plain data."""
        groups = (each for n, each in enumerate(self.leaves) if not (few and n and len(each) > 64))
        return (leaf for leaves in groups for leaf in leaves if type(leaf) is str)
