"""Runs jobs in worker processes, and brings results back through shared memory."""
