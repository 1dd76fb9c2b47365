"""Finds, from their code, the variables that a user's functions may read."""
