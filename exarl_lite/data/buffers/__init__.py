"""Replay: stored steps, their priorities, and the batches drawn from them."""
