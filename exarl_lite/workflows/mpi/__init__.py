"""Ranks and their messages over MPI."""
