"""The stages that keep what is above them: `cache` on disk, and `materialize` in memory."""
