"""Seeds a worker's global generators for each call, so that they don't depend on scheduling."""

import importlib.util
import random
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import numpy as np

from asyncpipe.engine.items import Origin
from asyncpipe.engine.randomness import PassKey, sample_seed


def global_states() -> dict[str, Any]:
    """Of the global generators, as JSON data."""
    kind, keys, *rest = np.random.get_state()
    version, numbers, gauss = random.getstate()
    states = {
        "random": [version, list(numbers), gauss],
        "numpy": [kind, np.asarray(keys).tolist(), *rest],
    }
    if (torch := sys.modules.get("torch")) is not None:
        states["torch"] = torch.get_rng_state().tolist()
    return states


def set_global_states(states: dict[str, Any]) -> None:
    """Those that are given."""
    if state := states.get("random"):
        random.setstate((state[0], tuple(state[1]), state[2]))
    if state := states.get("numpy"):
        np.random.set_state(tuple(state))
    if state := states.get("torch"):
        torch = sys.modules["torch"]
        torch.set_rng_state(torch.tensor(state, dtype=torch.uint8))


class GlobalSeeder:
    """Also an import hook: a function that imports torch as it runs finds it already seeded."""

    def __init__(self) -> None:
        self._seed = 0
        sys.meta_path.insert(0, self)

    def __call__(self, key: PassKey, stage: int, origin: Origin) -> None:
        # All three are Mersenne Twisters, so each takes different bits.
        self._seed = seed = sample_seed(key, stage, origin)
        random.seed(seed)
        np.random.seed(seed >> 96)
        if (torch := sys.modules.get("torch")) is not None:
            self._seed_torch(torch)

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name != "torch" or self not in sys.meta_path:
            return None
        sys.meta_path.remove(self)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            sys.meta_path.insert(0, self)
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_seed(module: ModuleType) -> None:
                states = random.getstate(), np.random.get_state()
                execute(module)
                random.setstate(states[0])
                np.random.set_state(states[1])
                self._seed_torch(module)

            spec.loader.exec_module = execute_and_seed  # type: ignore[method-assign]
        return spec

    def _seed_torch(self, torch: ModuleType) -> None:
        torch.default_generator.manual_seed(self._seed % 2**63)
