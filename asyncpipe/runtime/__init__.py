"""Runs a pipeline: the loader, its epochs, one pass, and shutdown."""
