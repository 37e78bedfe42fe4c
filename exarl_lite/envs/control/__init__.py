"""Limits, set points, rate limits and residual actions: what an engineer asks of a policy."""
