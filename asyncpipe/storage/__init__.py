"""URLs to bytes: listing, retries, ranges and the cache, over a backend for each store."""
