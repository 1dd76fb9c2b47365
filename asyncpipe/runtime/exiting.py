from asyncpipe.runtime.shutdown import wait_for_stopped_runs as settle

__all__ = ["settle"]
