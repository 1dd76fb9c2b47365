"""Parquet: `reader` decodes row groups, in batches that `sizes` bounds by looking at `pages`."""
