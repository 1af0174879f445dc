"""A live run: its counters, the order and delivery of its events, and agreement between ranks."""
