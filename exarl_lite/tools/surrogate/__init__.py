"""The model that a run has learned of its env: as an env, and as a picture."""
