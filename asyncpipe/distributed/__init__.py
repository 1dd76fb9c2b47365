"""Ranks: finding them, talking to them, their shares, and ending together."""
