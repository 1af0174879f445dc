"""Users' values as plain data, and the errors and log lines that speak of them."""
