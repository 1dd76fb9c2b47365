"""Reads one object: a byte range over several requests, parallel parts, and expiring links."""
