"""Starts a host that is a child process, in the order that brings the first batch soonest."""

import resource
from contextlib import suppress

from asyncpipe.runtime.host.collector import Collector

_OPEN_FILES = 1 << 16


def main(control: int, lifeline: int) -> None:
    collector = Collector()
    from asyncpipe.bridge.worker.lifecycle import die_with_parent, ignore_signals

    die_with_parent(lifeline)
    from asyncpipe.bridge.pools.fork_server import fork_spare_server

    # It has no threads yet and none of the user's code, and it has imported what workers need.
    fork_spare_server(inherited=(control, lifeline), gc_threshold=collector.usual)
    ignore_signals()()
    _raise_file_limit()
    from asyncpipe.runtime.host import channels

    channels.serve(control, collector)


def _raise_file_limit() -> None:
    """It keeps a descriptor for each of its workers' segments, which its parent would not."""
    from asyncpipe.engine import machine

    machine.assigned_files = machine.open_files()
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        wanted = _OPEN_FILES if hard < 0 else min(hard, _OPEN_FILES)
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft if soft < 0 else max(soft, wanted), hard))
