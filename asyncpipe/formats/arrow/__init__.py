"""Arrow IPC: `file` fetches record batches by their `messages`, and `decoder` decodes them."""
