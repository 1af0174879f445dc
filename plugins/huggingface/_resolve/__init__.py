"""From what the user names to files or a dataset object."""
