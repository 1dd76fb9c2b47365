"""What Lightning needs of a torch dataset."""
