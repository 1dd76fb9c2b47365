"""What runs inside a worker. Each import here adds to its start-up time."""
