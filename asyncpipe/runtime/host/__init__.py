"""What runs inside a host. Each import here delays the first batch."""
