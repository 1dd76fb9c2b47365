"""In the caller's process: chooses where a pipeline runs, sends it, and receives its items."""
