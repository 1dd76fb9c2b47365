"""A loader as a torch `IterableDataset`, with copies to a device."""
