"""The saved form of a loader's position, and resuming from it."""
