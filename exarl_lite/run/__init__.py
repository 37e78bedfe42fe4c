"""Puts a run together: its plan, each rank's role, and its checkpoints."""
