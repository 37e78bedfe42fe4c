"""Tasks with many discrete actions: what must be tried once, or chosen together."""
