"""Queues, tasks and threads."""
