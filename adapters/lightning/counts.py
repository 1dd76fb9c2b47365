"""Puts the counts that Lightning has read from a checkpoint into a form that it resumes exactly."""

from typing import Any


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
        is_ours = isinstance(state, dict) and {"plan", "delivered"} <= state.keys()
        has_ended[number] |= is_ours and state["delivered"] < trained


def is_within_step(batch_progress: Any) -> bool:
    return bool(batch_progress.current.ready > batch_progress.current.processed)
