from asyncpipe.runtime.shutdown import CLOSED, Lifetime

__all__ = ["CLOSED", "Lifetime"]
