"""Rewrites a user's stages into those that run, and describes the result."""
