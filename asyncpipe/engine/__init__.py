"""What runs stages: tasks, queues, the concurrent map, randomness and statistics."""
