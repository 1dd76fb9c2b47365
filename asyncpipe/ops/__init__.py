"""The stages behind `Pipeline`'s sources and methods, one family a file."""
