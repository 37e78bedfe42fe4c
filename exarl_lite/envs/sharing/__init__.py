"""Envs whose instances would share one simulator in a process, and so get a process each."""
