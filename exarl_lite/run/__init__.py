"""Puts a run together: its roles, its folder and its progress."""
