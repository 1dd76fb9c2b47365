"""URLs to bytes: listing, and a backend for each kind of store."""
