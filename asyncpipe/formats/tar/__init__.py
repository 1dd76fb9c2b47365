"""Tar: `parser` finds members, `links` resolves hard links, `samples` groups as WebDataset does."""
