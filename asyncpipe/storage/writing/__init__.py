"""Writes shards: the names that they get, and how they are published."""
