"""Keeps the padding of a short rank out of evaluation, by inspecting the loop that gets it."""
