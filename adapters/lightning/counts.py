"""Puts the counts that Lightning has read from a checkpoint into a form that it resumes exactly."""

from typing import Any


def reopen_cut_epoch(loop: Any) -> bool:
    """Count an epoch as under way if it was saved as finished while our states are within it.

    Release 0.1.0 saved such checkpoints after `max_steps`, `max_time` or a callback's stop.
    """
    epochs, batches = loop.epoch_progress, loop.epoch_loop.batch_progress
    if epochs.current.processed != epochs.current.started or batches.is_last_batch:
        return False
    delivered = _delivered_in(loop._combined_loader_states_to_load)
    if is_cut := 0 < batches.current.ready == batches.current.completed and min(delivered or [0]):
        for counts in (epochs.total, epochs.current):
            counts.processed = counts.completed = counts.started - 1
        loop.restarting = True
    return bool(is_cut)


def close_finished_epoch(loop: Any) -> bool:
    """If the checkpoint is from an epoch's end, set the counts as they are between two epochs.

    Otherwise Lightning may go on from that epoch's last batch number, and so end the next one at
    once. It does if `max_steps` is set.
    """
    epochs, batches = loop.epoch_progress, loop.epoch_loop.batch_progress
    if batches.current.completed < batches.current.processed:  # Saved at the end of a step.
        if not batches.is_last_batch:
            return False
        batches.increment_completed()
        epochs.increment_processed()
        loop.epoch_loop._batches_that_stepped += 1
    elif epochs.current.processed < epochs.current.started:
        return False
    for counts in (epochs.total, epochs.current):
        counts.ready = counts.started = counts.completed = counts.processed
    loop.epoch_loop.restarting = False
    return True


def undo_unfinished_step(loop: Any) -> bool:
    """If the checkpoint is from within a step, as after Ctrl-C, set the counts to before it."""
    batches = loop.epoch_loop.batch_progress
    if was_stepping := is_within_step(batches):
        for counts in (batches.total, batches.current):
            counts.ready = counts.started = counts.completed = counts.processed
        batches.is_last_batch = False
    return was_stepping


def mark_cycled(loop: Any, states: list[Any], trained: int) -> None:
    """An epoch ends when every loader has ended once, but Lightning does not save which have."""
    has_ended = getattr(loop._combined_loader._iterator, "_consumed", [])
    for number, state in enumerate(states if len(states) == len(has_ended) > 1 else ()):
        has_ended[number] |= any(count < trained for count in _delivered_in(state))


def is_within_step(batch_progress: Any) -> bool:
    return bool(batch_progress.current.ready > batch_progress.current.processed)


def _delivered_in(state: Any) -> list[int]:
    """The count of items in each of our states that a loader's state is, or holds."""
    if isinstance(state, dict):
        is_ours = {"plan", "delivered"} <= state.keys()
        return [state["delivered"]] if is_ours else _delivered_in(list(state.values()))
    parts = state if isinstance(state, list) else ()
    return [count for part in parts for count in _delivered_in(part)]
