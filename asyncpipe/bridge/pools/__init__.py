"""What runs in the parent: starts workers, gives them tasks, and replaces those that die."""
