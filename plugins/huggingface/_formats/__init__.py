"""Files of each format as pieces."""
