"""The stages that make batches and packed rows."""
