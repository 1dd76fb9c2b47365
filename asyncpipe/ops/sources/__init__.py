"""The stages that begin a pipeline."""
