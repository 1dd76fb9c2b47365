"""Loads states of format 2, which release 0.1.0 wrote.

Format 2 has the same keys as today's, but other shuffle orders and file listings. So a position
remembers its format, and stages read it as `ctx.format` until that epoch has ended.
"""

import re

from asyncpipe.checkpoint.state import SavedState
from asyncpipe.engine.context import STATE_FORMAT


def upgrade_ranks_ahead(states: list[SavedState]) -> None:
    """Give today's format to ranks that were saved between epochs, ahead of the slowest rank.

    That rank will begin its next epoch in today's order, and all must divide the same order.
    """
    slowest = min(each.position.epoch for each in states)
    ahead = [each for each in states if each.position.epoch > slowest]
    if all(each.position.fresh for each in ahead):
        for each in ahead:
            if each.position.format != STATE_FORMAT:
                each.inputs.clear()  # Format 2 may have listed other files.
                each.position.format = STATE_FORMAT


def is_same_stage(saved: str, now: str) -> bool:
    """A state of format 2 may differ from the pipeline in options that it ignored."""
    if "encoding=None" in saved:  # 0.1.0 guessed the encoding, which may have to be named now.
        now = re.sub(r"encoding='[^']*'(?=, interleave=)", "encoding=None", now)
    return _without_seed(saved) == _without_seed(now)


def _without_seed(signature: str) -> str:
    """A shuffle's seed has no effect in format 2, so one may be added before the epoch ends."""
    return re.sub(r"^(shuffle\(\d*)(, )?seed=-?\d+", r"\1", signature)
