import threading
import time

from asyncpipe.engine.concurrency.threads import Threads


def test_a_pool_that_is_closed_twice_ends():
    """A build closes its pool early, and its loader does so again."""
    pool, go_on = Threads(1), threading.Event()
    pool.submit(go_on.wait)
    pool.close()
    pool.close()
    go_on.set()
    pool.join(time.monotonic() + 10)
    assert not pool.threads[0].is_alive()
