"""A spec in NumPy, for acting."""
