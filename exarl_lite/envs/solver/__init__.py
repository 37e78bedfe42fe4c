"""A program that keeps its own loop, as an env."""
