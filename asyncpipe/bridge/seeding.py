"""Seeds a worker's global generators for each call, so that they don't depend on scheduling."""

import importlib
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np

from asyncpipe.bridge.shipping.import_hook import Execute, ImportHook
from asyncpipe.engine.items import Origin
from asyncpipe.engine.randomness import PassKey, sample_seed

BEFORE_ANY_CALL: tuple[PassKey, int, Origin] = (), 0, ("", "")

# All three are Mersenne Twisters, so each takes different bits.
_SEEDERS: dict[str, Callable[[Any, int], object]] = {
    "random": lambda module, seed: module.seed(seed),
    "numpy.random": lambda module, seed: module.seed(seed >> 96),
    "torch": lambda module, seed: module.default_generator.manual_seed(seed % 2**63),
}


def global_states() -> dict[str, Any]:
    """Of the global generators, as JSON data."""
    kind, keys, *rest = np.random.get_state()
    version, numbers, gauss = importlib.import_module("random").getstate()
    states = {
        "random": [version, list(numbers), gauss],
        "numpy": [kind, np.asarray(keys).tolist(), *rest],
    }
    torch: Any = sys.modules.get("torch")
    if hasattr(torch, "get_rng_state"):  # It lacks this until its import ends.
        states["torch"] = torch.get_rng_state().tolist()
    return states


def set_global_states(states: dict[str, Any]) -> None:
    """Those that are given."""
    if state := states.get("random"):
        sys.modules["random"].setstate((state[0], tuple(state[1]), state[2]))
    if state := states.get("numpy"):
        np.random.set_state(tuple(state))
    if state := states.get("torch"):
        torch = sys.modules["torch"]
        torch.set_rng_state(torch.tensor(state, dtype=torch.uint8))


class GlobalSeeder:
    """Only those whose modules are loaded. A function that imports one finds it already seeded."""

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
        states = global_states() if name == "torch" else {}  # Its import draws numbers.
        execute(module)
        set_global_states(states)
        self._loaded.append((_SEEDERS[name], module))
        _SEEDERS[name](module, sample_seed(*self._call))
