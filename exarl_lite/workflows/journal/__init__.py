"""The steps that a run has taken since its last checkpoint, on disk, for `resume` to learn from."""
