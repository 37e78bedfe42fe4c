"""The commands that work on settings or on a finished run, apart from training."""
