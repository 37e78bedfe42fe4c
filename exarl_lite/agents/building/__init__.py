"""Builds the learner of an algorithm, and its sources of data, from the settings."""
