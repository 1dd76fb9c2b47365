"""Random access to the records of plain files: `index()`."""
