"""Algorithms: what defines one, the built-in ones, and the parts that act and learn for any."""
