"""Seeds a worker's global generators for each call, so that they don't depend on scheduling."""

import importlib
import sys
from collections.abc import Callable
from contextlib import ExitStack
from types import ModuleType
from typing import Any

import numpy as np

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
