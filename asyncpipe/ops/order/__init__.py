"""The stages that choose which items come, and in what order."""
