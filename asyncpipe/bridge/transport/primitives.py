"""Pickles `multiprocessing`'s locks, values and proxies for workers that it did not start."""

import pickle
import sys
from typing import Any, NoReturn

from asyncpipe.arguments import MisuseError

_FORKS_ONLY = (
    "its lock was made for forks, and a pipeline's workers are not forks of your process. Make it "
    'with multiprocessing.get_context("spawn"), or with a multiprocessing.Manager()'
)


class NotSharedError(pickle.PicklingError):
    """A value can't be shared, and `per_worker` is no remedy. The message gives one."""


def reduce_primitive(value: Any, names: set[str]) -> Any:
    """Returns what `reducer_override` should. `names` are the `primitive_bases` of its type."""
    if names & {"queues.Queue", "queues.SimpleQueue", "connection.Connection"}:
        raise NotSharedError(
            "its pipe is open only in processes that multiprocessing starts. Use a "
            "multiprocessing.Manager().Queue()"
        )
    if "managers.BaseProxy" in names:
        keys = sys.modules["multiprocessing"].current_process().authkey, value._authkey
        return _proxy, (*map(bytes, keys), *value.__reduce__()[1])
    if "sharedctypes.Synchronized" in names and value.get_lock()._semlock.name is None:
        return _ValueWithoutLock, (value.get_obj(),)
    if "synchronize.SemLock" in names and value._semlock.name is None:
        raise NotSharedError(_FORKS_ONLY)
    if "shared_memory.SharedMemory" in names:  # A worker that opened it by name would unlink it.
        return object.__new__, (type(value),), vars(value) | {"_fd": -1}
    if "shared_memory.ShareableList" in names:
        return object.__new__, (type(value),), vars(value)
    if any(name.startswith(("sharedctypes.", "synchronize.")) for name in names):
        context = sys.modules["multiprocessing.context"]
        before = context.get_spawning_popen()
        context.set_spawning_popen(before or True)  # They refuse to pickle outside a spawn.
        try:
            return value.__reduce_ex__(5)
        finally:
            context.set_spawning_popen(before)
    return NotImplemented


def primitive_bases(kind: type) -> set[str]:
    """Its base classes from multiprocessing, named like "synchronize.SemLock"."""
    homes = ((str(base.__module__).partition("."), base.__name__) for base in kind.__mro__)
    return {f"{home[2]}.{name}" for home, name in homes if home[0] == "multiprocessing"}


class _ValueWithoutLock:
    """A `Value` whose lock can't be shared. Reading or setting one number is atomic without it."""

    def __init__(self, number: Any) -> None:
        self._number = number

    @property
    def value(self) -> Any:
        return self._number.value

    @value.setter
    def value(self, value: Any) -> None:
        self._number.value = value

    def get_obj(self) -> Any:
        return self._number

    def get_lock(self, *_: Any, **__: Any) -> NoReturn:
        raise MisuseError(f"This multiprocessing.Value can't be locked here: {_FORKS_ONLY}.")

    acquire = release = __enter__ = __exit__ = get_lock


def _proxy(
    process_key: bytes, key: bytes, make: Any, token: Any, serializer: str, options: Any
) -> Any:
    from multiprocessing import current_process, managers

    current_process().authkey = process_key  # For the proxies that this proxy returns.
    rebuild = managers.RebuildProxy  # type: ignore[attr-defined]
    return rebuild(make, token, serializer, options | {"authkey": key})
