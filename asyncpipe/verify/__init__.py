"""The implementation of `ap.testing.check_pipeline`."""
