"""Which rank gets which rows."""
