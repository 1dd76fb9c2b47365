"""Presents a pipeline to sync code and to torch. Installed as `asyncpipe.adapters`."""
