"""The stages that turn files into bytes, records or local copies."""
