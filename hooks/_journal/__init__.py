"""A run's events in a file: the format, its writer and reader, and replay."""
