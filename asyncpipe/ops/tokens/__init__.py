"""`ap.tokens` and `write_tokens`."""
