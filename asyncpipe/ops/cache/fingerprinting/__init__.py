"""A hash of values and of all the code and data that they use, the same in every process."""

from collections.abc import Callable
from functools import partial
from typing import Any

from asyncpipe.ops.cache.fingerprinting import changes
from asyncpipe.ops.cache.fingerprinting.data import WEIGHTS
from asyncpipe.ops.cache.fingerprinting.parts import SCALARS, HashInputs, WalkNotes
from asyncpipe.ops.cache.fingerprinting.walk import Difference, HashWalk

_ASSIGNING_BY_NAME = {"setattr", "__setattr__", "__dict__"}


class Fingerprint:
    """The hash of the parts that `root` yields. `special` gives a value's parts, or None.

    Making one blocks, and takes as long as hashing all that it covers.
    """

    def __init__(
        self,
        root: Callable[[], HashInputs],
        special: Callable[[Any], HashInputs | None],
        anchor: object,
    ) -> None:
        self._new_walk = partial(HashWalk, root, special, anchor)
        self._walk = self._new_walk(None, {})
        # If undoing a pass's changes gives the hash that it began with, it was this pipeline's.
        for earlier in sorted(self._walk.changed_by, reverse=True):
            if (as_then := self._new_walk(earlier, {})).digest.hash == earlier.hash:
                self._walk = as_then
                break
        self.hash, self.opaque = self._walk.digest
        self.notes = self._walk.notes

    def settle(self) -> str | None:
        """Call this after the functions have run. Returns the path of a value changed from outside.

        If there is none, any changes were the functions' own, and are ignored from now on.
        """
        after = self._new_walk(self._walk.since, self._walk.slots)
        for each in after.differences:
            if _is_foreign(each, after.notes):
                return each.path
        this = self._walk.since or changes.next_pass(self.hash)
        for each in after.differences:
            by = None if each.before.kind is type(None) else this
            change = changes.Change(each.before.digest, each.after, by)
            changes.remember(each.slot, change, each.anchor)
        return None


def _is_foreign(difference: Difference, notes: WalkNotes) -> bool:
    """Whether the code that was fingerprinted can't have made this change."""
    name, setting = difference.slot[1], difference.part.setting
    if isinstance(name, tuple) and name[0] is WEIGHTS:
        return "load_state_dict" not in notes.names
    if setting is None or not {difference.before.kind, type(difference.part.value)} <= SCALARS:
        return False
    owner, keys = setting
    if notes.assigned & set(keys) or _ASSIGNING_BY_NAME & notes.names:
        return False
    return id(owner) not in notes.exposed or (
        keys[-1] in notes.initialised and not isinstance(owner, dict)
    )
