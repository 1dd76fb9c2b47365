"""The stages that run a user's code on items."""
