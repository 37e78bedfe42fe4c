"""How long a large log takes to read."""
