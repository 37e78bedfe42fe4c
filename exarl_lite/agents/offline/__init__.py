"""Learning from a plant's logs alone, in a run that has no env."""
