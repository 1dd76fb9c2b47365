"""Seeds a process's global generators for each call, so that they don't depend on scheduling."""

import importlib
import sys
from collections.abc import Callable, Generator
from contextlib import ExitStack, closing
from types import ModuleType
from typing import Any

import numpy as np

from asyncpipe.bridge.shipping import own_generators
from asyncpipe.bridge.shipping.import_hook import Execute, ImportHook
from asyncpipe.engine.items import Origin
from asyncpipe.engine.randomness import PassKey, sample_seed

BEFORE_ANY_CALL: tuple[PassKey, int, Origin] = (), 0, ("", "")

# All are Mersenne Twisters, so each takes different bits of the seed, or they would draw alike.
_SEEDERS: dict[str, Callable[[Any, int], object]] = {
    "random": lambda module, seed: module.seed(seed),
    "numpy.random": lambda module, seed: module.seed(seed >> 96),
    "torch": lambda module, seed: module.default_generator.manual_seed(seed % 2**63),
}
_STATE_FUNCTIONS = {
    "random": ("getstate", "setstate"),
    "numpy.random": ("get_state", "set_state"),
    "torch": ("get_rng_state", "set_rng_state"),
}


class GlobalSeeder:
    """It imports no generator's module, but seeds one as soon as the user's code imports it."""

    def __init__(self) -> None:
        self._call = BEFORE_ANY_CALL
        self._loaded = [(seed, sys.modules[n]) for n, seed in _SEEDERS.items() if n in sys.modules]
        ImportHook(_SEEDERS, self._execute_and_seed)

    def __call__(self, key: PassKey, stage: int, origin: Origin) -> None:
        self._call = key, stage, origin
        if self._loaded:
            number = sample_seed(key, stage, origin)
            for seed, module in self._loaded:
                seed(module, number)

    def _execute_and_seed(self, execute: Execute, module: ModuleType) -> None:
        name = module.__name__
        with ExitStack() as restore:
            if name == "torch":  # Its import draws from the other two.
                restore.callback(np.random.set_state, np.random.get_state())
                random = importlib.import_module("random")
                restore.callback(random.setstate, random.getstate())
            execute(module)
        self._loaded.append((_SEEDERS[name], module))
        _SEEDERS[name](module, sample_seed(*self._call))


class WorkerSeeder(GlobalSeeder):
    """Also keeps the workers' copies of a job's own generators from drawing alike."""

    def __call__(self, key: PassKey, stage: int, origin: Origin) -> None:
        super().__call__(key, stage, origin)
        if key:  # It is empty before any call.
            own_generators.before_call(key, stage, origin)


class InlineSeeder(GlobalSeeder):
    """For a host, where other stages' calls come between the steps of a `flat_map`'s generator."""

    _paused: list[tuple[Any, Any]] | None = None  # Where to save the states, if they are needed.

    def __call__(self, key: PassKey, stage: int, origin: Origin) -> None:
        self._save()
        super().__call__(key, stage, origin)

    def continued(
        self, generator: Generator[Any, Any, Any], key: PassKey, stage: int, origin: Origin
    ) -> Generator[Any, None, None]:
        """The generator of that call, drawing as it would if it ran to its end in one go."""
        if self._call != (key, stage, origin):
            self(key, stage, origin)
        own: list[tuple[Any, Any]] = []
        self._paused = own
        with closing(generator):
            try:
                for item in generator:
                    yield item
                    if self._paused is not own:
                        self._save()
                        while own:
                            restore, state = own.pop()
                            restore(state)
                        self._paused, self._call = own, BEFORE_ANY_CALL
            finally:
                if self._paused is own:
                    self._paused = None

    def _save(self) -> None:
        paused, self._paused = self._paused, None
        for _, module in () if paused is None else self._loaded:
            get, restore = (getattr(module, name) for name in _STATE_FUNCTIONS[module.__name__])
            paused.append((restore, get()))  # type: ignore[union-attr]


for_inline: InlineSeeder | None = None  # Set in a host that runs the user's functions.
