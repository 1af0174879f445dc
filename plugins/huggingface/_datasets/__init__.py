"""The objects of the `datasets` library as pieces."""
