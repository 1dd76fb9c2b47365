"""The concurrent map, its executors and its tuning."""
