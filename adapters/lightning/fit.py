"""Finds Lightning's running loops, and what a loader must know of them to resume exactly."""

from typing import Any

from asyncpipe.adapters.stack import caller, frames_in

_TRAINERS = ("lightning.pytorch.trainer.", "pytorch_lightning.trainer.")
_LOOPS = ("lightning.pytorch.loops.", "pytorch_lightning.loops.")


def calling_fetcher() -> Any:
    """The object that is fetching a batch for one of Lightning's loops, or None."""
    return caller(_LOOPS, "_PrefetchDataFetcher")


def fit_loop() -> Any:
    """The training loop, if it is the caller, and not through a validation."""
    return loop if hasattr(loop := _innermost_loop(), "epoch_loop") else None


def is_setting_up() -> bool:
    """Whether a loop is preparing its loaders, and not yet reading them for its steps."""
    return any(frame.f_code.co_name == "setup_data" for frame in frames_in(_LOOPS))


def is_saving() -> bool:
    return caller(_TRAINERS, "_CheckpointConnector") is not None


def evaluation_loop() -> Any:
    """The loop of a validation, a test or a prediction, if that is what is fetching."""
    return None if calling_fetcher() is None or fit_loop() is not None else _innermost_loop()


def fit_epoch(in_validation: bool = False) -> int | None:
    """The trainer's epoch, if the caller is its training loop or, if allowed, a validation."""
    loop = caller(_LOOPS, "_FitLoop") if in_validation else fit_loop()
    return None if loop is None else int(loop.epoch_progress.current.processed)


def saved_state(dataloader: object, remove: bool = False) -> Any:
    """The state that the trainer's checkpoint has for this loader, if any.

    Lightning saves a loader's state in every checkpoint, but loads only those from mid-epoch.
    """
    if (loop := fit_loop()) is None:
        return None
    states = loop._combined_loader_states_to_load = [*loop._combined_loader_states_to_load]
    stateful = [
        each
        for each in loop._combined_loader.flattened
        if hasattr(each, "state_dict") and hasattr(each, "load_state_dict")
    ]
    for number, (each, state) in enumerate(zip(stateful, states, strict=False)):
        if each is dataloader:
            states[number] = None if remove else state
            return state
    return None


def _innermost_loop() -> Any:
    return caller(_LOOPS, "_EvaluationLoop", "_PredictionLoop", "_FitLoop")
